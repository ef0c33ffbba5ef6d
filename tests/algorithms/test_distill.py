"""On-policy distillation, against the exact reverse KL and stock transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import rlexp
from rlexp.algorithms.distill import DistillLoss, kl_terms
from rlexp.batching.batch import Batch
from rlexp.errors import UsageError
from rlexp.sweeps.sharing import Demand
from rlexp.tracking.step_log import mean_with_error
from rlexp.types import Continuation, Distribution, Example
from tests import oracle, tiny
from tests.commands import DIGITS, plan, read_lines, small, status, train, write_lines
from tests.ranks import Rig, settings, worker_spec

ENDS = torch.tensor([0, 2])
WORDS = 77  # The tokenizer's share of the tiny models' vocabulary.


@pytest.fixture(scope="module")
def teacher(model_folder):
    return model_folder("qwen3", seed=1, layers=4)


@pytest.fixture(scope="module")
def distil(model_folder, teacher):
    def overrides(*more):
        given = small(model_folder(), "algorithm=distill", f"algorithm.teacher={teacher}")
        return [
            *(each for each in given if each != DIGITS),
            "train.lr=4e-3",
            "train.steps=4",
            "algorithm.group_size=4",
            *more,
        ]

    return overrides


@pytest.fixture(scope="module")
def run(distil, tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("distil"), *distil("checkpoint.every=2"))
    return folder


def figures(metrics, name):
    return [row[name] for row in metrics if name in row]


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_the_expected_gradient_is_the_exact_reverse_kls(model_folder, temperature):
    """Each token is trained on alone, and its gradient weighted by its chance of being drawn."""
    shape = {"vocab_size": 7, "layers": 1}
    student, teacher = model_folder(**shape), model_folder("qwen3", seed=1, **shape)
    prompt, stock = (1, 4, 2, 6), oracle.stock_model(student)

    def logprobs(model):
        return (oracle.stock_logits(model, prompt, [0])[0] / temperature).log_softmax(-1)

    def gradient_of(value):
        names, parameters = zip(*stock.named_parameters(), strict=True)
        found = torch.autograd.grad(value, parameters, retain_graph=True)
        return dict(zip(names, found, strict=True))

    q, p = logprobs(stock), logprobs(oracle.stock_model(teacher)).detach()
    reverse, forward = gradient_of(q.exp() @ (q - p)), gradient_of(p.exp() @ (p - q))

    rig = Rig.alone(worker_spec(student))
    loss = DistillLoss(settings("algorithm=distill").algorithm, Distribution(temperature))
    expected = dict.fromkeys(reverse, 0)
    for token, chance in enumerate(q.exp().tolist()):
        batch = Batch.of([Example(prompt, (Continuation((token,), advantage=0.0),))])
        _, found, _ = rig.gradients(replace(batch, ref_logprobs=p[[token]].numpy()), loss)
        expected = {name: total + chance * found[name] for name, total in expected.items()}
    oracle.assert_same_gradients(expected, reverse)
    assert min(oracle.relative_error(expected[name], forward[name]) for name in forward) > 0.01


def stock_step(run, student, teacher, rewarded=lambda samples: [0] * len(samples), temperature=1):
    """Returns the first step's KL and gradient norm, as stock transformers has them."""
    samples = [each for each in read_lines(run / "samples.jsonl") if each["step"] == 1]
    models = oracle.stock_model(student), oracle.stock_model(teacher)

    def logprobs(model, sample):
        """Each token's own, and the same with the two end tokens counted as one."""
        ids = torch.tensor(sample["completion_ids"])
        logits = oracle.stock_logits(model, sample["prompt_ids"], ids.tolist())[:, :WORDS]
        every = (logits / temperature).log_softmax(-1)
        own = every[range(len(ids)), ids]
        return torch.stack([own, every[:, ENDS].logsumexp(-1).where(torch.isin(ids, ENDS), own)])

    (own, q), (_, p) = (torch.cat([logprobs(m, each) for each in samples], 1) for m in models)
    lengths = torch.tensor([len(each["completion_ids"]) for each in samples])
    advantages = (p - q).detach() + torch.tensor(rewarded(samples)).repeat_interleave(lengths)
    (-(advantages * own).mean()).backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in models[0].parameters()])
    return pytest.approx((float((q - p).detach().mean()), float(norm)), rel=1e-4)


