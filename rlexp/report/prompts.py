"""`rlexp prompts`: which held-out prompts a run solved, and when."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rlexp import console
from rlexp.console import one_line
from rlexp.errors import UsageError
from rlexp.report.evaluations import Evaluation, held_out_samples, read_evaluation, row_of
from rlexp.report.metrics import Series
from rlexp.report.runs import Run, read_runs
from rlexp.rewards.builtin import CHECKS_THE_ANSWER
from rlexp.tracking.scores import comparable_from

NEVER, ALWAYS, NEWLY = "never solved", "always solved", "newly solved"
LOST, SOMETIMES = "no longer solved", "sometimes solved"
KINDS = NEWLY, LOST, NEVER, SOMETIMES, ALWAYS
_WIDEST = 110


@dataclass(frozen=True)
class Prompt:
    number: int  # among the held-out rows, from 1
    row: str
    key: str
    shares: list[float]  # of its samples that passed, at each evaluation

    @property
    def is_solved(self) -> bool:
        return self.shares[-1] >= 0.5

    @property
    def kind(self) -> str:
        solved = [share >= 0.5 for share in self.shares]
        if solved[0] != solved[-1]:
            return NEWLY if solved[-1] else LOST
        return ALWAYS if all(solved) else SOMETIMES if any(self.shares) else NEVER


class PromptHistory:
    """A run's held-out prompts over its evaluations, or those of a benchmark."""

    def __init__(self, run: Run, section: str = "") -> None:
        self.run, self._section = run, section
        logged = (run.series(f"validation/{section}{name}") for name in ("reward", "accuracy"))
        series = next(filter(None, logged), Series.empty())
        steps = series.between(comparable_from(run.stretches)[-1], math.inf).steps.tolist()
        read = ((step, read_evaluation(run, step, section)) for step in steps)
        self._evaluations = {step: found for step, found in read if found}
        self.steps = list(self._evaluations)

    @property
    def last(self) -> Evaluation:
        return self._evaluations[self.steps[-1]]

    @cached_property
    def prompts(self) -> list[Prompt]:
        if not self.steps:
            return []
        shares, last = list(map(self._shares, self._evaluations.values())), self.last
        return [
            Prompt(number, row, key, [each.get(key) or 0 for each in shares])
            for number, (row, key) in enumerate(zip(last.rows, last.keys, strict=True), start=1)
        ]

    def by_kind(self) -> dict[str, list[Prompt]]:
        found: dict[str, list[Prompt]] = {kind: [] for kind in KINDS}
        for prompt in self.prompts:
            found[prompt.kind].append(prompt)
        return found

    def samples(self, prompts: Sequence[Prompt], step: int) -> dict[int, list[dict[str, Any]]]:
        """Returns the saved samples of these prompts, by their numbers."""
        rows = dict(
            zip(_keys_like(own := self._evaluations[step], self.last), own.rows, strict=True)
        )
        numbers = {rows.get(prompt.key): prompt.number for prompt in prompts}
        found: dict[int, list[dict[str, Any]]] = {prompt.number: [] for prompt in prompts}
        for sample in held_out_samples(self.run, step, self._section):
            if number := numbers.get(row_of(sample)):
                found[number].append(sample)
        return found

    def _shares(self, found: Evaluation) -> dict[str, float | None]:
        passed = found.scores.get("pass@1") or found.scores.get("accuracy")
        if not passed:
            bar, part = (self.run.config.get(f"eval.pass_{key}") for key in ("reward", "part"))
            names = (f"reward/{name}" for name in (part, *CHECKS_THE_ANSWER))
            values = next(filter(None, map(found.scores.get, (*names, "reward"))), [])
            bar = 1 if bar is None else bar
            passed = [float((value or 0) >= bar) for value in values]
        return dict(zip(_keys_like(found, self.last), passed, strict=False))


def _keys_like(ours: Evaluation, theirs: Evaluation) -> list[str]:
    """Returns keys for our rows by which they are found among theirs."""
    in_order = ours.is_older != theirs.is_older and len(ours.keys) == len(theirs.keys)
    return theirs.keys if in_order else ours.keys


