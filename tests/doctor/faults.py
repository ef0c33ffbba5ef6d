"""Ranks with a fault planted in them."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from rlexp.doctor.examination import examine
from rlexp.doctor.worker import InspectedWorker
from rlexp.generation.engine import Engine
from rlexp.modeling.loading import load_model
from rlexp.modeling.tying import set_tying
from tests.commands import plan, small


class Faulty(InspectedWorker):
    def __init__(self, spec, group):
        super().__init__(spec, group)
        self.model = self.trainer.model
        self.plant(self.model.module)

    def plant(self, module):
        pass


class LostTie(Faulty):
    def plant(self, module):
        set_tying(module, tied=False)


class HeadOfItsOwn(Faulty):
    def plant(self, module):
        if self.model.mesh.is_last_stage:
            module.lm_head.weight = torch.nn.Parameter(module.lm_head.weight.detach().clone())


class MissingSum(Faulty):
    def plant(self, module):
        down = module.model.layers[1].mlp.down_proj
        down.forward = lambda features: F.linear(features, down.weight)


class MissingBackwardSum(Faulty):
    def plant(self, module):
        module.model.layers[1].mlp._forward_pre_hooks.clear()


class UnsummedReplicas(Faulty):
    def plant(self, module):
        shards, name = self.model.sharding.shards, "model.layers.0.self_attn.q_norm.weight"
        shards[name] = replace(shards[name], partial=False)


class NormCountsCopies(Faulty):
    def plant(self, module):
        def norm(parts):
            squares = sum(part.square().sum() for part in parts.values())
            return self.model.mesh.world.all_reduce(squares).sqrt()

        self.model.norm = norm


class OtherEnvironment(Faulty):
    def environment(self):
        first, second = super().environment()
        return [first, second | {"transformers": "4.0"}]


class StaleGenerator(Faulty):
    def plant(self, module):
        frozen, _ = load_model(self._spec.policy, self.model.mesh)
        self.engine = Engine(frozen, self.engine.config, self.engine.prefill_tokens)


class GeneratorIgnoresTemperature(Faulty):
    def session(self, sampling):
        raw = replace(sampling.distribution, temperature=1.0)
        return super().session(replace(sampling, distribution=raw))


class BothApplyTemperatureTwice(Faulty):
    def plant(self, module):
        logits = self.model._logits
        self.model._logits = lambda hidden: logits(hidden) / 0.7


class GeneratorNeverStops(Faulty):
    def session(self, sampling):
        return super().session(replace(sampling, stop_ids=frozenset()))


class ShiftedPositions(Faulty):
    def plant(self, module):
        self.model._hidden = partial(self.shifted, self.model._hidden)

    def shifted(self, hidden, inputs):
        return hidden(replace(inputs, positions=inputs.positions + (inputs.positions > 9)))


class ShiftedInTheCache(ShiftedPositions):
    def shifted(self, hidden, inputs):
        is_cached = type(inputs.attend).__name__.endswith("Cache")
        return hidden(replace(inputs, positions=inputs.positions + is_cached))


class WrongWeight(Faulty):
    def plant(self, module):
        name = "model.layers.1.post_attention_layernorm.weight"
        self.model.sharding.weights().get(name, torch.ones(1)).mul_(1.1)


class GradientsNotFinite(Faulty):
    def plant(self, module):
        self.model.norm = lambda parts: torch.tensor(torch.nan)


class FrozenWeights(Faulty):
    def plant(self, module):
        self.trainer.optimizer.step = lambda: None


class HalvedGradient(Faulty):
    def plant(self, module):
        module.model.layers[1].mlp.up_proj.weight.register_hook(lambda gradient: gradient / 2)


def failures(folder, *overrides, worker=InspectedWorker, layers=None):
    checks = list(examine(plan(*small(folder, *overrides)), layers, worker))
    assert len(checks) == 15
    return [check for check in checks if not check.passed]
