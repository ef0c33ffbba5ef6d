import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import get_scheduler

from rlexp.algorithms.advantages import group_advantages, overlong_penalty
from rlexp.algorithms.dpo import PreferenceLoss
from rlexp.algorithms.policy_loss import PolicyLoss
from rlexp.algorithms.sft import CrossEntropyLoss
from rlexp.batching.batch import Batch
from rlexp.chat.encoding import Reader, encode_replies
from rlexp.chat.format import ChatFormat
from rlexp.datasets.forms import Forms
from rlexp.datasets.rows import Row
from rlexp.rollouts.mismatch import batch_mismatch, mismatch_metrics
from rlexp.rollouts.records import Rollouts
from rlexp.rollouts.scores import score_metrics
from rlexp.run.training_loop import learning_rate
from rlexp.training.scored import ScoredBatch
from rlexp.types import Continuation, Distribution, Example, TokenLogprobs
from tests import oracle, tiny
from tests.fixtures import trl_cases as cases
from tests.oracle import annotate
from tests.ranks import Rig, settings, worker_spec

TRL = load_file(Path(cases.__file__).with_name("trl.safetensors"))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [cases.save_model(tmp_path_factory.mktemp("trl"), seed) for seed in (0, 1)]


def sums_of(loss, examples, logprobs):
    return loss.compute(ScoredBatch(Batch.of(examples), logprobs))


def assert_matches_trl(case, folder, tp_size, examples, loss):
    outcome, gradients, _ = Rig.on_threads(worker_spec(folder), tp_size).gradients(examples, loss)
    assert outcome.metrics["loss"] == pytest.approx(TRL[f"{case}.loss"].item(), abs=1e-5)
    parts = TRL[f"{case}.gradient"].split([gradient.numel() for gradient in gradients.values()])
    expected = {n: part.view_as(g) for (n, g), part in zip(gradients.items(), parts, strict=True)}
    oracle.assert_same_gradients(gradients, expected)
    return outcome


@pytest.mark.parametrize("tp_size", [1, 2])
@pytest.mark.parametrize("case", cases.GRPO)
def test_grpo_matches_trl(models, case, tp_size):
    trl, ours = cases.GRPO[case]
    distribution = Distribution(trl.get("temperature", 1.0), with_entropy="entropy_coef" in trl)
    loss = PolicyLoss(settings(*ours).algorithm, distribution, cases.MAX_NEW_TOKENS)
    outcome = assert_matches_trl(case, models[0], tp_size, cases.grpo_batch(models[0]), loss)
    assert outcome.metrics["clip_fraction"] > 0.1


@pytest.mark.parametrize("tp_size", [1, 2])
@pytest.mark.parametrize("case", cases.DPO)
def test_dpo_matches_trl(models, case, tp_size):
    config = settings("algorithm=dpo", *cases.DPO[case][1])
    reader = Reader(ChatFormat(tiny.tokenizer(), frozenset({0}), use_template=False), 128)
    items = [Forms(config.dataset).pair(Row(row, "pairs", 1)) for row in cases.PAIRS]
    pairs = [encode_replies(item, reader, reader).policy for item in items]
    reference = Rig.alone(worker_spec(models[1])).score_reference(pairs, Distribution())
    pairs = annotate(pairs, ref_logprobs=reference)
    assert_matches_trl(case, models[0], tp_size, pairs, PreferenceLoss(config.algorithm))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        # The log-ratios are 1 and -2, so the chosen one leads by 3.
        (
            ["algorithm.label_smoothing=0.2"],
            0.8 * math.log1p(math.exp(-0.3)) + 0.2 * math.log1p(math.exp(0.3)),
        ),
        (["algorithm.loss=ipo"], (3 - 5) ** 2),
        (["algorithm.loss=ipo", "algorithm.length_average=true"], (1 / 2 + 2 / 1 - 5) ** 2),
    ],
)
def test_dpo_variants_match_values_worked_out_on_paper(overrides, expected):
    chosen = Continuation((1, 2), ref_logprobs=(-1.0, -1.0, -2.0))  # the reference has 3 tokens
    pair = Example((0,), (chosen, Continuation((3,), ref_logprobs=(-2.0,))))
    logprobs = torch.tensor([-1.0, -2.0, -4.0])
    loss = PreferenceLoss(settings("algorithm=dpo", *overrides).algorithm)
    sums = sums_of(loss, [pair], TokenLogprobs(logprobs, logprobs))
    assert sums["preference_loss"].item() == pytest.approx(expected)
    assert sums["accuracy"] == 1


