"""Holds ranks with an adapter to PEFT."""

import pytest
import torch

from rlexp.algorithms.sft import CrossEntropyLoss
from rlexp.modeling.lora.adapter import renamed
from rlexp.modeling.lora.peft_folder import in_own_form, peft_names
from tests import oracle
from tests.ranks import grpo_loss

LOSS, GROUPS = grpo_loss(), oracle.random_groups()


def assert_matches_peft(rig, base, adapter, load=oracle.stock_model):
    peft = oracle.peft_model(base, adapter, load)
    logprobs = torch.cat(oracle.stock_policy_gradient(peft, GROUPS))
    outcome, gradients, norm = rig.gradients(GROUPS, LOSS)
    theirs = oracle.adapter_gradients(peft)
    names = peft_names(rig.ask(lambda worker: worker.spec.policy.adapter))  # of experts' factors
    expected = {
        n: in_own_form(n, theirs.pop(renamed(n, names)), g.shape) for n, g in gradients.items()
    }
    assert not theirs
    assert sum(outcome.logprobs, ()) == pytest.approx(logprobs.tolist(), abs=1e-4)
    oracle.assert_same_gradients(gradients, expected)
    assert norm == pytest.approx(
        torch.stack([g.norm() for g in expected.values()]).norm().item(), rel=1e-4
    )
    loss = rig.measure(GROUPS, CrossEntropyLoss()).metrics["loss"]
    assert loss == pytest.approx(-logprobs.mean().item(), abs=1e-4)
