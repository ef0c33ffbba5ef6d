"""Picks the samples that the page shows, without reading all of a long run's."""

import base64
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import compress
from statistics import fmean
from typing import Any

import numpy as np

from rlexp.console import shortened
from rlexp.report.evaluations import by_episode
from rlexp.report.metrics import ERROR
from rlexp.report.prompts import KINDS, Prompt, PromptHistory
from rlexp.report.runs import Run
from rlexp.report.steps import lines_of_step
from rlexp.tracking.folder import HELD_OUT, MISMATCHES, SAMPLES, WORST
from rlexp.types import FORKS, THUMBNAILS

_TRAINING_STEPS, _HELD_OUT_STEPS, _PEAKS = 12, 6, 4
_TOKENS_AROUND = 40
_PROMPT_CHARACTERS = 400
_MOST_SCORES, _FOLLOWED = 300_000, 1_000  # prompts that are read, and shown, over all runs
_THUMBNAIL_BYTES, _THUMBNAIL = 12_000_000, re.compile(rf"{THUMBNAILS}/[0-9a-f]+\.jpg")
_OF_PICTURES = {"images": "images", "asked": "prompt_images"}
_STEPS_WITHOUT_LOG = 8  # An older run's worst tokens must be searched for among its samples.

Shown = dict[str, Any]


def training_steps(runs: Sequence[Run]) -> list[int]:
    """Returns the steps shown of all runs: evenly spaced ones, and those of the worst errors."""
    lasts = [run.status["step"] for run in runs]
    peaks = [run.worst_error for run in runs if run.worst_error and run.worst_error[1] != 1]
    peaks.sort(key=lambda peak: -np.nan_to_num(peak[1], nan=math.inf))
    spaced = _spaced(range(1, max(lasts) + 1), _TRAINING_STEPS)
    return sorted({*spaced, min(lasts), *(step for step, _ in peaks[:_PEAKS])})


def held_out_steps(runs: Sequence[Run]) -> list[int]:
    return _spaced(sorted({s for run in runs for s in run.held_out.by_step}), _HELD_OUT_STEPS)


def pick_samples(run: Run, budget: int, steps: Sequence[int] | None = None) -> list[Shown]:
    """Returns the first samples of each of the steps, from about `budget` bytes of the log."""
    return _pick(run, SAMPLES, budget, training_steps([run]) if steps is None else steps)


def pick_held_out(run: Run, budget: int, steps: Sequence[int]) -> list[Shown]:
    return _pick(run, HELD_OUT, budget, steps)


