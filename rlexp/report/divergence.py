"""Finds where two runs first part, going through each step in the order of cause and effect.

    rows -> prompts -> the generator's weights -> the trainer's -> tokens -> rewards -> update

Log-probabilities, losses and gradients that differ by no more than rounding are no divergence.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import PurePath
from typing import Any

import numpy as np

from rlexp.console import shortened
from rlexp.report.bits import final_weights, promise_equal_bits
from rlexp.report.evaluations import by_episode
from rlexp.report.layouts import tolerances
from rlexp.report.metrics import ERROR
from rlexp.report.runs import Run
from rlexp.report.samples import gaps_of
from rlexp.report.steps import StepReader
from rlexp.tracking.folder import BATCHES, HELD_OUT, SAMPLES

_STANDS_OUT = 10  # A gap that is so many times the last one, or the other run's, is no rounding.
_FEW = 0.1  # Rounding changes no larger a share of greedy answers, or of a mean.

Saved = dict[str, Any]  # a sample as it is in the log
Pairs = Sequence[tuple[Saved, Saved]]


class Stage(StrEnum):
    PROMPTS = "the prompts"
    GENERATOR = "the generator's weights"
    MODEL = "the starting model's log-probabilities"
    TOKEN = "a sampled token"
    OBSERVATION = "what the environment answered"
    REWARD = "the reward"
    UPDATE = "the update"
    SAMPLES = "samples that were not saved"
    SCORE = "the score"


@dataclass(frozen=True)
class Divergence:
    step: int
    stage: Stage
    evidence: Sequence[str]
    like_rounding: bool = False  # whether the evidence is of the size that rounding gives
    held_out: bool = False


class RunComparison:
    def __init__(self, a: Run, b: Run, *, round_alike: bool = False) -> None:
        """Runs that `round_alike` are held to a tolerance that does not grow with the steps."""
        self._round_alike = round_alike
        self._runs, self.is_exact = (a, b), promise_equal_bits(a, b)
        self.steps = min(a.status["step"], b.status["step"])
        self.samples = 0  # that were compared
        self.largest_gap = 0.0  # between the trainers' log-probabilities of one token, so far
        self._reward_rounding = self.tolerance(1) if a.has_reward_model else 0
        self.divergences = self._find()

    def _find(self) -> list[Divergence]:
        """Returns the first divergence in training, and any before it on held-out rows."""
        logs = {
            name: [StepReader(run.folder / name) for run in self._runs]
            for name in (BATCHES, SAMPLES, HELD_OUT)
        }
        found: list[Divergence] = []
        for step in range(self.steps + 1):
            saved = {name: [log.at(step) for log in both] for name, both in logs.items()}
            if divergence := next(self._in_training(step, saved[BATCHES], saved[SAMPLES]), None):
                return [*(each for each in found if each.step < divergence.step), divergence]
            found = found or list(itertools.islice(self._in_held_out(step, saved[HELD_OUT]), 1))
        digests = {final_weights(run) for run in self._runs if run.status["step"] == self.steps}
        if self.is_exact and len(digests - {None}) > 1:
            found.append(Divergence(self.steps, Stage.UPDATE, ["The final weights differ."]))
        return found

    def _in_training(
        self, step: int, batches: Sequence[list[Saved]], samples: Sequence[list[Saved]]
    ) -> Iterator[Divergence]:
        pairs = _paired(*samples)
        self.samples += len(pairs)
        if all(batches):
            yield from self._rows(step, batches[0][0], batches[1][0])
        yield from _prompts(step, pairs)
        yield from self._generator(step, samples)
        yield from self._trainer(step, pairs)
        yield from self._tokens(step, pairs)
        yield from _rewards(step, pairs, self._reward_rounding)
        length, reward = "train/mean_gen_tokens_per_sample", "train/reward"
        means = {length: self._apart(length, step, 1e-9), reward: self._reward_apart(reward, step)}
        for name, text in means.items():
            if text:
                yield Divergence(step, Stage.SAMPLES, [text], self._gap(name, step) <= _FEW)
        if text := self._apart("train/lr", step, 1e-9):
            yield Divergence(step, Stage.UPDATE, [text])
        tolerance = self.tolerance(step)
        figures = [
            self._apart("train/loss", step, tolerance, least=1),
            self._apart("train/grad_norm", step, tolerance, least=1e-3),
        ]
        if any(figures):
            gradual = step > 1 and self._gap("train/grad_norm", step - 1) > tolerance / _STANDS_OUT
            yield Divergence(step, Stage.UPDATE, list(filter(None, figures)), gradual)

    def _in_held_out(self, step: int, samples: Sequence[list[Saved]]) -> Iterator[Divergence]:
        pairs = _paired(*samples)
        other = [(a, b) for a, b in pairs if a["completion"] != b["completion"]]
        for divergence in (*_prompts(step, pairs), *_rewards(step, pairs, self._reward_rounding)):
            yield Divergence(step, divergence.stage, divergence.evidence, held_out=True)
        if other:
            (a, b), few = other[0], len(other) <= max(1, _FEW * len(pairs))
            evidence = [f"{len(other)} of {len(pairs)} answers differ. To {_quoted(a['prompt'])}:"]
            evidence += [f"A: {_quoted(a['completion'])}", f"B: {_quoted(b['completion'])}"]
            yield Divergence(step, Stage.TOKEN, evidence, few, held_out=True)
        if text := self._reward_apart("validation/reward", step):
            small = self._gap("validation/reward", step) <= _FEW
            yield Divergence(step, Stage.SCORE, [text], small and not pairs, held_out=True)
        for name in ("validation/loss", "validation/teacher_kl"):
            if text := self._apart(name, step, self.tolerance(step), least=1):
                yield Divergence(step, Stage.SCORE, [text], held_out=True)

    def _rows(self, step: int, ours: Saved, theirs: Saved) -> Iterator[Divergence]:
        rows = zip(ours["rows"], theirs["rows"], ours["hashes"], theirs["hashes"], strict=False)
        for number, (a, b, our_hash, their_hash) in enumerate(rows, start=1):
            if our_hash != their_hash:
                edited = PurePath(a).name == PurePath(b).name  # The file may have been copied.
                where = f"{a} in both, with other content" if edited else f"{a} in A and {b} in B"
                yield Divergence(step, Stage.PROMPTS, [f"The batch's row {number} is {where}."])
        ids = zip(ours["rows"], ours["token_hashes"], theirs["token_hashes"], strict=False)
        if row := next((row for row, a, b in ids if a != b), None):
            text = f"{row} has the same content, and other tokens. `rlexp data` shows them."
            yield Divergence(step, Stage.PROMPTS, [text])
        # Dynamic sampling draws more rows after flat groups, which is an effect and no cause.
        if len({run.config.get("train.batch_size") for run in self._runs}) > 1:
            text = f"A drew {len(ours['rows'])} rows, and B {len(theirs['rows'])}."
            yield Divergence(step, Stage.PROMPTS, [text])

    def _generator(self, step: int, samples: Sequence[list[Saved]]) -> Iterator[Divergence]:
        """Finds a generator that strays from its own trainer, where the other run's does not."""
        found = [run.series(ERROR).at(step) for run in self._runs]
        errors = [math.inf if math.isnan(each) else each for each in found if each is not None]
        if len(errors) < 2 or len({run.status.get("dtype") for run in self._runs}) > 1:
            return
        worse = int(errors[1] > errors[0])
        floor = 0 if self.is_exact else (self._runs[worse].error_threshold - 1) / _STANDS_OUT
        if errors[worse] - 1 > max(floor, _STANDS_OUT * (errors[1 - worse] - 1)):
            evidence = [
                f"{'AB'[worse]}'s generator strays from its own trainer: token_mult_prob_error is "
                f"{errors[0]:.6f} in A and {errors[1]:.6f} in B."
            ]
            yield Divergence(step, Stage.GENERATOR, [*evidence, *_worst_token(samples[worse])])

    def _trainer(self, step: int, pairs: Pairs) -> Iterator[Divergence]:
        """Compares the trainers' log-probabilities of the tokens that both runs sampled.

        Those differ only if the weights that began the step differ.
        """
        # An evaluation has only the generator's log-probabilities.
        column = "trainer_logprobs" if step else "logprobs"
        if any(a.get("newer_logprobs") for a, _ in pairs):
            column = "newer_logprobs"
        gaps = [_gaps_between(a, b, column) for a, b in pairs]
        if not any(map(len, gaps)):
            return
        worst = max(range(len(pairs)), key=lambda index: gaps[index].max(initial=0))
        gap, before = float(gaps[worst].max(initial=0)), self.largest_gap
        self.largest_gap = max(gap, before)
        if gap > self.tolerance(step):
            (a, b), place = pairs[worst], int(gaps[worst].argmax())
            ours, theirs = (_logprob(each, place, column) for each in (a, b))
            text = (
                f"At step {step}, {_token(a, place)} after the same text has the log-probability "
                f"{ours} in A and {theirs} in B."
            )
            if step > 1:
                yield Divergence(step - 1, Stage.UPDATE, [text], gap < _STANDS_OUT * before)
            else:
                yield Divergence(step, Stage.MODEL, [text])

    def _tokens(self, step: int, pairs: Pairs) -> Iterator[Divergence]:
        other = [(a, b) for a, b in pairs if _seen(a) != _seen(b)]
        if not other:
            return
        (a, b), gaps = other[0], [_gaps_between(*pair, "logprobs") for pair in pairs]
        place, drift = _shared_tokens(a, b), float(np.concatenate(gaps).sum())
        before = "".join((a.get("tokens") or [])[:place])
        evidence = [
            f"{len(other)} of {len(pairs)} saved samples differ. The first answers "
            f"{_quoted(a['prompt'])}, and parts at token {place + 1}, after {_quoted(before)}:"
        ]
        for name, sample in (("A", a), ("B", b)):
            if place < len(sample["completion_ids"]):
                logprob = _logprob(sample, place, "logprobs")
                evidence.append(f"{name}: {_token(sample, place)}, log-probability {logprob}")
            else:
                evidence.append(f"{name}: the completion has ended")
        evidence.append(
            f"On the tokens that they share, log-probabilities differ by up to "
            f"{np.concatenate(gaps).max(initial=0):.1e}."
        )
        # With the same noise, a token flips with about the chance of its log-probability's gap.
        like_rounding = drift > 0 and len(other) <= 2 + _STANDS_OUT * drift
        if 0 in (*a.get("loss_mask", [])[place:][:1], *b.get("loss_mask", [])[place:][:1]):
            rests = (_pictures(e).get(place) or "".join(e["tokens"][place:]) for e in (a, b))
            answers = (f"{name}: {_quoted(rest)}" for name, rest in zip("AB", rests, strict=True))
            yield Divergence(step, Stage.OBSERVATION, [evidence[0], *answers])
        else:
            yield Divergence(step, Stage.TOKEN, evidence, like_rounding)

    def tolerance(self, step: int) -> float:
        if self.is_exact:
            return 0
        first, later = map(max, zip(*map(tolerances, self._runs), strict=True))
        if step <= 1:
            return first
        return first / _STANDS_OUT if self._round_alike else later

    def _gap(self, metric: str, step: int, least: float = 0) -> float:
        """Returns a metric's relative gap, or 0 if a run lacks it. Below `least` it is absolute."""
        a, b = (run.series(metric).at(step) for run in self._runs)
        if a is None or b is None or a == b or (math.isnan(a) and math.isnan(b)):
            return 0
        return abs(a - b) / max(abs(a), abs(b), least) if math.isfinite(a - b) else math.inf

    def _reward_apart(self, metric: str, step: int) -> str | None:
        if self._reward_rounding:
            return self._apart(metric, step, self._reward_rounding, least=1)
        return self._apart(metric, step, 1e-9)

    def _apart(self, metric: str, step: int, tolerance: float, least: float = 0) -> str | None:
        if self._gap(metric, step, least) <= (0 if self.is_exact else tolerance):
            return None
        values = [run.series(metric).at(step) for run in self._runs]
        short = [f"{value:.6g}" for value in values]
        a, b = short if short[0] != short[1] else values
        return f"{metric} is {a} in A and {b} in B."


