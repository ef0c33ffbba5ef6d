"""A frozen reference's log-probability of each response, computed once and kept in a file."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from rlexp import console
from rlexp.algorithms.loop import Policy
from rlexp.types import Distribution, Example


class ReferenceCache:
    """The file is the run's own: shared between jobs, it would hide a reference's tp fault."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._totals: dict[str, list[float]] = {}
        if file.exists():  # a resumed run's, whose last line a crash may have torn
            whole, _, torn = file.read_bytes().rpartition(b"\n")
            os.truncate(file, file.stat().st_size - len(torn))
            records = map(json.loads, whole.splitlines())
            self._totals = {record["key"]: record["logprobs"] for record in records}

    def __getitem__(self, example: Example) -> list[float]:
        return self._totals[_key(example)]

    def fill(self, batches: Sequence[Sequence[Example]], policy: Policy) -> None:
        """A batch is scored as a whole, so that no sum's last bits depend on the run's length."""
        with self._file.open("a") as file:
            for batch in console.progress("reference", "batch", batches):
                distinct = {_key(example): example for example in batch}
                if distinct.keys() <= self._totals.keys():
                    continue
                scored = iter(policy.score_reference(list(distinct.values()), Distribution()))
                for key, example in distinct.items():
                    totals = [sum(next(scored)) for _ in example.continuations]
                    if self._totals.setdefault(key, totals) is totals:
                        print(json.dumps({"key": key, "logprobs": totals}), file=file)


def _key(example: Example) -> str:
    ids = [example.prompt, *(continuation.ids for continuation in example.continuations)]
    return hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:32]