def logged(run):
    first = next(row for row in read_lines(run / "metrics.jsonl") if row["step"] == 1)
    assert first["train/token_mult_prob_error"] < 1.0001
    return first["train/teacher_kl"], first["train/grad_norm"]


def test_a_step_needs_no_reward_and_the_held_out_kl_falls(run, model_folder, teacher):
    assert logged(run) == stock_step(run, model_folder(), teacher)
    metrics = read_lines(run / "metrics.jsonl")
    before, after = figures(metrics, "validation/teacher_kl")
    assert 0 < after < 0.8 * before and not figures(metrics, "train/reward")


def test_a_reward_is_added_to_groups_of_one(distil, model_folder, teacher, tmp_path):
    def rewarded(samples):
        rewards = np.array([each["reward"] for each in samples])
        assert rewards.std() > 0
        return 0.5 * (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)

    lone = "algorithm.group_size=1", "train.batch_size=8", "train.steps=1", "eval.every=0"
    train(tmp_path, *distil(*lone, DIGITS, "algorithm.reward_coef=0.5", "sampling.temperature=0.7"))
    assert logged(tmp_path) == stock_step(tmp_path, model_folder(), teacher, rewarded, 0.7)


def test_a_student_has_nothing_to_learn_from_itself(distil, model_folder, tmp_path):
    itself = f"algorithm.teacher={model_folder()}", "train.steps=1", "eval.temperature=0"
    metrics = train(tmp_path, *distil(*itself))
    assert logged(tmp_path) == pytest.approx((0, 0), abs=1e-5)
    assert metrics[0]["validation/teacher_kl"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    "layout", ["tp2", "dp2", "cp2", pytest.param("pp2", marks=pytest.mark.slow), "dp2 tp2"]
)
def test_every_layout_distils_alike(distil, run, on_layout, tmp_path):
    metrics, expected = train(tmp_path, *distil(*on_layout)), read_lines(run / "metrics.jsonl")
    for name in ("train/teacher_kl", "train/grad_norm", "validation/teacher_kl"):
        assert figures(metrics, name) == pytest.approx(figures(expected, name), rel=1e-4)


@pytest.mark.parametrize("layout", ["tp2"])
def test_an_exact_adapter_has_the_same_bits_at_tp_2_and_across_a_resume(
    distil, on_layout, tmp_path
):
    exact = distil("numerics=exact", "adapter=lora", "train.steps=2", "eval.every=0")
    metrics = train(tmp_path / "one", *exact, "checkpoint.every=1")
    train(tmp_path / "two", f"resume={tmp_path}/one/checkpoints/step_1", *on_layout)
    assert min(figures(metrics, "train/grad_norm")) > 0
    assert status(tmp_path / "one")["weights"] == status(tmp_path / "two")["weights"]


@pytest.mark.parametrize("choice", [("resume={}",), ("model.name={}", "algorithm=distill")])
def test_eval_gives_the_last_kl_to_the_runs_own_teacher(run, tmp_path, choice):
    config = rlexp.load_config(*(each.format(run) for each in choice), "dataset.eval_size=16")
    last = read_lines(run / "metrics.jsonl")[-1]["validation/teacher_kl"]
    assert rlexp.evaluate(config, out=tmp_path).score == pytest.approx(last, rel=1e-5)


def test_the_standard_error_is_over_prompts():
    """Worked by hand: sums of 2 and 10 over 2 tokens each are means of 1 and 5."""
    batch = Batch.of([Example((1,), (Continuation((2, 3)),))] * 2)
    found = mean_with_error(
        "teacher_kl", kl_terms(batch, np.array([0.0, 2, 5, 5]), range(len(batch)))
    )
    assert found == pytest.approx({"teacher_kl": 3, "teacher_kl_stderr": 2})