def _paired(ours: list[Saved], theirs: list[Saved]) -> Pairs:
    """Pairs samples group by group, since the runs' groups may differ in size."""
    groups = (
        [list(same) for _, same in itertools.groupby(by_episode(each), lambda e: _asked(e[0]))]
        for each in (ours, theirs)
    )
    episodes = (pair for a, b in zip(*groups, strict=False) for pair in zip(a, b, strict=False))
    return [pair for a, b in episodes for pair in _paired_contexts(a, b)]


def _asked(sample: Saved) -> tuple[str, list[str]]:
    return sample["prompt"], sample.get("images", [])[: sample.get("prompt_images")]


def _paired_contexts(ours: list[Saved], theirs: list[Saved]) -> Pairs:
    """Where an agent's episodes differ, returns one pair that shows how. The rest follows it."""
    pairs = list(zip(ours, theirs, strict=False))
    alike = [(a, b) for a in ours for b in theirs if a.get("opening") == b.get("opening")]
    if all(a["completion"] == b["completion"] for a, b in pairs):
        return pairs
    return ([(a, b) for a, b in alike if a["completion"] != b["completion"]] or pairs)[:1]


def _prompts(step: int, pairs: Pairs) -> Iterator[Divergence]:
    for a, b in pairs:
        if a["prompt"] != b["prompt"]:
            yield Divergence(
                step, Stage.PROMPTS, [f"A: {_quoted(a['prompt'])}", f"B: {_quoted(b['prompt'])}"]
            )
            return
        if _asked(a) != _asked(b):
            shown = (f"{name}: {', '.join(_asked(each)[1])}" for name, each in (("A", a), ("B", b)))
            text = f"{_quoted(a['prompt'])} has other pictures:"
            yield Divergence(step, Stage.PROMPTS, [text, *shown])
            return
        if a.get("prompt_ids") != b.get("prompt_ids"):
            text = f"{_quoted(a['prompt'])} has other token ids, by its template or its tokenizer."
            yield Divergence(step, Stage.PROMPTS, [text])
            return


