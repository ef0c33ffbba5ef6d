"""The CUDA paths, against stock transformers on the CPU."""

import pytest
import torch

from rlexp.batching.batch import Batch
from rlexp.batching.packing import pack_batch
from rlexp.modeling import pack_attention
from rlexp.modeling.inputs import Layer
from rlexp.parallel.schedule import run_1f1b
from rlexp.training.scored import ScoredBatch
from rlexp.types import Distribution, Request, Sampling, TokenLogprobs
from tests import oracle, tiny
from tests.commands import small, train
from tests.ranks import Rig, grpo_loss, start_ranks, worker_spec

pytestmark = pytest.mark.gpu
REQUESTS = [Request(e.prompt, (0, i), 4) for i, e in enumerate(oracle.random_groups())]


def cuda_spec(folder, family, *overrides, dtype="float32"):
    packed = family not in tiny.UNPACKABLE
    return worker_spec(folder, *overrides, device="cuda", dtype=dtype, packed=packed)


def stock_gradients(folder):
    stock = oracle.stock_model(folder)
    oracle.stock_policy_gradient(stock, oracle.random_groups())
    return {name: parameter.grad for name, parameter in stock.named_parameters()}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_float32_gradients_match_stock(model_folder, family):
    worker = Rig.alone(cuda_spec(model_folder(family), family))
    _, gradients, _ = worker.gradients(oracle.random_groups(), grpo_loss())
    oracle.assert_same_gradients(gradients, stock_gradients(model_folder(family)))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", tiny.SHARDABLE)
def test_bfloat16_gradients_are_near_stock(model_folder, family, checkpointing):
    override = f"train.activation_checkpointing={checkpointing}"
    worker = Rig.alone(cuda_spec(model_folder(family), family, override, dtype="bfloat16"))
    _, gradients, _ = worker.gradients(oracle.random_groups(), grpo_loss())
    actual, expected = (
        torch.nn.utils.parameters_to_vector(each.values())
        for each in (gradients, stock_gradients(model_folder(family)))
    )
    assert 1e-4 < oracle.relative_error(actual, expected) < 0.1


@pytest.mark.parametrize("window", [None, 5])
def test_the_fused_kernel_sees_what_the_masked_one_does(window):
    tokens, layer = (
        pack_batch(Batch.of(oracle.random_groups())),
        Layer(torch.nn.Identity(), 0.3, None, window),
    )
    torch.manual_seed(0)
    inputs = [
        torch.randn(len(tokens.ids), heads, 16, device="cuda").bfloat16() for heads in (6, 2, 2)
    ]
    assert pack_attention._flash_applies(layer, inputs[0], inputs[2])
    attend = pack_attention.PackAttention(tokens.segments, torch.device("cuda"))
    expected = attend(layer, *(tensor.float() for tensor in inputs))
    assert oracle.relative_error(attend(layer, *inputs).float(), expected) < 0.01


@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1.0001), ("bfloat16", 1.05)])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_generator_and_trainer_agree_as_the_weights_move(model_folder, family, dtype, limit):
    worker = Rig.alone(cuda_spec(model_folder(family), family, dtype=dtype))
    for distribution in (Distribution(), Distribution(0.7, 0.9), Distribution(top_k=20)):
        groups = worker.generate(REQUESTS, Sampling(distribution, 14, frozenset({0, 2, 7})))
        outcome = worker.train(oracle.as_examples(REQUESTS, groups), grpo_loss(distribution), 1e-2)
        assert outcome.metrics["grad_norm"] > 0
        assert oracle.prob_error(groups, outcome) < limit


@pytest.mark.parametrize("algorithm", ["dpo", "sft"])
def test_offline_algorithms_follow_the_cpus_losses(model_folder, tmp_path, algorithm):
    def losses(device):
        overrides = small(model_folder(), f"algorithm={algorithm}", f"cluster.device={device}")
        return [step["train/loss"] for step in train(tmp_path / device, *overrides)[1:]]

    assert losses("cuda") == pytest.approx(losses("cpu"), abs=0.05)


def test_one_rank_offloads_and_resumes(model_folder, tmp_path):
    options = small(model_folder(), "cluster.device=cuda", "parallelism.cpu_offload=true")
    train(tmp_path, *options)
    metrics = train(
        tmp_path, f"resume={tmp_path}", "train.steps=4", "parallelism.cpu_offload=false"
    )
    assert metrics[-1]["train/grad_norm"] > 0
    assert max(step["train/token_mult_prob_error"] for step in metrics[1:]) < 1.05


@pytest.fixture(scope="module")
def two_ranks():
    with start_ranks(2, "cuda") as team:
        yield team.trainer


@pytest.mark.parametrize("layout", ["fsdp", "cp2", "pp2", "tp2"])
@pytest.mark.parametrize("offload", [False, True])
def test_layouts_in_bfloat16_and_with_offloading(
    two_ranks, model_folder, tmp_path, layout, offload
):
    folder, distribution = model_folder("gemma3"), Distribution(0.7, 0.9)
    overrides = f"parallelism={layout}", f"parallelism.cpu_offload={offload}"
    two_ranks = Rig.on(two_ranks, cuda_spec(folder, "gemma3", *overrides, dtype="bfloat16"))
    _, gradients, _ = two_ranks.gradients(oracle.random_groups(), grpo_loss())
    actual, expected = (
        torch.nn.utils.parameters_to_vector(each.values())
        for each in (gradients, stock_gradients(folder))
    )
    assert oracle.relative_error(actual, expected) < 0.1
    start = two_ranks.weights()
    for _ in range(2):
        groups = two_ranks.generate(REQUESTS, Sampling(distribution, 14, frozenset({0, 2})))
        examples = oracle.as_examples(REQUESTS, groups)
        outcome = two_ranks.train(examples, grpo_loss(distribution), 1e-2)
        assert oracle.prob_error(groups, outcome) < 1.05
    assert two_ranks.replicas_agree()
    assert not any(torch.equal(start[name], now) for name, now in two_ranks.weights().items())
    assert two_ranks.save(tmp_path)[0]


def test_no_micro_batch_waits_for_the_device(model_folder):
    worker = Rig.alone(cuda_spec(model_folder(), "llama", dtype="bfloat16"))
    loss, model = grpo_loss(), worker.model

    batches = Batch.of(oracle.random_groups()).split(3)

    def forward(index, received):
        logprobs = TokenLogprobs(*model.forward(batches[index], Distribution(), received))
        return loss.compute(ScoredBatch(batches[index], logprobs))["policy_loss"]

    torch.cuda.set_sync_debug_mode("error")
    try:
        with model.scoring():
            run_1f1b(model.mesh.pp, len(batches), forward, None)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert model.sharding.norm(model.sharding.take_gradients()) > 0
