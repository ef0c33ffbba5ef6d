"""A frozen reference's log-probability of each response, computed once and kept in a file."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from rlexp import console
from rlexp.algorithms.loop import Policy
from rlexp.types import Distribution, Example

_EXAMPLES_PER_CALL = 32


class ReferenceCache:
    """The file is the run's own: shared between jobs, it would hide a reference's tp fault."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._totals: dict[str, list[float]] = {}

    def __getitem__(self, example: Example) -> list[float]:
        return self._totals[_key(example)]

    def fill(self, examples: Sequence[Example], policy: Policy) -> None:
        distinct = list(dict.fromkeys(examples))
        bar = console.progress("reference", "pair", total=len(distinct))
        with bar, self._file.open("a") as file:
            for start in range(0, len(distinct), _EXAMPLES_PER_CALL):
                batch = distinct[start : start + _EXAMPLES_PER_CALL]
                scored = iter(policy.score_reference(batch, Distribution()))
                for example in batch:
                    key, totals = _key(example), [sum(next(scored)) for _ in example.continuations]
                    self._totals[key] = totals
                    print(json.dumps({"key": key, "logprobs": totals}), file=file)
                bar.update(len(batch))


def _key(example: Example) -> str:
    ids = [example.prompt, *(continuation.ids for continuation in example.continuations)]
    return hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:32]