def _rewards(step: int, pairs: Pairs, rounding: float) -> Iterator[Divergence]:
    def differ(a: float | None, b: float | None) -> bool:
        if a is None or b is None:
            return a != b
        return not math.isclose(a, b, rel_tol=rounding, abs_tol=rounding)

    same = [(a, b) for a, b in pairs if a["completion"] == b["completion"]]
    if other := [(a, b) for a, b in same if differ(a["reward"], b["reward"])]:
        a, b = other[0]
        evidence = [
            f"{len(other)} of {len(same)} identical completions got other rewards. The first is "
            f"{_quoted(a['completion'])}, to {_quoted(a['prompt'])}:",
            f"A: {a['reward']}",
            f"B: {b['reward']}",
        ]
        yield Divergence(step, Stage.REWARD, evidence)


def _worst_token(samples: list[Saved]) -> Iterator[str]:
    sizes = [np.abs(gaps_of(sample)) for sample in samples]
    if any(each.max(initial=0) for each in sizes):
        worst = max(range(len(samples)), key=lambda index: sizes[index].max(initial=0))
        sample, place = samples[worst], int(sizes[worst].argmax())
        yield (
            f"It gave {_token(sample, place)} the log-probability "
            f"{_logprob(sample, place, 'logprobs')}, and its trainer "
            f"{_logprob(sample, place, 'trainer_logprobs')}."
        )