def show_prompts(folders: Sequence[Path], most: int, follow: int | None, section: str) -> None:
    histories = [_history(folder.expanduser(), section) for folder in folders]
    if follow is not None:
        for history in histories:
            _follow(history, follow)
        return
    if len(histories) == 1:
        history = histories[0]
        steps = ", ".join(map(str, history.steps))
        console.say(
            f"{len(history.prompts):,} held-out prompts, at step{'s' * (',' in steps)} {steps}"
        )
        for kind, prompts in history.by_kind().items():
            _list(kind, history, prompts, most)
    else:
        _show_differences(histories, [str(folder) for folder in folders], most)
    console.say("\n--follow N shows a prompt's answers over time, and --show N lists more.")


def _history(folder: Path, section: str) -> PromptHistory:
    if len(runs := read_runs([folder])) > 1:
        raise UsageError(f"{folder} holds {len(runs)} runs. Choose one, such as {runs[0].folder}.")
    if not (history := PromptHistory(runs[0], section)).prompts:
        what = section.replace("/", " ") or "held-out prompts "
        raise UsageError(f"{folder} has no {what}with a reward or an accuracy, so none is solved.")
    return history


def _show_differences(histories: Sequence[PromptHistory], names: Sequence[str], most: int) -> None:
    first = histories[0].last
    a, b = (dict(zip(_keys_like(h.last, first), h.prompts, strict=True)) for h in histories)
    if not (shared := [key for key in a if key in b]):
        raise UsageError("The two runs have no held-out prompt in common.")
    both = sum(a[key].is_solved and b[key].is_solved for key in shared)
    neither = sum(not (a[key].is_solved or b[key].is_solved) for key in shared)
    console.say(
        f"Of {len(shared):,} shared held-out prompts, both runs end by solving {both:,}, and "
        f"neither solves {neither:,}."
    )
    for name, history, ours, theirs in zip(names, histories, (a, b), (b, a), strict=True):
        only = [ours[key] for key in shared if ours[key].is_solved and not theirs[key].is_solved]
        _list(f"solved only by {name}", history, only, most)


def _list(title: str, history: PromptHistory, prompts: Sequence[Prompt], most: int) -> None:
    console.say(f"\n{title[0].upper()}{title[1:]}: {len(prompts):,}")
    samples = history.samples(prompts[:most], history.steps[-1]) if prompts[:most] else {}
    for prompt in prompts[:most]:
        text = prompt.row
        for sample in samples[prompt.number][:1]:
            text = f"{one_line(sample['prompt'], _WIDEST)} -> {one_line(sample['completion'], 50)}"
        console.say(f"  {prompt.number:>5}  {text}")


def _follow(history: PromptHistory, number: int) -> None:
    if not 1 <= number <= len(history.prompts):
        raise UsageError(f"--follow can be 1 to {len(history.prompts)} for {history.run.folder}.")
    prompt = history.prompts[number - 1]
    by_step = {step: history.samples([prompt], step)[number] for step in history.steps}
    console.say(f"{history.run.folder}, prompt {number}, {prompt.kind}")
    for sample in by_step[history.steps[-1]][:1]:
        answer = f"\nAnswer: {sample['answer']}" if sample.get("answer") else ""
        console.say(f"{sample['prompt']}{answer}")
    if not history.last.is_older:
        console.say(f"Row: {prompt.row}")
    for (step, samples), share in zip(by_step.items(), prompt.shares, strict=True):
        console.say(f"\nStep {step}: {share:.0%} solved")
        for sample in samples:
            parts = sample.get("rewards", {})
            figures = {"reward": sample["reward"], **(parts if len(parts) > 1 else {})}
            listed = ", ".join(
                f"{k} {'none' if v is None else f'{v:g}'}" for k, v in figures.items()
            )
            console.say(f"  {listed}: {sample['completion']!r}")