def test_sft_is_the_stock_loss_on_the_unmasked_tokens(model_folder):
    mask = (True, True, False, False, True)
    example = Example((1, 9, 8), (Continuation((20, 2, 3, 30, 0), mask),))
    outcome, gradients, _ = Rig.alone(worker_spec(model_folder())).gradients(
        [example], CrossEntropyLoss()
    )
    stock = oracle.stock_model(model_folder())
    labels = torch.tensor([[-100, -100, -100, 20, 2, -100, -100, 0]])
    loss = stock(torch.tensor([[1, 9, 8, 20, 2, 3, 30, 0]]), labels=labels).loss
    loss.backward()
    assert outcome.metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    oracle.assert_same_gradients(gradients, {n: p.grad for n, p in stock.named_parameters()})


def test_the_kl_penalty_reads_the_untruncated_distribution():
    loss = PolicyLoss(settings("algorithm.kl_coef=1").algorithm, Distribution(top_k=2))
    group = Example((0,), (Continuation((1,), ref_logprobs=(-2.0,)),))
    sums = sums_of(loss, [group], TokenLogprobs(torch.tensor([-0.1]), torch.tensor([-1.0])))
    assert sums["kl_penalty"].item() == pytest.approx(math.exp(-1) + 1 - 1)


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([1, 0, 0, 0], [1.5, -0.5, -0.5, -0.5]),
        ([0] + [0.95] * 7, [-7 / 8**0.5] + [1 / 8**0.5] * 7),
        ([1, None, 0], [0.5**0.5, 0, -(0.5**0.5)]),
    ],
)
def test_advantages_are_bounded(rewards, expected):
    assert group_advantages(rewards, scale=True) == pytest.approx(expected, abs=1e-3)


def test_equal_rewards_give_exactly_zero():
    assert group_advantages([0.1] * 7, scale=True) == [0] * 7
    assert group_advantages([None, 3.0], scale=False) == [0, 0]


def test_unscaled_advantages_are_only_centred():
    assert group_advantages([3, 1], scale=False) == [1, -1]


def test_the_learning_rate_warms_up_and_stays():
    config = settings("train.lr=4", "train.warmup_steps=3").train
    assert [learning_rate(config, step) for step in range(1, 7)] == [1, 2, 3, 4, 4, 4]


def test_mismatch_metrics_match_values_worked_out_on_paper():
    half = math.log(0.5)  # the trainer's probabilities are 1/2, 1 and 2 times the generator's
    metrics = mismatch_metrics([(half, half), (2 * half,)], [(2 * half, half), (half,)])
    assert metrics == pytest.approx(
        {
            "token_mult_prob_error": 5 / 3,
            "max_seq_mult_prob_error": 2,
            "gen_kl_error": 0.5 / 3,
            "policy_kl_error": 0.5 / 3,
            "sampling_importance_ratio": 3.5 / 3,
            "approx_entropy": -4 * half / 3,
        }
    )
    one_sided = mismatch_metrics([(2 * half,)], [(half,)])
    assert one_sided["gen_kl_error"] == pytest.approx(2 - 1 + half)
    assert one_sided["policy_kl_error"] == pytest.approx(0.5 - 1 - half)


