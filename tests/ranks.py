"""Builds workers for tests, and looks inside them."""

import threading
from functools import cache

from rlexp.algorithms.losses import GrpoLoss
from rlexp.cli.app import compose_config
from rlexp.modeling.loading import ModelSpec
from rlexp.parallel.groups import Alone
from rlexp.runtime.worker import Worker, WorkerSpec
from rlexp.types import Distribution

_LOADING = threading.Lock()  # transformers cannot load on several threads at once


@cache
def settings(*overrides):
    return compose_config(overrides)


def grpo_loss(distribution=None):
    return GrpoLoss(settings().algorithm, distribution or Distribution())


def worker_spec(folder, *overrides, device="cpu", **model):
    config = settings("train.micro_batch_tokens=30", *overrides)
    policy = ModelSpec(folder, **{"packed": True} | model)
    return WorkerSpec(policy, policy, config.train, config.backend, device)


class OpenWorker(Worker):
    def __init__(self, spec, group=None):
        with _LOADING:
            super().__init__(spec, group or Alone())
        self.model = self.trainer.model

    def gradients(self, examples, objective):
        """The outcome, every parameter's whole gradient, and the norm."""
        outcome = self.trainer.gradients(examples, objective)
        named, sharding = dict(self.model.module.named_parameters()), self.model.sharding
        whole = {name: sharding.whole(p, p.grad).cpu() for name, p in named.items()}
        norm = sharding.gradient_norm(list(named.values())).item()
        self.model.module.zero_grad()
        return outcome, whole, norm

    def weights(self):
        named = self.model.module.named_parameters()
        return {name: self.model.sharding.whole(p, p.data).cpu() for name, p in named}

    def replicas_agree(self):
        """Whether every rank's copy of every weight has its owner's bits."""
        sharding, agree = self.model.sharding, True
        for parameter in self.model.module.parameters():
            if shard := sharding.shards.get(parameter):
                expected = shard.held_part(sharding.whole(parameter, parameter.data))
            else:
                expected = sharding.group.stack(parameter.data)[0]
            agree &= bool(sharding.group.stack((expected == parameter).all().int()).all())
        return agree

    def held_parameters(self):
        return sum(p.untyped_storage().nbytes() // 4 for p in self.model.module.parameters())
