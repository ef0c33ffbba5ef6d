"""Log-probabilities and gradients with pictures, against stock transformers."""

from dataclasses import replace
from datetime import datetime
from functools import cache

import pytest
import torch

from rlexp.datasets.items import Prompt
from rlexp.datasets.picture_marks import joined
from rlexp.files.pictures import Picture
from rlexp.plan.models import policy_spec
from rlexp.plan.tokenizers import open_models
from rlexp.plan.vision import PictureNeed
from rlexp.types import Continuation, Distribution, Example, Request, Sampling
from tests import oracle
from tests.fixtures.viewers import image
from tests.ranks import Rig, grpo_loss, layout_overrides, parse, settings, worker_spec
from tests.vision.models import FAMILIES, Stock, in_tower

A, B, TALL = image(0), image(1), image(2, (10, 30))
# Two prompts differ only in their picture, and one picture is in two. The prompt with no picture
# is so long that it gets a data-parallel rank to itself.
PROMPTS = [
    (A, "What is it?"),
    (B, "What is it?"),
    ("Is ", TALL, " as ", A, "?"),
    ("There is no picture here. " * 12,),
]
REPLIES = [[(7, 8, 9), (10,)], [(7, 8, 9), (11, 12)], [(13, 14, 15, 16), (7, 9)], [(8,), (9, 7)]]
ADVANTAGES = [[1.0, -0.5], [-0.7, 0.4], [0.3, -1.2], [0.6, -0.9]]


def as_stock(parts):
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts
    ]
    return [{"role": "user", "content": content}], [p for p in parts if not isinstance(p, str)]


@cache
def planned(folder, *overrides, layout="tp1"):
    """Returns a worker's spec, the chat format, and the prompts' ids."""
    own = f"model.name={folder}", "model.trust_remote_code=true", *layout_overrides(layout)
    config = settings(*own, *overrides)
    model, _ = open_models(config, datetime.now(), pictures=PictureNeed("A row has a picture"))
    policy = policy_spec(config, folder, model.source.config, "float32", model.source.vision)
    spec = worker_spec(folder, *overrides, layout=parse(layout))
    prompts = []
    for parts in PROMPTS:
        parts = [p if isinstance(p, str) else Picture.of_image(p) for p in parts]
        pictures = tuple(p for p in parts if isinstance(p, Picture))
        prompt = Prompt([{"role": "user", "content": joined(parts)}], pictures=pictures)
        prompts.append(model.reader.chat.prompt_ids(prompt))
    return replace(spec, policy=policy, reference=policy), model.reader.chat, prompts


def examples_of(prompts):
    return [
        Example(ids, tuple(Continuation(r, advantage=a) for r, a in zip(*own, strict=True)))
        for ids, *own in zip(prompts, REPLIES, ADVANTAGES, strict=True)
    ]


def stock_gradient(stock):
    """Leaves GRPO's gradient on the model, and returns the loss and the log-probabilities."""
    found, total = [], 0
    for parts, replies, advantages in zip(PROMPTS, REPLIES, ADVANTAGES, strict=True):
        for reply, advantage in zip(replies, advantages, strict=True):
            found.append(stock.logprobs(*as_stock(parts), reply))
            total = total - advantage * (found[-1] - found[-1].detach()).exp().sum()
    (loss := total / sum(map(len, found))).backward()
    return loss.item(), torch.cat(found).detach()


@cache
def expected(folder):
    loss, logprobs = stock_gradient(stock := Stock(folder))
    named = stock.model.named_parameters()
    return loss, logprobs, {name: each.grad for name, each in named if each.grad is not None}