def pick_prompts(runs: Sequence[Run], steps: Sequence[int]) -> dict[Run, Shown]:
    """Returns the counts of each kind of prompt, and the answers over time of some of each.

    It takes the first runs, until their evaluations have `_MOST_SCORES` prompts together.
    """
    histories, left = list[PromptHistory](), _MOST_SCORES
    for run in runs:
        if left > 0 and (history := PromptHistory(run)).prompts:
            histories.append(history)
            left -= len(history.prompts) * len(history.steps)
    most = min(max(_FOLLOWED // max(len(histories), 1) // len(KINDS), 1), 50)
    return {history.run: _followed(history, most, steps) for history in histories}


def _followed(history: PromptHistory, most: int, steps: Sequence[int]) -> Shown:
    kinds = history.by_kind()
    chosen = [prompt for prompts in kinds.values() for prompt in prompts[:most]]
    ends = history.steps[0], history.steps[-1]
    shown = [(i, step) for i, step in enumerate(history.steps) if step in (*steps, *ends)]
    samples = [history.samples(chosen, step) for _, step in shown]

    def over_time(prompt: Prompt) -> Shown:
        firsts = [next(iter(each[prompt.number]), {}) for each in samples]
        return {
            "number": prompt.number,
            "row": "" if history.last.is_older else prompt.row,
            **{name: _short(firsts[-1].get(name)) for name in ("prompt", "answer")},
            "images": firsts[-1].get("images", [])[: firsts[-1].get("prompt_images")],
            "steps": [
                {"step": step, "solved": prompt.shares[index]}
                | {name: first.get(name) for name in ("reward", "rewards")}
                | {"completion": _short(first.get("completion"))}
                for (index, step), first in zip(shown, firsts, strict=True)
            ],
        }

    listed = (
        {"kind": kind, "count": len(prompts), "shown": list(map(over_time, prompts[:most]))}
        for kind, prompts in kinds.items()
    )
    return {"kinds": list(listed)}


def thumbnails(runs: Sequence[Run], shown: Sequence[Shown]) -> dict[str, str]:
    """Returns the pictures that each run's shown samples name, as `data:` URLs, within a budget.

    The runs take turns, so that each has some. A file of a sweep's runs is held once.
    """
    named = (zip(itertools.repeat(run), _images(own)) for run, own in zip(runs, shown, strict=True))
    found, room = dict[str, str](), _THUMBNAIL_BYTES
    for run, name in filter(None, itertools.chain(*itertools.zip_longest(*named))):
        if name not in found and room > 0 and _THUMBNAIL.fullmatch(name):
            with suppress(OSError):  # It was left behind when the run was copied.
                content = base64.b64encode((run.folder / name).read_bytes()).decode()
                found[name], room = f"data:image/jpeg;base64,{content}", room - len(content)
    return found


def _images(shown: Any) -> Iterator[str]:
    if isinstance(shown, dict):
        yield from shown.get("images", ())
        yield from _images([v for k, v in shown.items() if k not in ("tokens", "gaps", "rewards")])
    elif isinstance(shown, list):
        for each in shown:
            yield from _images(each)


def _short(text: Any) -> str | None:
    return None if text is None else shortened(str(text), _PROMPT_CHARACTERS)


def worst_tokens(run: Run, most: int) -> dict[int, Shown]:
    """Returns the text around the worst token of the `most` steps with the highest error."""
    errors, has_log = run.series(ERROR), (run.folder / WORST).exists()
    order = np.argsort(-np.nan_to_num(errors.values, nan=math.inf), kind="stable")
    found = {}
    for step in errors.steps[order[: most if has_log else _STEPS_WITHOUT_LOG]].tolist():
        lines = logged = list(lines_of_step(run.folder / WORST, step))
        if not logged:
            lines = [e for n in (MISMATCHES, SAMPLES) for e in lines_of_step(run.folder / n, step)]
        if excerpts := list(_readable(lines, _excerpt)):
            _, excerpt = max(excerpts, key=lambda each: each[0])
            found[step] = excerpt | {"of_all": bool(logged), "step_error": _figure(errors.at(step))}
    return found


def _spaced(steps: Sequence[int], most: int) -> list[int]:
    places = np.linspace(0, len(steps) - 1, min(most, len(steps))).round()
    return [steps[int(place)] for place in places]


def _pick(run: Run, log: str, budget: int, steps: Sequence[int]) -> list[Shown]:
    picked: dict[str, Shown] = {}
    for step in steps:
        left = budget // len(steps)
        for contexts in by_episode(_readable(lines_of_step(run.folder / log, step), _sized)):
            tokens = [each["tokens"] for each in contexts]
            same = json.dumps([step, tokens, *map(contexts[0].get, ("prompt", "images", "reward"))])
            picked.setdefault(same, _as_one(contexts) | {"count": 0})["count"] += 1
            if (left := left - sum(each["bytes"] for each in contexts)) <= 0:
                break
    return list(picked.values())


def _as_one(contexts: list[Shown]) -> Shown:
    """Returns an episode's first context, with the others and the worst of their errors."""
    first, *later = contexts
    if not later:
        return first
    errors = [each["error"] for each in contexts if each["error"]]
    worst = max(errors, key=lambda e: math.inf if e == _figure(None) else float(e), default=None)
    return first | {"later": later, "error": worst}


def _readable(lines: Iterable[bytes], read: Callable[[bytes], Any]) -> Iterator[Any]:
    for line in lines:
        try:
            yield read(line)
        except (ValueError, KeyError, TypeError):  # A damaged line has nothing to show.
            continue


def gaps_of(sample: dict[str, Any]) -> list[float]:
    """Returns the trainer's less the generator's log-probabilities. NaN is taken as infinite."""
    pairs = zip(sample.get("logprobs") or (), sample.get("trainer_logprobs") or (), strict=False)
    return [math.inf if None in (g, p) else p - g for g, p in pairs]


def _shown(sample: dict[str, Any]) -> Shown:
    tokens, gaps = sample.get("tokens") or [sample["completion"]], gaps_of(sample)
    mask = sample.get("loss_mask") or [1] * len(gaps)
    if turns := sample.get("turns"):
        tokens, mask = turns, [1 - index % 2 for index in range(len(turns))]
    with np.errstate(over="ignore"):
        error = _figure(fmean(np.exp(np.abs(list(compress(gaps, mask)))))) if gaps else None
    rounded = [float(f"{gap:.3g}") if math.isfinite(gap) else None for gap in gaps]
    return {
        "step": sample["step"],
        "prompt": sample["prompt"],
        "reward": sample["reward"],
        "rewards": sample.get("rewards"),
        "answer": _short(sample.get("answer")),
        "row": sample.get("row"),
        "tokens": tokens,
        "gaps": rounded if len(gaps) == len(tokens) else [],
        "mask": [] if all(mask) else mask,
        "error": error,
        **{key: sample[name] for key, name in _OF_PICTURES.items() if name in sample},
    } | _of_agent(sample)


def _of_agent(sample: dict[str, Any]) -> Shown:
    if "episode" not in sample:
        return {}
    own = {name: sample[name] for name in ("context", "fault", "returned", "opening")}
    return own | {"fork": FORKS.get(sample["fork"])}


def _sized(line: bytes) -> Shown:
    return _shown(json.loads(line)) | {"bytes": len(line)}


def _excerpt(line: bytes) -> tuple[float, Shown]:
    """Returns the size of a sample's largest gap, and the part of the sample around it."""
    shown, gaps = _shown(sample := json.loads(line)), gaps_of(sample)
    if not shown["gaps"]:
        raise ValueError("The sample has no tokens.")
    worst = int(np.argmax(np.abs(gaps)))
    around = slice(max(worst - _TOKENS_AROUND, 0), worst + _TOKENS_AROUND + 1)
    return abs(gaps[worst]), shown | {
        "prompt": shortened(shown["prompt"], _PROMPT_CHARACTERS),
        "tokens": shown["tokens"][around],
        "gaps": shown["gaps"][around],
        "mask": shown["mask"][around],
        "first": around.start,
        "length": len(gaps),
        "worst": worst,
        "generator": sample["logprobs"][worst],
        "trainer": sample["trainer_logprobs"][worst],
    }


def _figure(error: float | None) -> str:
    return f"{error:.6f}" if error is not None and math.isfinite(error) else "not finite"
