"""Ranks with a fault planted in them."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F

from rlexp.batching.packing import Segment
from rlexp.doctor.examination import examine
from rlexp.doctor.worker import InspectedWorker
from rlexp.generation.engine import Engine
from rlexp.modeling.loading import load_model
from rlexp.modeling.recurrent.pack_scan import PackScan
from rlexp.modeling.tying import set_tying
from rlexp.parallel.groups import SingleGroup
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
        frozen, _ = load_model(self.spec.policy, self.model.mesh)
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


class ExpertGradientsTimesRanks(Faulty):
    """As where a mean over data-parallel ranks is taken for all weights but the experts."""

    def plant(self, module):
        take, ranks = self.model.take_gradients, self.model.mesh.ep.size
        self.model.take_gradients = lambda: {
            name: gradient * (ranks if ".experts." in name else 1)
            for name, gradient in take().items()
        }


class ExpertGradientsGrowWithEachPass(Faulty):
    def plant(self, module):
        def doubled(weight):
            weight.grad.mul_(2)

        module.model.layers[1].mlp.experts.down_proj.register_post_accumulate_grad_hook(doubled)


class RouterGradientNotSummed(Faulty):
    def plant(self, module):
        def own_share(_, args):
            return *args[:2], args[2] / 2 + args[2].detach() / 2

        module.model.layers[1].mlp.experts.register_forward_pre_hook(own_share)


class ExpertsNotSummed(Faulty):
    def plant(self, module):
        module.model.layers[1].mlp.experts.forward._tp = SingleGroup()


class GarbageInAnUnusedRow(Faulty):
    def plant(self, module):
        def garbage(gradient):
            return gradient.index_fill(0, torch.tensor(4), torch.nan)

        module.model.layers[1].mlp.experts.down_proj.register_hook(garbage)


class RouterBiasIn16Bits(Faulty):
    def plant(self, module):
        bias = module.model.layers[1].mlp.gate.e_score_correction_bias
        bias.copy_((bias + 16).bfloat16() - 16)  # Real ones are about that large.


class GeneratorDropsTheExpertsAdapter(Faulty):
    @contextmanager
    def session(self, sampling):
        adapter = self.model.module.model.layers[1].mlp.experts.adapters.down_proj
        with mock.patch.object(adapter, "lora_scale", 0), super().session(sampling) as session:
            yield session


class RoutesShiftedByAToken(Faulty):
    axis = 0

    @contextmanager
    def session(self, sampling):
        with super().session(sampling) as session:
            routes = session.decoder.routes
            session.decoder.routes = lambda sequence: np.roll(routes(sequence), 1, self.axis)
            yield session


class RoutesOfOtherLayers(RoutesShiftedByAToken):
    axis = 1


class RoutesShiftedByAnMtpLayer(Faulty):
    """Counts a layer that only predicts further tokens as the first."""

    @contextmanager
    def session(self, sampling):
        with super().session(sampling) as session:
            routes = session.decoder.routes
            session.decoder.routes = lambda sequence: np.insert(routes(sequence), 0, [0, 1], 1)[
                :, :-1
            ]
            yield session


class StateLeaks(Faulty):
    """Runs a pack as one sequence, as transformers' own functions do."""

    function = "torch_chunk_gated_delta_rule"

    def plant(self, module):
        self.model._hidden = partial(self.leaking, self.model._hidden)

    def leaking(self, hidden, inputs):
        def scan(recurrence, *rows):
            whole = PackScan([Segment(range(len(rows[0])), ())], rows[0].device)
            leaks = recurrence.name[1] == self.function and isinstance(inputs.scan, PackScan)
            return (whole if leaks else inputs.scan)(recurrence, *rows)

        return hidden(replace(inputs, scan=scan))


class ConvolutionLeaks(StateLeaks):
    function = "causal_conv1d_fn"


def failures(folder, *overrides, worker=InspectedWorker, layers=None):
    checks = list(examine(plan(*small(folder, *overrides)), layers, worker))
    has_routes = any(check.name == "generator's routes" for check in checks)
    has_turns = any(each.startswith("environment.") for each in overrides)
    assert len(checks) == 15 + 2 * has_routes + has_turns + ("adapter=lora" in overrides)
    return [check for check in checks if not check.passed]
