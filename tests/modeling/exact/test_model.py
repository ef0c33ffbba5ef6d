"""Exact numerics against stock transformers, and against themselves in every bit."""

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from rlexp.algorithms.policy_loss import PolicyLoss
from rlexp.errors import UsageError
from rlexp.types import Continuation, Distribution, Example, Sampling
from tests import oracle, tiny
from tests.commands import plan, small
from tests.modeling.exact.histories import REQUESTS, history, history_on_threads
from tests.parallel.parity import assert_matches_stock
from tests.ranks import Rig, grpo_loss, settings, worker_spec

OTHERS = ["gemma4", "gpt2", "gpt_neox", "starcoder2", "mixtral", "deepseek_v2", "phi3", "olmo2"]
CUT = Distribution(0.7, top_p=0.9, top_k=20, vocab_size=77, with_entropy=True)


@pytest.mark.parametrize(
    "family", dict.fromkeys([*tiny.SHARDABLE, *tiny.WITH_EXPERTS, *tiny.RECURRENT, *OTHERS])
)
def test_gradients_match_stock(model_folder, family):
    worker = Rig.alone(worker_spec(model_folder(family), exact=True))
    found = worker.gradients(oracle.random_groups(), grpo_loss())
    assert_matches_stock(model_folder(family), found)


def test_cut_distributions_entropy_and_updates_match_fast_numerics(model_folder):
    loss = PolicyLoss(settings("algorithm.entropy_coef=0.1").algorithm, CUT)
    fast, exact = (
        Rig.alone(worker_spec(model_folder(), "train.weight_decay=0.1", exact=exact))
        for exact in (False, True)
    )
    start = parameters_to_vector(fast.weights().values())
    for _ in range(3):
        groups = fast.generate(REQUESTS, Sampling(CUT, 6, frozenset()))
        ours, theirs = (
            w.train(oracle.as_examples(REQUESTS, groups), loss, 1e-3) for w in (exact, fast)
        )
        assert ours.metrics == pytest.approx(theirs.metrics, rel=1e-4, abs=1e-5)
    moves = (parameters_to_vector(w.weights().values()) - start for w in (exact, fast))
    assert oracle.relative_error(*moves) < 1e-3


@pytest.mark.parametrize(
    ("family", "distribution"),
    [
        ("llama", CUT),
        ("starcoder2", None),
        ("deepseek_v2", None),
        pytest.param("gemma2", None, marks=pytest.mark.slow),
        pytest.param("llama_untied", None, marks=pytest.mark.slow),
        pytest.param("qwen3", None, marks=pytest.mark.slow),
        pytest.param("gemma3", CUT, marks=pytest.mark.slow),
    ],
)
def test_every_tp_size_gives_the_same_bits(model_folder, monkeypatch, family, distribution):
    monkeypatch.setattr("rlexp.modeling.packed.LOGITS_PER_CHUNK", 1500)
    spec = worker_spec(model_folder(family), exact=True)
    first, *others = (history_on_threads(spec, size, distribution) for size in (1, 2, 3, 4))
    assert all(other == first for other in others)


def test_fast_numerics_do_not(model_folder):
    """The tests of equal bits mean something only if this model's rounding can differ."""
    one, two = (Rig.on_threads(worker_spec(model_folder()), size) for size in (1, 2))
    groups = one.generate(REQUESTS, Sampling(Distribution(), 9, frozenset()))
    examples = oracle.as_examples(REQUESTS, groups)
    outcome, _ = (rig.train(examples, grpo_loss(), 1e-2) for rig in (one, two))
    assert 1 < oracle.prob_error(groups, outcome) < 1.0001
    assert one.digest() != two.digest()


@pytest.mark.parametrize(
    "override",
    [
        "train.micro_batch_tokens=7",
        "backend.max_sequences=3",
        "train.activation_checkpointing=true",
    ],
)
def test_batches_change_no_bit(model_folder, override):
    first, second = (
        history_on_threads(worker_spec(model_folder("gemma2"), each, exact=True))
        for each in ("train.micro_batch_tokens=999", override)
    )
    assert first == second


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "gpt_oss"])
def test_recomputed_layers_and_logits_have_the_same_bits(model_folder, monkeypatch, family):
    monkeypatch.setattr("rlexp.modeling.packed.LOGITS_PER_CHUNK", 1500)
    kept, recomputed = (
        Rig.alone(
            worker_spec(model_folder(family), f"train.activation_checkpointing={on}", exact=True)
        ).gradients(oracle.random_groups(), grpo_loss())
        for on in (False, True)
    )
    assert_matches_stock(model_folder(family), recomputed)
    torch.testing.assert_close(recomputed[1], kept[1], rtol=0, atol=0)


def test_code_that_runs_between_a_sessions_passes_keeps_torchs_operations(model_folder):
    rig = Rig.alone(worker_spec(model_folder(), exact=True))
    with rig.clients.generator.session(Sampling(Distribution(), 4, frozenset())):
        torch.ones(1).atan()
    assert not rig.model.operations.strangers


def test_a_losss_operation_with_no_exact_form_is_named_once(model_folder, capsys):
    class Arctangent(PolicyLoss):
        def advantages(self, scored, old):
            return super().advantages(scored, old).atan()

    rig = Rig.alone(worker_spec(model_folder(), exact=True))
    for _ in range(2):
        rig.train(oracle.random_groups(), Arctangent(settings().algorithm, Distribution()), 1e-2)
    assert capsys.readouterr().err.count("has no form of atan") == 1


def test_what_a_pass_keeps_grows_with_the_length_and_not_its_square(model_folder):
    rig = Rig.alone(worker_spec(model_folder(), exact=True))

    def largest(length):
        example = Example((7, 8, 9, 10) * (length // 4), (Continuation((5,), advantage=1.0),))
        with torch.profiler.profile(profile_memory=True) as profile:
            saved = rig.saved_bytes([example])
        return saved, max(event.self_cpu_memory_usage for event in profile.events())

    short, long = largest(128), largest(512)
    assert long[0] < 4.1 * short[0] and 2 * short[1] < long[1] < 4.1 * short[1]


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_threads_change_no_bit(model_folder, family):
    """Wide enough for torch to share its loops out."""
    folder = model_folder(family, intermediate_size=1501, vocab_size=4001)
    found = []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append(history(Rig.alone(worker_spec(folder, exact=True))))
    finally:
        torch.set_num_threads(1)
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("family", "override", "cause"),
    [
        ("mamba", "seed=0", "mamba"),
        ("llama", "backend=vllm", "vLLM has kernels of its own"),
        ("llama", "train.compile=true", "train.compile=false"),
    ],
)
def test_what_is_not_covered_is_refused(model_folder, family, override, cause):
    with pytest.raises(UsageError, match=f"numerics=exact does not cover.*{cause}"):
        plan(*small(model_folder(family), "numerics=exact", override))


def test_an_operation_with_no_exact_form_is_caught_by_the_probe(
    model_folder, monkeypatch, fresh_probe
):
    def mlp(self, x):
        return self.down_proj(torch.atan(self.gate_proj(x)) * self.up_proj(x))

    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP.forward", mlp)
    with pytest.raises(UsageError, match="it uses atan, which has no exact form"):
        plan(*small(model_folder(), "numerics=exact"))
