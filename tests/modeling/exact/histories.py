"""All that a few exact steps produce, to compare bit for bit across layouts."""

from rlexp.algorithms.policy_loss import PolicyLoss
from rlexp.types import Distribution, Request, Sampling
from tests import oracle
from tests.ranks import Rig, settings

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
