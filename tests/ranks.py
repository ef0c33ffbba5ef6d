"""Builds workers for tests, and looks inside them."""

import os
import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import pytest
import torch

from rlexp.algorithms.grpo_loss import GrpoLoss
from rlexp.cli.app import compose_config
from rlexp.config.schema import ParallelismConfig
from rlexp.modeling.loading import ModelSpec
from rlexp.parallel.groups import Alone
from rlexp.runtime.host import Host
from rlexp.runtime.launch import launch
from rlexp.runtime.placement import Placement
from rlexp.runtime.worker import Worker, WorkerSpec
from rlexp.training.state import moments_of
from rlexp.types import Distribution

_COMPOSING = threading.Lock()  # Hydra is a singleton, and ranks may be threads


@cache
def settings(*overrides):
    with _COMPOSING:
        return compose_config(overrides)


class _GpuSharingHost(Host):
    """NCCL refuses two ranks on one GPU unless it takes them for different machines."""

    def settle(self, address, threads, nccl, gpu):
        os.environ["NCCL_HOSTID"] = str(os.getpid())
        return super().settle(address, threads, nccl, "0")


@contextmanager
def enough_gpus(count):
    """Where there are fewer, the ranks share the first, and NCCL runs over loopback."""
    with pytest.MonkeyPatch.context() as patch:
        if 0 < torch.cuda.device_count() < count:
            patch.setattr("rlexp.runtime.launch.Host", _GpuSharingHost)
            patch.setattr("rlexp.run.plan.check_fit", lambda *_: None)
            patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        yield


@contextmanager
def start_ranks(count, device="cpu"):
    placement = Placement(count, device, cores=1, timeout=120)
    with enough_gpus(count * (device == "cuda")), launch(placement) as team:
        yield team.trainer


def grpo_loss(distribution=None):
    return GrpoLoss(settings().algorithm, distribution or Distribution())


def worker_spec(folder, *overrides, device="cpu", layout=None, **model):
    config = settings("train.micro_batch_tokens=30", *overrides)
    policy, layout = ModelSpec(folder, **{"packed": True} | model), layout or config.parallelism
    return WorkerSpec(policy, policy, config.train, config.backend, layout, device)


class OpenWorker(Worker):
    """Given more ranks than its layout has, it is tensor-parallel over all of them."""

    def __init__(self, spec, group=None):
        group = group or Alone()
        if spec.parallelism.ranks != group.size:
            spec = replace(spec, parallelism=ParallelismConfig.of(tp=group.size))
        super().__init__(spec, group)
        self.model, self.sharding = self.trainer.model, self.trainer.model.sharding

    def gradients(self, examples, objective):
        """The outcome, every parameter's whole gradient, and the norm."""
        outcome, parts = self.trainer.gradients(examples, objective)
        return outcome, self._whole(parts), self.model.norm(parts).item()

    def weights(self):
        return self._whole(self.sharding.weights())

    def state(self):
        """The whole weights and optimizer moments."""
        parts = [moments_of(self.trainer, moment) for moment in ("exp_avg", "exp_avg_sq")]
        return [self.weights(), *map(self._whole, parts)]

    def replicas_agree(self):
        """Whether every rank's copy of every weight has its owner's bits."""
        whole, parts = self.weights(), self.sharding.weights()
        shards = {name: self.sharding.shards[name] for name in parts.keys() & whole.keys()}
        agree = all(torch.equal(s.held_part(whole[n]), parts[n].cpu()) for n, s in shards.items())
        return all(self.model.mesh.world.collect(agree))

    def held_bytes(self):
        """Of weights and optimizer state, on the rank that has most."""
        state = [t for each in self.trainer.optimizer.state.values() for t in each.values()]
        weights = [getattr(p, "_local_tensor", p) for p in self.model.module.parameters()]
        return self._most([*weights, *self.trainer.weights.values(), *state])

    def saved_bytes(self, examples):
        """Of the activations kept for the backward passes, on the rank that has most."""
        saved, weights = [], set()

        def note(tensor):
            parameters = (getattr(p, "_local_tensor", p) for p in self.model.module.parameters())
            weights.update(p.untyped_storage().data_ptr() for p in parameters)
            if tensor.untyped_storage().data_ptr() not in weights:
                saved.append(tensor)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self.trainer.gradients(examples, grpo_loss())
        assert saved
        return self._most(saved)

    def _most(self, tensors):
        sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
        return max(self.model.mesh.world.collect(sum(sizes.values())))

    def _whole(self, parts):
        trained = [name for name, t in self.sharding.catalogue.items() if t.requires_grad]
        return {name: self.sharding.whole(name, parts).cpu() for name in trained}
