"""Generators with their own copy of the weights: real vLLM, and the built-in one."""

from dataclasses import replace

import pytest

from rlexp.errors import RunError
from rlexp.rollouts.mismatch import batch_mismatch
from tests import oracle
from tests.episodes.playing import interleaved
from tests.generation.sampling import check_stop_strings
from tests.ranks import Rig, worker_spec
from tests.runtime.refits import (
    DISTRIBUTIONS,
    EVEN,
    K_PROJ,
    LONG,
    REQUESTS,
    abandon_update,
    case,
    on_vllm,
    refit,
    sample,
    started,
    step,
)


def ids_of(groups):
    return [[completion.ids for completion in group] for group in groups]


@pytest.fixture(
    scope="module",
    params=[
        case("backend.colocated=false parallelism=pp2 backend.tp_size=2", slow=True),
        case("parallelism=fsdp backend.tp_size=2 model.tie_word_embeddings=false", slow=True),
        case("numerics=exact backend.colocated=false backend.tp_size=2", extra=True),
        case("backend=vllm"),
        case("backend=vllm backend.colocated=false parallelism=pp2 backend.replicas=2", "gemma3"),
        case("backend=vllm parallelism=tp2 model.tie_word_embeddings=false", "qwen3", extra=True),
        case("backend=vllm backend.colocated=false parallelism=fsdp backend.tp_size=2"),
        case("backend.colocated=false parallelism=fsdp cluster.device=cuda"),
        case("parallelism=pp2 backend.tp_size=2 cluster.device=cuda"),
        case("backend=vllm cluster.device=cuda"),
        case("backend=vllm parallelism=tp2 cluster.device=cuda"),
        case("backend=vllm backend.colocated=false cluster.device=cuda"),
    ],
)
def run(request, model_folder):
    family, overrides = request.param
    with started(model_folder(family, **EVEN), overrides) as rig:
        yield rig, model_folder(family, **EVEN), "vllm" in overrides


def test_a_stop_string_ends_a_completion_on_the_token_that_completes_it(run):
    refit(rig := run[0])
    check_stop_strings(rig, REQUESTS)


def test_later_turns_are_sampled_as_the_trainer_scores_them(run):
    rig, _, is_vllm = run
    refit(rig)
    batch = interleaved(rig, [LONG[:260], LONG[:140], LONG[:5]], DISTRIBUTIONS[1])
    scored = rig.clients.trainer.logprobs(batch, DISTRIBUTIONS[1])
    assert batch_mismatch(batch, scored)["token_mult_prob_error"] < 1.0001
    if is_vllm:  # The third turn finds a block of 128 in the cache, which earlier turns completed.
        refit(rig)
        rig.clients.team.generator.run(note_cache_hits)
        interleaved(rig, [LONG[::-1][:126]], DISTRIBUTIONS[1], samples=1)
        hits = rig.clients.team.generator.run(lambda worker: worker.hits)
        assert hits[0] < 126 < hits[-1]


def note_cache_hits(worker):
    engine, worker.hits = worker._llm.llm_engine, []

    def step(step=engine.step):
        outputs = step()
        worker.hits += [output.num_cached_tokens for output in outputs]
        return outputs

    engine.step = step


def test_the_first_completions_are_the_starting_models(run):
    rig, folder, is_vllm = run
    refit(rig)
    groups, stock = sample(rig), oracle.stock_model(folder)
    for request, group in zip(REQUESTS, groups, strict=True):
        assert len({completion.ids for completion in group}) > 1
        for completion in group:
            logits = oracle.stock_logits(stock, request.prompt, completion.ids)[:, :77]
            expected = logits.log_softmax(-1)[range(len(logits)), list(completion.ids)]
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
            assert completion.truncated == (completion.ids[-1] not in (0, 2, 7))
    assert ids_of(sample(rig, requests=REQUESTS[::-1])) == ids_of(groups)[::-1]
    reseeded = [replace(request, key=(1, *request.key[1:])) for request in REQUESTS]
    assert ids_of(sample(rig, requests=reseeded)) != ids_of(groups)
    if not is_vllm:
        assert ids_of(groups) == ids_of(sample(Rig.alone(worker_spec(folder))))


def test_every_update_reaches_the_generator(run, request):
    rig, versions = run[0], []
    for distribution in DISTRIBUTIONS + DISTRIBUTIONS[:2]:
        groups, error = step(rig, distribution)
        assert error == 1 if "numerics=exact" in request.node.name else error < 1.0001
        versions += {completion.version for group in groups for completion in group}
    assert versions == list(range(versions[0], versions[0] + 6))


def test_a_skipped_update_is_caught(run):
    step(run[0])
    with pytest.raises(RunError, match=r"update( \d+)? was skipped"):
        sample(run[0])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("skip", f"never received {K_PROJ}"),
        ("corrupt", f"{K_PROJ} reached the generator corrupted"),
        ("shuffle", f"{K_PROJ} reached the generator corrupted"),
        ("rename", "no place for model.stray"),
    ],
)
def test_a_wrong_tensor_is_caught_by_name(run, fault, message):
    rig, _, is_vllm = run
    step(rig)
    rig.ask(lambda worker: worker.sabotage(fault))
    with pytest.raises(RunError, match=message):
        refit(rig)
    rig.ask(lambda worker: worker.sabotage(None))
    if is_vllm:
        on_vllm(rig, "collective_rpc", abandon_update)
    assert step(rig)[1] < 1.0001
