"""Times the way of one large step from the driver to the ranks and back, with no model.

The batch is split, sent through Ray, packed, put through the loss and collected, all by the code
that a run uses. Only the model's layers are left out.
"""

import argparse
import pickle
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import rlexp
from benchmarks.trial import peak_bytes
from rlexp import console
from rlexp.algorithms.policy_loss import PolicyLoss
from rlexp.batching.batch import Batch
from rlexp.batching.micro_batches import Batching
from rlexp.batching.packing import pack_batch
from rlexp.config.schema import ParallelismConfig
from rlexp.modeling.routing import Routers
from rlexp.parallel.groups import Group
from rlexp.parallel.mesh import Mesh
from rlexp.rollouts.mismatch import batch_mismatch
from rlexp.runtime.feature_cache import FeatureCache
from rlexp.runtime.launch import launch
from rlexp.runtime.placement import Placement
from rlexp.runtime.trainer_client import ModelClient
from rlexp.runtime.weight_sync_client import WeightSyncClient
from rlexp.runtime.worker_group import Replicas
from rlexp.training.shares import Share, ShareResult
from rlexp.training.trainer import forward_backward
from rlexp.types import Distribution

GROUP_SIZE, PROMPT_TOKENS, MICRO_BATCH_TOKENS = 16, 200, 16_384


@dataclass(frozen=True)
class Figures:
    seconds: float
    batch_bytes: int
    received_bytes: list[int]  # by rank


class EchoRank:
    """Stands for a worker and its model. It gives each token a value made from the token's id."""

    trains_tower = False
    routers = Routers(torch.nn.Module())

    def __init__(self, group: Group) -> None:
        self.mesh = Mesh.of(group, ParallelismConfig.of(dp=group.size))
        self.device = self.mesh.device

    def describe(self, _model: Any) -> tuple[Batching, Replicas]:
        return Batching(MICRO_BATCH_TOKENS, self.mesh.dp_size), Replicas.for_training(self.mesh)

    def showing(self, *_: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def scoring(self) -> AbstractContextManager[None]:
        return nullcontext()

    def forward(self, batch: Batch, _distribution: Distribution, _received: None) -> torch.Tensor:
        assert len(pack_batch(batch).predicting_rows) == len(batch.ids)
        return torch.tensor(_logprobs_of(batch.ids)).requires_grad_().expand(4, -1)

    def step(self, share: Share, loss: PolicyLoss) -> ShareResult:
        self.share = share
        return forward_backward(self, share, loss)

    def received_bytes(self) -> list[int]:
        return self.mesh.world.all_gather_object(_pickled_bytes(self.share))


def make_batch(completions: int, tokens: int) -> Batch:
    """Has the columns of a GRPO step."""
    rng, groups = np.random.default_rng(0), completions // GROUP_SIZE
    ids = rng.integers(50_000, size=groups * GROUP_SIZE * tokens, dtype=np.int32)
    return Batch(
        prompt_lengths=np.full(groups, PROMPT_TOKENS),
        group_sizes=np.full(groups, GROUP_SIZE),
        prompt_ids=rng.integers(50_000, size=groups * PROMPT_TOKENS, dtype=np.int32),
        lengths=np.full(groups * GROUP_SIZE, tokens),
        ids=ids,
        loss_mask=np.ones(len(ids), bool),
        truncated=np.zeros(groups * GROUP_SIZE, bool),
        generator_logprobs=_logprobs_of(ids),
        weight_versions=np.ones(len(ids), np.int32),
        advantages=rng.standard_normal(groups * GROUP_SIZE, np.float32).repeat(tokens),
    )


def measure(workers: Any, batch: Batch) -> Figures:
    workers.host(EchoRank)
    client = ModelClient(workers, WeightSyncClient(workers), FeatureCache(), lambda rank: rank)
    loss = PolicyLoss(rlexp.load_config().algorithm, Distribution())
    start = time.perf_counter()
    step = client.dispatch(lambda rank, share: rank.step(share, loss), batch, loss, backward=True)
    error = batch_mismatch(batch, step.logprobs)["token_mult_prob_error"]
    seconds = time.perf_counter() - start
    if error != 1:
        raise rlexp.RunError(f"Tokens came back in the wrong places: the error is {error}.")
    received = workers.run(lambda rank: rank.received_bytes())
    return Figures(seconds, _pickled_bytes(batch), received)


def _logprobs_of(ids: np.ndarray) -> np.ndarray:
    return np.multiply(ids, -1e-4, dtype=np.float32)


def _pickled_bytes(value: Any) -> int:
    """Counts as Ray stores it, with the arrays beside the pickle and not copied into it."""
    buffers: list[pickle.PickleBuffer] = []
    header = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return len(header) + sum(buffer.raw().nbytes for buffer in buffers)


def main() -> None:
    parser = argparse.ArgumentParser("make bench-transport ARGS=", description=__doc__)
    parser.add_argument("--completions", type=int, default=8192, help="(8192)")
    parser.add_argument("--tokens", type=int, default=2000, help="in each (2000)")
    parser.add_argument("--ranks", type=int, default=2, help="data-parallel (2)")
    options = parser.parse_args()
    if options.completions < GROUP_SIZE or min(options.tokens, options.ranks) < 1:
        parser.error(f"it takes at least {GROUP_SIZE} completions, one token and one rank")
    with launch(Placement(options.ranks, "cpu", cores=options.ranks, timeout=600)) as team:
        batch = make_batch(options.completions, options.tokens)
        found = measure(team.trainer, batch)
    shares = ", ".join(f"{each / found.batch_bytes:.0%}" for each in found.received_bytes)
    console.say(
        f"{len(batch.lengths):,} completions x {options.tokens:,} tokens, dp {options.ranks}"
    )
    console.table(
        [
            ["  split, send, pack and collect", f"{found.seconds:.1f} s"],
            ["  the driver's peak memory", f"{peak_bytes('cpu') / 1e9:.2f} GB"],
            [f"  each rank's share of {found.batch_bytes / 1e6:,.0f} MB", shares],
        ]
    )


if __name__ == "__main__":
    main()
