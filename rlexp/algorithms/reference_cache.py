"""A frozen reference's log-probability of each response, computed once and kept in a file."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rlexp import console
from rlexp.batching.batch import Batch
from rlexp.chat.encoding import Replies
from rlexp.files.json_lines import cut_back, records
from rlexp.types import Distribution, Example

if TYPE_CHECKING:
    from rlexp.runtime.trainer_client import ScorerClient

TIE = 1e-3  # In nats. Against its own starting weights, a policy's log-ratios are only rounding.


class ReferenceCache:
    """The file is the run's own: shared between jobs, it would hide a reference's tp fault."""

    def __init__(self, file: Path) -> None:
        self._file = file
        cut_back(file)
        self._totals: dict[str, list[float]] = {r["key"]: r["logprobs"] for r in records(file)}

    def __getitem__(self, example: Example) -> list[float]:
        return self._totals[_key(example)]

    def batch(self, rows: Sequence[Replies]) -> Batch:
        """Returns the policy's tokens, with the reference's total for each reply."""
        totals = np.array([total for row in rows for total in self[row.reference]])
        return replace(Batch.of([row.policy for row in rows]), ref_totals=totals)

    def score(self, batches: Sequence[Sequence[Example]], scorer: "ScorerClient") -> None:
        """Has the reference score the batches that are not cached.

        A batch is scored as a whole, so that no sum's last bits depend on the run's length.
        """
        with self._file.open("a") as file:
            for examples in console.progress("reference", "batch", batches):
                distinct = {_key(example): example for example in examples}
                if distinct.keys() <= self._totals.keys():
                    continue
                batch = Batch.of(list(distinct.values()))
                sums = batch.totals(scorer.logprobs(batch, Distribution()))
                for key, replies in zip(distinct, batch.groups, strict=True):
                    totals = sums[replies].tolist()
                    if self._totals.setdefault(key, totals) is totals:
                        print(json.dumps({"key": key, "logprobs": totals}), file=file)


def _key(example: Example) -> str:
    ids = [example.prompt, *(continuation.ids for continuation in example.continuations)]
    return hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:32]
