"""Picks the samples that the page shows, without reading all of a long run's."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlexp.json_lines import whole_lines
from rlexp.report.runs import Run
from rlexp.tracking.folder import MISMATCHES, SAMPLES

_STRETCHES = 12


def pick_samples(run: Run, budget: int) -> list[dict[str, Any]]:
    """From about `budget` bytes: stretches all through the run, and its worst mismatches."""
    picked = []
    for name, share in ((MISMATCHES, budget // 4), (SAMPLES, budget)):
        for line in _lines(run.folder / name, share):
            try:
                picked.append(_shown(json.loads(line)) | {"worst": name == MISMATCHES})
            except (ValueError, KeyError, TypeError):  # A damaged line has nothing to show.
                continue
    return picked


def _lines(file: Path, budget: int) -> Iterator[bytes]:
    size = file.stat().st_size if file.exists() else 0
    if size <= budget:
        yield from whole_lines(file)
        return
    stretches = max(1, min(_STRETCHES, budget // len(next(whole_lines(file), b" "))))
    length = budget // stretches
    for index in range(stretches):
        left = length
        for line in whole_lines(file, (size - length) * index // max(stretches - 1, 1)):
            yield line
            if (left := left - len(line)) <= 0:
                break


def _shown(sample: dict[str, Any]) -> dict[str, Any]:
    tokens = sample.get("tokens") or [sample["completion"]]
    pairs = zip(sample["logprobs"], sample.get("trainer_logprobs") or (), strict=False)
    gaps = [None if None in (g, p) else float(f"{p - g:.2g}") for g, p in pairs]
    return {
        "step": sample["step"],
        "prompt": sample["prompt"],
        "reward": sample["reward"],
        "tokens": tokens,
        "gaps": gaps if len(gaps) == len(tokens) else [],
    }
