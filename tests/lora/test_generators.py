"""An adapter's way to generators that have weights of their own."""

import pytest

from rlexp.errors import RunError
from tests import oracle
from tests.runtime.refits import EVEN, REQUESTS, case, on_vllm, refit, sample, started, step

APART = "backend.colocated=false"
UNMERGED = "backend=vllm backend.merge_adapter=false"
NF4 = "model.quantize=nf4"
FACTOR = "model.layers.1.self_attn.k_proj.lora_B.weight"


@pytest.fixture(
    scope="module",
    params=[
        case(f"{APART} parallelism=fsdp backend.tp_size=2", slow=True),
        case("numerics=exact parallelism=pp2 backend.replicas=2", extra=True),
        case("backend=vllm parallelism=tp2", "qwen3"),
        case(f"{NF4} {APART} backend.tp_size=2", extra=True),
        case(f"{NF4} backend=vllm"),
        case(f"{NF4} {UNMERGED} {APART}", extra=True),
        case(UNMERGED),
        case(f"{UNMERGED} {APART} backend.tp_size=2", "gemma3", extra=True),
        case("backend=vllm cluster.device=cuda"),
        case("backend=vllm model.dtype=bfloat16 cluster.device=cuda"),
        case(f"backend=vllm model.dtype=bfloat16 {APART} cluster.device=cuda"),
    ],
)
def run(request, model_folder, tmp_path_factory):
    family, overrides = request.param
    base, folder = model_folder(family, **EVEN), tmp_path_factory.mktemp("adapter")
    oracle.save_adapter(base, folder, rank_pattern={"v_proj": 2})
    with started(base, f"{overrides} adapter=lora adapter.path={folder}") as rig:
        load = oracle.nf4_model if NF4 in overrides else oracle.stock_model
        yield rig, oracle.peft_model(base, folder, load), overrides


def note_names(worker):
    worker.sent, fill = [], worker._fill

    def noting(index):
        entries = fill(index)
        worker.sent += [entry.name for entry in entries]
        return entries

    worker.sender.fill = noting


def drop_factor(worker):
    worker.sender.fill = lambda index: [e for e in worker._fill(index) if e.name != FACTOR]


def ignore_next_factors(model):
    """vLLM itself passes over a layer whose name it does not know."""
    layer = model.model.layers[1].mlp.down_proj
    layer.set_lora = lambda *_: delattr(layer, "set_lora")


def test_the_first_completions_are_pefts(run):
    rig, peft, overrides = run
    refit(rig)
    for request, group in zip(REQUESTS, sample(rig), strict=True):
        for completion in group:
            logits = oracle.stock_logits(peft, request.prompt, completion.ids)[:, :77]
            expected = logits.log_softmax(-1)[range(len(logits)), list(completion.ids)]
            tolerance = 0.2 if "bfloat16" in overrides else 1e-4
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


def test_every_update_arrives_and_a_base_that_is_kept_does_not_travel_again(run):
    rig, _, overrides = run
    step(rig)
    rig.ask(note_names)
    versions = []
    for _ in range(4):
        groups, error = step(rig)
        assert error <= (1 if "exact" in overrides else 1.05 if "bfloat16" in overrides else 1.0001)
        versions += {completion.version for group in groups for completion in group}
    assert versions == list(range(versions[0], versions[0] + 4))
    sent = rig.ask(lambda worker: worker.sent)
    assert sent.count(FACTOR) == 4
    assert all(".lora_" in name for name in sent) == (APART in overrides)


def test_a_factor_that_does_not_reach_its_place_is_named(run):
    rig, _, overrides = run
    step(rig)
    if UNMERGED in overrides:
        on_vllm(rig, "apply_model", ignore_next_factors)
        with pytest.raises(RunError, match=r"do not hold model.layers.1.mlp.down_proj.lora_A"):
            refit(rig)
        assert step(rig)[1] < 1.0001
    rig.ask(drop_factor)
    with pytest.raises(RunError, match=f"never received {FACTOR}"):
        refit(rig)