@pytest.mark.parametrize(
    ("how", "level", "weights", "share"),
    [
        ("truncate", "token", [2, 0.5, 1.5, 1], 0.5),
        ("mask", "token", [0, 0, 1.5, 1], 0.5),
        ("truncate", "sequence", [1.2, 1.2, 1.5, 1.5], 0),
        ("mask", "sequence", [1.2, 1.2, 0, 0], 0.5),
    ],
)
def test_importance_weights_match_values_worked_out_on_paper(how, level, weights, share):
    """The trainer finds the tokens 4, 0.3, 1.5 and 1 times as likely as the generator did."""
    most = 1.3 if (how, level) == ("mask", "sequence") else 2
    keys = {"": how, "_level": level, "_min": 0.5, "_max": most}
    config = settings(*(f"algorithm.correction{key}={value}" for key, value in keys.items()))
    new = torch.full((4,), -2.0, requires_grad=True)
    sampled = (new - torch.tensor([4, 0.3, 1.5, 1]).log()).view(2, 2).tolist()
    group = tuple(Continuation((1, 1), advantage=3.0, generator_logprobs=g) for g in sampled)
    loss = PolicyLoss(config.algorithm, Distribution())
    sums = sums_of(loss, [Example((1,), group)], TokenLogprobs(new, new))
    sums["policy_loss"].backward()
    assert new.grad.tolist() == pytest.approx([-3 * weight for weight in weights])
    assert sums["correction_fraction"] / 4 == share


def test_leave_one_out_compares_each_reward_with_the_mean_of_the_others():
    found = group_advantages([1.0, 0.0, None, 0.5], scale=False, leave_one_out=True)
    assert found == pytest.approx([1 - 0.25, 0 - 0.75, 0, 0.5 - 0.5])


def test_the_overlong_penalty_is_that_of_the_dapo_paper():
    lengths = (100, 16384, 17408, 20480)  # its limit is 20,480, with a buffer of 4,096
    assert [overlong_penalty(n, 20480, 0.2) for n in lengths] == pytest.approx([0, 0, 0.25, 1])


@pytest.mark.parametrize("average", ["token", "sequence", "max_tokens"])
def test_a_masked_completion_leaves_every_average(average):
    loss = PolicyLoss(settings(f"algorithm.average={average}").algorithm, Distribution(), 8)
    kept, masked = (
        Continuation((1, 2), advantage=1.0),
        Continuation((3,) * 4, (False,) * 4, advantage=5.0),
    )
    examples, logprobs = [Example((1,), (kept, masked))], torch.zeros(6)
    total = sums_of(loss, examples, TokenLogprobs(logprobs, logprobs))["policy_loss"]
    assert total / loss.count(Batch.of(examples))["policy_loss"] == (
        -2 / 8 if average == "max_tokens" else -1
    )


@pytest.mark.parametrize(("schedule", "warmup"), [("constant", 2), ("linear", 2), ("cosine", 0.11)])
def test_schedules_decay_as_those_of_transformers(schedule, warmup):
    own = f"train.schedule={schedule}", f"train.warmup_steps={warmup}"
    config = settings(*own, "train.steps=10", "train.lr=1.0").train
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    (stock,) = get_scheduler(schedule, optimizer, 2, 10).lr_lambdas
    found = [learning_rate(config, step) for step in range(3, 11)]
    assert found == pytest.approx([stock(step) for step in range(2, 10)])
    floored = replace(config, min_lr_ratio=0.2)
    assert learning_rate(floored, 10) == pytest.approx(0.2 + 0.8 * found[-1])


def scores_of(groups, *overrides, weight=1):
    """Each sample is its reward, or its parts, which are added up."""
    parts = [s if isinstance(s, dict) else {"mine": s} for group in groups for s in group]
    rewards, batch = (
        [weight * sum(each.values()) for each in parts],
        Batch.of([Example((1,), (Continuation((1,)),) * len(g)) for g in groups]),
    )
    problems, texts = [None] * len(groups), [""] * len(parts)
    rollouts = Rollouts(problems, batch, Distribution(), texts, rewards, [], [], parts=parts)
    return score_metrics(rollouts, settings(*overrides).eval)


