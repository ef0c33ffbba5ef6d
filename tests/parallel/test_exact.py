"""Exact numerics across processes: every layout gives one rank's bits."""

import itertools
from dataclasses import replace
from functools import cache

import pytest

import rlexp
from rlexp.batching.batch import Batch
from rlexp.report.findings import Result
from rlexp.report.runs import read_runs
from rlexp.report.verdicts import judge
from rlexp.tracking.folder import read_status
from tests import oracle, tiny
from tests.commands import small, train
from tests.modeling.exact.histories import (
    exact_spec,
    history,
    history_of_episodes,
    history_on_threads,
)
from tests.ranks import Rig, grpo_loss, parse, worker_spec


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
@pytest.mark.parametrize(
    "layout",
    [
        *("tp2", "dp2", "pp2", "dp3", "tp4", "dp2 tp2", "pp2 tp2", "dp2 pp2"),
        *("cp2", "cp3", "cp2 tp2", "dp2 cp2", "dp2 sh1", "dp4 sh2", "dp2 tp2 sh1"),
        *(pytest.param(f"{name} cuda", marks=pytest.mark.gpu) for name in ("tp2", "dp2", "pp2")),
    ],
)
def test_a_layout_changes_no_bit(ranks_of, model_folder, layout, family):
    sizes, device = parse(layout), "cuda" if "cuda" in layout else "cpu"
    spec = replace(worker_spec(model_folder(family), device=device, exact=True), reference=None)
    ranks = ranks_of(sizes.ranks, device)
    ranks = Rig.on(ranks, replace(spec, parallelism=sizes))
    assert history(ranks) == history_on_threads(spec)


def largest_sums(worker, share):
    """Returns the most float64 values that the accumulator holds at once, on any rank."""
    accumulator, sizes = worker.model._accumulator, []
    buffer = accumulator.buffer

    def counted(name):
        found, held = buffer(name), (accumulator._sums, accumulator._unshared)
        sizes.append(sum(each.numel() for sums in held for each in sums.values()))
        return found

    accumulator.buffer = counted
    result = worker.keep_gradients(share, grpo_loss())
    return replace(
        result, update={"most": max(worker.model.mesh.world.all_gather_object(max(sizes)))}
    )


def test_data_parallelism_shards_the_gradients_sums(ranks_of, model_folder):
    spec, batch = exact_spec(model_folder(layers=8)), Batch.of(oracle.random_groups())
    one, two = (
        rig.clients.trainer.dispatch(largest_sums, batch, grpo_loss(), backward=True).metrics[
            "most"
        ]
        for rig in (Rig.alone(spec), Rig.on(ranks_of(2), replace(spec, parallelism=parse("dp2"))))
    )
    assert two < (1 / 2 + 1 / 8) * one * 1.02  # its half, and one whole layer


@cache
def alone(*arguments):
    return history_of_episodes(Rig.alone(exact_spec(*arguments)))


def kinds_under_layouts():
    """Every kind of layer meets every layout. CI takes most layouts for the first two kinds."""
    adapted = "[q_proj,o_proj,experts,{}]"
    kinds = [
        ("qwen3_next", None),
        ("gpt_oss", adapted.format("router")),
        ("gpt_oss", None),
        ("deepseek_v3", None),
        ("granitemoe", adapted.format("router")),
        ("qwen3_5", "all-linear"),
        ("nemotron_h", None),
        ("lfm2", None),
    ]
    layouts = [
        "cp2",
        "dp2 ep2",
        "tp2",
        "pp2",
        "dp2",
        "dp2 ep2 cp2",
        "dp2 ep2 tp2",
        "dp4 ep2",
        "cp2 pp2",
        "cp2 tp2",
    ]
    for (i, (family, targets)), (j, layout) in itertools.product(
        enumerate(kinds), enumerate(layouts)
    ):
        if "ep" not in layout or family in tiny.WITH_EXPERTS:
            marks = [] if j < (7 if i < 2 else 1) else [pytest.mark.extra]
            name = f"{family}{' lora' * bool(targets)}, {layout}"
            yield pytest.param(family, targets, layout, marks=marks, id=name)


@pytest.mark.parametrize(("family", "targets", "layout"), list(kinds_under_layouts()))
def test_experts_and_hybrids_have_one_hash_on_episodes(
    ranks_of, model_folder, family, targets, layout
):
    arguments, sizes = (
        (model_folder(family), targets, 0.1 * (family in tiny.WITH_EXPERTS)),
        parse(layout),
    )
    rig = Rig.on(ranks_of(sizes.ranks), replace(exact_spec(*arguments), parallelism=sizes))
    assert history_of_episodes(rig) == alone(*arguments)


@pytest.fixture(scope="module")
def exact_run(model_folder, tmp_path_factory):
    """Trains for ten steps, once, and returns the run's folder and its exported tensors."""

    @cache
    def run(family, *layout):
        folder = tmp_path_factory.mktemp(family)
        sizes = ("train.steps=10", "train.batch_size=2", "sampling.max_new_tokens=5")
        train(folder / "run", *small(model_folder(family), "+sweeps=exact", *sizes, *layout))
        export = rlexp.export_model(folder / "run", folder / "export", dtype="float32")
        return folder / "run", [file.read_bytes() for file in export.glob("*.safetensors")]

    return run


@pytest.mark.parametrize("layout", ["dp2 ep2", pytest.param("cp2", marks=pytest.mark.extra)])
def test_an_adapter_on_a_hybrid_with_experts_resumes_under_another_layout(
    model_folder, on_layout, tmp_path
):
    episodes = (
        "environment.dialogue=benchmarks.workloads:ThreeTurns",
        "sampling.stop=[e,t,a,o,i,n,s,r]",
    )
    sizes = (
        "train.batch_size=2",
        "algorithm.group_size=4",
        "sampling.max_new_tokens=90",
        "eval.every=0",
    )
    chosen = (
        "numerics=exact",
        "adapter=lora",
        "checkpoint.every=1",
        "checkpoint.keep=3",
        *episodes,
        *sizes,
    )
    metrics = train(tmp_path / "whole", *small(model_folder("qwen3_next"), *chosen))
    train(tmp_path / "resumed", f"resume={tmp_path}/whole/checkpoints/step_1", *on_layout)
    assert all(m["train/token_mult_prob_error"] == 1 and m["train/grad_norm"] > 0 for m in metrics)
    whole, resumed = (read_status(tmp_path / name)["weights"] for name in ("whole", "resumed"))
    assert whole == resumed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "family"),
    [
        pytest.param(layout, family, marks=[pytest.mark.extra] * (i != j))
        for i, layout in enumerate(("tp2", "tp3", "tp4"))
        for j, family in enumerate(("gemma2", "llama", "qwen3"))
    ],
)
def test_whole_runs_are_bit_identical_and_so_are_their_exports(exact_run, on_layout, family):
    (alone, expected), (spread, found) = exact_run(family), exact_run(family, *on_layout)
    verdicts = judge(read_runs([alone, spread]))
    assert any(v.result is Result.PASS and "bit-identical" in v.text for v in verdicts), verdicts
    assert expected and found == expected