def check_against_stock(rig, folder, prompts, *, frozen):
    loss, logprobs, gradients = expected(folder)
    outcome, ours, _ = rig.gradients(examples_of(prompts), grpo_loss())
    assert outcome.metrics["loss"] == pytest.approx(loss, rel=1e-4)
    found = torch.tensor([each for sequence in outcome.logprobs for each in sequence])
    assert (found - logprobs).abs().max() < 1e-4
    assert any(map(in_tower, ours)) is not frozen
    wanted = {name: each for name, each in gradients.items() if not (frozen and in_tower(name))}
    oracle.assert_same_gradients(ours, wanted)


def check_generation(rig, folder, chat, prompts):
    distribution = Distribution(banned=chat.banned_ids)
    requests = [Request(ids, (0, index), 2) for index, ids in enumerate(prompts)]
    groups, stock = rig.generate(requests, Sampling(distribution, 5, frozenset())), Stock(folder)
    for parts, group in zip(PROMPTS, groups, strict=True):
        for each in group:
            theirs = stock.logprobs(*as_stock(parts), each.ids, chat.banned_ids)
            assert (torch.tensor(each.logprobs) - theirs).abs().max() < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_prompts_have_the_ids_that_the_processor_gives(family, vision_folder):
    _, chat, prompts = planned(folder := vision_folder(family))
    stock = Stock(folder)
    for parts, ids in zip(PROMPTS, prompts, strict=True):
        assert list(chat.model_ids(ids)) == stock.inputs(*as_stock(parts))["input_ids"][0].tolist()
    assert prompts[0] != prompts[1] and chat.model_ids(prompts[0]) == chat.model_ids(prompts[1])


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("tp_size", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_match_stock(family, tp_size, frozen, vision_folder):
    folder = vision_folder(family)
    spec, chat, prompts = planned(folder, f"model.freeze_vision={frozen}", layout=f"tp{tp_size}")
    rig = Rig.alone(spec) if tp_size == 1 else Rig.on_threads(spec, tp_size)
    check_against_stock(rig, folder, prompts, frozen=frozen)
    if frozen:
        check_generation(rig, folder, chat, prompts)


@pytest.mark.parametrize("layout", ["dp2", "cp2", "pp2"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_layout_matches_stock(family, layout, vision_folder, ranks_of):
    folder = vision_folder(family)
    for frozen in (True, False):
        spec, chat, prompts = planned(folder, f"model.freeze_vision={frozen}", layout=layout)
        rig = Rig.on(ranks_of(2), spec)
        check_against_stock(rig, folder, prompts, frozen=frozen)
    check_generation(rig, folder, chat, prompts)
    rig.train(examples_of(prompts), grpo_loss(), 1e-2)
    assert rig.replicas_agree()


def exact_history(rig, chat, prompts):
    sampling = Sampling(Distribution(banned=chat.banned_ids), 4, frozenset())
    groups = rig.generate(
        requests := [Request(ids, (n,), 2) for n, ids in enumerate(prompts)], sampling
    )
    outcome = rig.train(
        oracle.as_examples(requests, groups), grpo_loss(sampling.distribution), 1e-2
    )
    assert outcome.logprobs == [each.logprobs for group in groups for each in group]
    return groups, outcome, rig.digest()


@pytest.mark.parametrize("family", FAMILIES)
def test_exact_numerics_match_stock_and_have_the_same_bits_at_tp_2(family, vision_folder):
    spec, chat, prompts = planned(folder := vision_folder(family), "numerics=exact", layout="tp2")
    alone = Rig.alone(spec)
    check_against_stock(alone, folder, prompts, frozen=True)
    assert exact_history(Rig.on_threads(spec, 2), chat, prompts) == exact_history(
        alone, chat, prompts
    )


@pytest.mark.parametrize("layout", ["cp2", "pp2"])
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_exact_numerics_have_the_same_bits_across_processes(
    family, layout, vision_folder, ranks_of
):
    spec, *shown = planned(vision_folder(family), "numerics=exact", layout=layout)
    assert exact_history(Rig.on(ranks_of(2), spec), *shown) == exact_history(
        Rig.alone(spec), *shown
    )
