"""All that a few exact steps produce, to compare bit for bit across layouts."""

from dataclasses import replace

import numpy as np

from rlexp.algorithms.policy_loss import PolicyLoss
from rlexp.types import Distribution, Request, Sampling
from tests import oracle
from tests.episodes.parity import PROMPTS, WARM, with_advantages
from tests.episodes.playing import interleaved
from tests.ranks import Rig, grpo_loss, lora_spec, settings, worker_spec

REQUESTS = [Request(e.prompt, (i,), 4) for i, e in enumerate(oracle.random_groups())]


def history(rig, distribution=None):
    """Returns all that two steps of GRPO produce."""
    distribution, found = distribution or Distribution(), []
    bonus = [f"algorithm.entropy_coef={0.1 * distribution.with_entropy}"]
    loss = PolicyLoss(settings(*bonus).algorithm, distribution)
    for _ in range(2):
        groups = rig.generate(REQUESTS, Sampling(distribution, 9, frozenset(range(5))))
        outcome = rig.train(oracle.as_examples(REQUESTS, groups), loss, 1e-2)
        assert outcome.logprobs == [c.logprobs for group in groups for c in group]
        assert outcome.metrics["grad_norm"] > 0.1
        found += [groups, outcome, rig.digest()]
    assert found[2] != found[5]
    return found


def history_on_threads(spec, tp_size=1, distribution=None):
    return history(Rig.on_threads(spec, tp_size), distribution)


def exact_spec(folder, targets=None, router_loss_coef=0):
    """Trains every weight, or an adapter on the targets."""
    options = {"exact": True, "router_loss_coef": router_loss_coef}
    if targets:
        spec = lora_spec(folder, "adapter.rank=3", f"adapter.targets={targets}", **options)
    else:
        spec = worker_spec(folder, **options)
    return replace(spec, reference=None)


def history_of_episodes(rig):
    """Returns all that two steps on episodes of three turns produce."""
    found, loss = [], grpo_loss(WARM)
    for _ in range(2):
        batch = with_advantages(interleaved(rig, PROMPTS, WARM, samples=2, size=4))
        outcome = rig.train(batch, loss, 1e-2)
        assert np.array_equal(np.concatenate(outcome.logprobs), batch.generator_logprobs)
        assert outcome.metrics["grad_norm"] > 0.01 and not outcome.metrics.get("route_flips")
        found += [outcome, rig.digest()]
    assert found[1] != found[3]
    return found
