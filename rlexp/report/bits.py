"""Checks that runs with exact numerics are the same in every bit."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from rlexp.files.json_lines import records
from rlexp.report.findings import Finding, Result
from rlexp.report.history import settings_of
from rlexp.report.runs import Run
from rlexp.tracking.folder import SAMPLES
from rlexp.tracking.upgrade import unrecorded_stretch

_LEARNED = ("train/", "validation/")
_SAMPLE_FIELDS = ("completion_ids", "reward", "logprobs", "trainer_logprobs", "newer_logprobs")


def compare_bits(pairs: Sequence[tuple[Run, Run]]) -> Finding | None:
    """Compares pairs of runs bit for bit. Returns None where equal bits are not promised."""
    if not pairs or not all(promise_equal_bits(a, b) for a, b in pairs):
        return None
    for a, b in pairs:
        found = [*_metric_gaps(a, b), *_sample_gaps(a, b), *_weight_gaps(a, b)]
        if found:
            step, what = min(found, key=lambda gap: gap[0])
            return (
                Result.FAIL,
                f"the runs must be the same in every bit, but at step {step} {what}.",
            )
    runs = [run for pair in pairs for run in pair]
    steps = min(run.status["step"] for run in runs)
    if not steps:
        return None
    if not all(final_weights(run) and run.status["step"] == steps for run in runs):
        return Result.UNSURE, f"no bit differs in {steps} steps, but the runs do not end together."
    sampled = all(next(_samples(run), None) for run in runs)
    compared = "metric and saved sample" if sampled else "metric"
    return Result.PASS, (
        f"bit-identical. Every {compared} of {steps} steps is the same, "
        f"and so are the final weights (SHA-256 {final_weights(runs[0]):.12})."
    )


def promise_equal_bits(a: Run, b: Run) -> bool:
    return a.is_exact and b.is_exact and len(_platform(a) | _platform(b)) == 1


def _platform(run: Run) -> set[tuple[Any, ...]]:
    """Returns what a run's bits depend on beside its settings, for each of its stretches."""
    found = set()
    for each in run.stretches or [unrecorded_stretch(run.config, run.status)]:
        settings = settings_of(each, absolute=False)
        # A reward model runs on stock kernels, and so did parts of the first method.
        is_stock = each.exact_method == 1 or "model:" in str(each.config.get("dataset"))
        device = (each.device, bool(settings.get("parallelism.cpu_offload"))) if is_stock else None
        found.add((each.exact_method, each.dtype, each.versions.get("torch"), device))
    return found


def _metric_gaps(a: Run, b: Run) -> Iterator[tuple[int, str]]:
    for name in (name for name in a.metrics if name.startswith(_LEARNED)):
        steps, ours, theirs = a.series(name).beside(b.series(name))
        differing = np.flatnonzero((ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs)))
        if len(differing):
            at = differing[0]
            yield int(steps[at]), f"{name} is {float(theirs[at])!r} against {float(ours[at])!r}"


def _sample_gaps(a: Run, b: Run) -> Iterator[tuple[int, str]]:
    """Yields the first difference among the samples that both runs saved."""
    others = _samples(b)
    other = next(others, None)
    for place, sample in _samples(a):
        while other and other[0] < place:
            other = next(others, None)
        if not other or other[0] != place:
            continue
        for name in _SAMPLE_FIELDS:
            if json.dumps(sample.get(name, [])) != json.dumps(other[1].get(name, [])):
                yield place[0], f"sample {place[1] + 1} has other {name}"
                return


def _samples(run: Run) -> Iterator[tuple[tuple[int, int], dict[str, Any]]]:
    """Yields each saved sample, after its step and its index within that step."""
    step = index = -1
    with suppress(ValueError):  # Samples after a damaged line cannot be matched up.
        for sample in records(run.folder / SAMPLES):
            step, index = sample["step"], index + 1 if sample["step"] == step else 0
            yield (step, index), sample


def _weight_gaps(a: Run, b: Run) -> Iterator[tuple[int, str]]:
    ours, theirs = final_weights(a), final_weights(b)
    if ours and theirs and a.status["step"] == b.status["step"] and ours != theirs:
        yield a.status["step"], "the weights differ"


def final_weights(run: Run) -> str | None:
    """Returns the digest of a run's weights, or None if it has none for its latest step."""
    noted = run.status.get("weights") or {}
    return noted["sha256"] if noted.get("step") == run.status["step"] else None
