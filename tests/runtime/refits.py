"""Starts a trainer with a generator of its own, and checks their weight updates."""

import re
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import pytest

from rlexp.errors import RunError
from rlexp.runtime.clients import start_clients
from rlexp.types import Distribution, Request, Sampling
from tests import oracle
from tests.commands import plan, small
from tests.ranks import OpenWorker, Rig, enough_gpus, grpo_loss

# vLLM's kernels need wider heads than the other tests' models have, and sizes that divide.
EVEN = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "hidden_size": 64}
EVEN |= {"intermediate_size": 128, "max_position_embeddings": 512}
LONG = tuple(6 + index * 7 % 60 for index in range(300))  # several blocks of the prefix cache
REQUESTS = [Request(LONG[:length], (0, length), 4) for length in (300, 140, 5)]
DISTRIBUTIONS = [
    Distribution(vocab_size=77),
    Distribution(0.7, vocab_size=77),
    Distribution(top_k=20, vocab_size=77),
    Distribution(0.7, top_p=0.9, vocab_size=77),
]
K_PROJ = "model.layers.1.self_attn.k_proj.weight"


def case(overrides, family="llama", *, slow=False, extra=False):
    marks = [pytest.mark.vllm] * ("vllm" in overrides) + [pytest.mark.gpu] * ("cuda" in overrides)
    marks += [pytest.mark.slow] * slow + [pytest.mark.extra] * extra
    marks.append(pytest.mark.xdist_group(re.sub(r"\W", "_", overrides)))
    return pytest.param((family, overrides), id=f"{family} {overrides}", marks=marks)


class Saboteur(OpenWorker):
    """A trainer that can be told to get the next update wrong."""

    def start_sender(self, dtype, limit):
        super().start_sender(dtype, 40_000)  # so that even a tiny model takes many buckets
        self._fill = self.sender.fill

    def sabotage(self, fault):
        self.sender.fill = partial(self._fill_wrongly, fault)

    def _fill_wrongly(self, fault, index):
        entries = self._fill(index)
        for entry in (entry for entry in entries if entry.name == K_PROJ):
            if fault == "corrupt":
                self.sender._memory[entry.span.start + 5] ^= 1
            if fault == "shuffle":
                entry.view(self.sender._memory).copy_(entry.view(self.sender._memory).roll(1, 0))
            if fault == "rename":
                return [replace(e, name="model.stray") if e is entry else e for e in entries]
            if fault == "skip":
                return [e for e in entries if e is not entry]
        return entries


@contextmanager
def started(folder, overrides):
    with enough_gpus(3 * ("cuda" in overrides)):
        dtype = [] if "model.dtype" in overrides else ["model.dtype=float32"]
        found = plan(*small(folder, *dtype, *overrides.split()))
        generator = replace(found.generator_spec, max_length=400, stops_on_text=True)
        with start_clients(found.worker_spec, found.placement, generator, Saboteur) as clients:
            yield Rig(clients)


def refit(rig):
    rig.clients.weight_sync.push()


def on_vllm(rig, method, argument):
    rig.clients.team.generator.run(lambda worker: getattr(worker._llm, method)(argument))


def sample(rig, distribution=DISTRIBUTIONS[0], requests=REQUESTS):
    return rig.generate(requests, Sampling(distribution, 10, frozenset({0, 2, 7})))


def step(rig, distribution=DISTRIBUTIONS[0]):
    refit(rig)
    groups = sample(rig, distribution)
    outcome = rig.train(oracle.as_examples(REQUESTS, groups), grpo_loss(distribution), 3e-3)
    assert outcome.metrics["grad_norm"] > 0
    return groups, oracle.prob_error(groups, outcome)


def abandon_update(vllm_worker):
    """A real run ends at a failed update. These go on, to spare starting vLLM again."""
    with suppress(RunError):
        vllm_worker.weight_transfer_engine.finish_weight_update()
    vllm_worker.worker._weight_update_active = False