def _pictures(sample: Saved) -> dict[int, str]:
    """Returns the thumbnails of its observations' pictures, by their places among its tokens."""
    names = sample.get("images", [])[sample.get("prompt_images") :]
    return dict(zip(sample.get("image_places", ()), names, strict=False))


def _seen(sample: Saved) -> list[int | str]:
    """Returns a completion's ids, with a picture's name in the place of its first one."""
    pictures = _pictures(sample)
    return [pictures.get(place, each) for place, each in enumerate(sample["completion_ids"])]


def _shared_tokens(a: Saved, b: Saved) -> int:
    pairs = zip(_seen(a), _seen(b), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _gaps_between(a: Saved, b: Saved, column: str) -> np.ndarray:
    """Returns how far two samples' log-probabilities differ, on the tokens that both begin with."""
    shared = min(_shared_tokens(a, b), *(len(each.get(column) or ()) for each in (a, b)))
    ours, theirs = (np.array((each.get(column) or [])[:shared], float) for each in (a, b))
    return np.where(
        np.isnan(ours) & np.isnan(theirs), 0, np.nan_to_num(abs(ours - theirs), nan=np.inf)
    )


def _logprob(sample: Saved, place: int, column: str) -> str:
    if not sample.get(column):
        return "not recorded"
    return "not finite" if (value := sample[column][place]) is None else f"{value:.7g}"


def _token(sample: Saved, place: int) -> str:
    number = f"id {sample['completion_ids'][place]}"
    return f"{sample['tokens'][place]!r} ({number})" if sample.get("tokens") else number


def _quoted(text: str) -> str:
    return shortened(repr(text), 120)
