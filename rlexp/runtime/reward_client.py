"""Reward models on ranks of their own. Each rank holds a whole copy of each model."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from rlexp.batching.micro_batches import balance
from rlexp.modeling.reward_model import RewardModel, RewardModelSpec
from rlexp.modeling.source import silence_libraries
from rlexp.parallel.groups import Group
from rlexp.runtime.memory import tune_process
from rlexp.runtime.worker_group import Replicas, WorkerGroup
from rlexp.types import Encoding


@dataclass(frozen=True)
class RewardSpec:
    models: tuple[RewardModelSpec, ...]
    device: str
    pass_tokens: int
    exact: bool


class RewardWorker:
    def __init__(self, spec: RewardSpec, _: Group) -> None:
        silence_libraries()
        if spec.exact:  # Stock kernels round by their count of threads, which a layout changes.
            torch.set_num_threads(1)
        self._models = {each: RewardModel(each, spec.device) for each in spec.models}
        tune_process(spec.device)

    def score(self, model: RewardModelSpec, passes: Sequence[Sequence[Encoding]]) -> list[float]:
        scores = [value for each in passes for value in self._models[model].score(each)]
        torch.cuda.empty_cache()  # The trainer may share the device.
        return scores


@dataclass(frozen=True)
class RewardClient:
    workers: WorkerGroup[RewardWorker]
    spec: RewardSpec

    def score(self, model: RewardModelSpec, sequences: Sequence[Encoding]) -> list[float]:
        """Scores the sequences on the reward ranks.

        The passes are made before they are shared out, so the count of ranks changes no bit.
        """
        passes = list(self._passes(sequences))
        costs = [len(each) * len(each[0].ids) for each in passes]
        shares = [[passes[i] for i in own] for own in balance(costs, self.workers.size)]
        results = self.workers.scatter(
            lambda worker, share: worker.score(model, share),
            shares,
            Replicas(len(shares)),
            "reward",
        )
        order = (each for share in shares for together in share for each in together)
        scores = dict(zip(order, itertools.chain(*results), strict=True))
        return [scores[each] for each in sequences]

    def _passes(self, sequences: Sequence[Encoding]) -> Iterator[list[Encoding]]:
        """Batches sequences of equal length only, since not every model ignores padding."""
        by_length: dict[int, list[Encoding]] = {}
        for each in sequences:
            by_length.setdefault(len(each.ids), []).append(each)
        for length, alike in by_length.items():
            size = 1 if self.spec.exact else max(self.spec.pass_tokens // length, 1)
            yield from (alike[start : start + size] for start in range(0, len(alike), size))
