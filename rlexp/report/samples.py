"""Picks the samples that the page shows, without reading all of a long run's."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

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
            except (ValueError, KeyError, TypeError):  # torn, or being written
                continue
    return picked


def _lines(file: Path, budget: int) -> Iterator[bytes]:
    size = file.stat().st_size if file.exists() else 0
    if size <= budget:
        yield from file.read_bytes().splitlines() if size else ()
        return
    with file.open("rb") as stream:
        stretches = max(1, min(_STRETCHES, budget // len(stream.readline())))
        length = budget // stretches
        for index in range(stretches):
            start = (size - length) * index // max(stretches - 1, 1)
            stream.seek(start)
            if start:
                stream.readline()  # the rest of a line
            yield from stream.readlines(length)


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