@pytest.mark.parametrize(
    ("right", "wrong", "overrides", "expected"),
    [
        ({"number": 1, "length": -0.1}, {"number": 0, "length": -0.1}, [], 0.25),
        ({"tidy": 1, "math": 1}, {"tidy": 1, "math": 0}, [], 0.25),
        ({"mine": 1, "length": -0.1}, {"mine": 0, "length": -0.1}, [], 0.25),
        ({"tidy": 1, "mine": 1}, {"tidy": 1, "mine": 0}, [], None),
        ({"tidy": 1, "mine": 1}, {"tidy": 1, "mine": 0}, ["eval.pass_part=mine"], 0.25),
        ({"tidy": 1, "mine": 1}, {"tidy": 1, "mine": 0}, ["eval.pass_reward=2"], 0.25),
    ],
)
def test_a_pass_goes_by_the_part_that_says_what_is_right(right, wrong, overrides, expected):
    assert scores_of([[right], [wrong], [wrong], [wrong]], *overrides).get("pass@1") == expected


def test_a_lone_parts_weight_changes_no_pass():
    assert scores_of([[1], [0]], weight=0.5)["pass@1"] == 0.5


def test_pass_at_k_and_the_interval_match_values_worked_out_on_paper():
    found = scores_of([[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 0, 0]])
    assert [found[f"pass@{k}"] for k in (1, 2, 4)] == pytest.approx([0.25, (3 + 5) / 6 / 3, 2 / 3])
    assert found["reward_high"] == pytest.approx(0.25 + 1.96 * 0.25 / math.sqrt(3))
    none_right = scores_of([[0]] * 10)  # Wilson's bound is z^2 / (n + z^2)
    assert (none_right["reward_low"], none_right["reward_high"]) == pytest.approx(
        (0, 0.2775), abs=1e-4
    )


@pytest.mark.parametrize("variant", ["grpo", "gspo", "cispo"])
def test_nothing_about_a_masked_token_reaches_a_gradient_or_a_metric(variant):
    def result(junk):
        extras = ("kl_coef=0.1", "entropy_coef=0.1", "correction=truncate")
        config = settings(f"algorithm={variant}", *(f"algorithm.{each}" for each in extras))
        loss = PolicyLoss(config.algorithm, Distribution(top_k=2, with_entropy=True))
        column = np.array([-1.1, junk, -2.2], np.float32)
        names = ("generator_logprobs", "old_logprobs", "ref_logprobs", "advantages")
        batch = Batch.of([Example((1,), (Continuation((1, 2, 3), (True, False, True)),))])
        batch = replace(batch, **dict.fromkeys(names, column))
        new, other = torch.tensor([-1.0, -5.0, -2.0], requires_grad=True), torch.tensor(column)
        sums = loss.compute(ScoredBatch(batch, TokenLogprobs(new, new, other, other)))
        (sums["policy_loss"] + sums["kl_penalty"]).backward()
        metrics = {name: value.item() for name, value in sums.items()}
        return metrics, batch_mismatch(batch, new.detach().numpy()), new.grad.tolist()

    assert result(math.nan) == result(-5.0) == result(300.0)
    assert [bool(each) for each in result(0.0)[2]] == [True, False, True]


def test_dpo_sums_only_the_unmasked_tokens():
    chosen = Continuation((1, 2), (False, True), ref_logprobs=(-1.0,))
    pair = Example((0,), (chosen, Continuation((3,), ref_logprobs=(-1.0,))))
    logprobs = torch.tensor([-9.0, -2.0, -4.0])
    loss = PreferenceLoss(settings("algorithm=dpo", "algorithm.length_average=true").algorithm)
    sums = sums_of(loss, [pair], TokenLogprobs(logprobs, logprobs))
    assert (sums["logp_chosen"], sums["margin"].item()) == (-2, pytest.approx(0.1 * 2))
    assert loss.count(Batch.of([pair]))["sft_loss"] == 1