def test_a_teacher_with_another_tokenizer_is_refused_by_name(distil, tmp_path):
    other = tiny.save(tmp_path, "llama", words=tiny.tokenizer(characters=tiny.CHARACTERS[::-1]))
    with pytest.raises(UsageError, match="another tokenizer") as error:
        plan(*distil(f"algorithm.teacher={other}"))
    assert other in str(error.value) and "teacher" in str(error.value)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm.kl_coef=0.1", "loads no second frozen model"),
        ("algorithm.max_rollouts=2", "Leave it at 1"),
        ("algorithm.overlong_buffer=0.5", "works on rewards, and dataset.reward is null"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(distil, override, message):
    with pytest.raises(UsageError, match=message):
        plan(*distil(override))


def test_a_lone_completion_is_compared_only_within_its_source(
    distil, model_folder, teacher, tmp_path
):
    """Each source's reward is a constant, so the rewards must add nothing."""
    rows = write_lines(tmp_path / "rows.jsonl", [{"prompt": f"Q{n}"} for n in range(8)])
    one = DIGITS.removeprefix("dataset.reward=").replace("digits", "constant")
    mix = ",".join(f"{{path:'{rows}',name:s{n},reward:'{n}*{one}'}}" for n in (1, 5))
    lone = "algorithm.group_size=1", "train.steps=1", "eval.every=0", "sampling.max_new_tokens=8"
    metrics = train(tmp_path / "run", *distil("dataset=file", f"dataset.mix=[{mix}]", *lone))
    assert figures(metrics, "train/reward") == [3]
    assert logged(tmp_path / "run") == stock_step(tmp_path / "run", model_folder(), teacher)
    with pytest.raises(UsageError, match="A step has one completion"):
        plan(*distil(DIGITS, *lone, "train.batch_size=1"))


def test_jobs_side_by_side_count_the_teachers_weights(distil, model_folder, teacher):
    with_teacher, without = (Demand.of(plan(*o)) for o in (distil(), small(model_folder())))
    weights = 4 * oracle.stock_model(teacher).num_parameters()
    assert with_teacher.host_bytes - without.host_bytes == weights


def test_an_evaluation_needs_room_for_its_teacher(distil, model_folder, tmp_path, monkeypatch):
    weights = 4 * oracle.stock_model(model_folder()).num_parameters()
    monkeypatch.setattr("rlexp.plan.memory.checks.machine_bytes", lambda: 300 * 2**20 + weights)
    with pytest.raises(UsageError, match="this model and those that score it would need"):
        rlexp.evaluate(rlexp.load_config(*distil()), out=tmp_path / "with")
    alone = rlexp.evaluate(rlexp.load_config(*small(model_folder())), out=tmp_path / "without")
    assert alone.metrics


@pytest.mark.parametrize("marker", ["<end>", "<done>"])
def test_a_student_that_ends_with_another_token_goes_on_ending(tmp_path, marker):
    words = tiny.tokenizer(template=tiny.TEMPLATE.replace("<end>", marker))
    words.add_tokens([marker], special_tokens=True)  # The student has no <done>.

    def coin(end, **options):
        """It writes "a" or ends, half and half."""
        model = oracle.stock_model(tiny.save(tmp_path / str(end), "llama_untied", **options))
        model.requires_grad_(False)
        for name, weight in model.named_parameters():
            weight.fill_(name.endswith(("embed_tokens.weight", "model.norm.weight")))
        model.lm_head.weight[[6, end]] = 14 / 36
        model.save_pretrained(tmp_path / str(end))
        return tmp_path / str(end)

    given = (
        "algorithm=distill",
        f"algorithm.teacher={coin(words.convert_tokens_to_ids(marker), words=words)}",
        "dataset.reward=null",
        "train.lr=1e-3",
    )
    metrics = train(tmp_path / "run", *small(coin(0), *given, "train.steps=12", "eval.every=0"))
    assert max(map(abs, figures(metrics, "train/teacher_kl"))) < 0.3
    assert metrics[-1]["train/mean_gen_tokens_per_sample"] < 3


def test_a_teacher_may_have_more_tokens_and_a_shorter_context(distil, tmp_path):
    (words := tiny.tokenizer()).add_tokens(["<think>"])
    other = (
        f"algorithm.teacher={tiny.save(tmp_path, 'llama', words=words, max_position_embeddings=64)}"
    )
    assert plan(*distil(other)).policy.reader.max_length == 64
    with pytest.raises(UsageError, match="its context is 64 tokens"):
        plan(*distil(other, "train.max_length=100"))
