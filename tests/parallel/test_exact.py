"""Exact numerics across processes: every layout but cp gives one rank's bits."""

from dataclasses import replace

import pytest

from tests.modeling.exact.test_model import history, history_on_threads
from tests.ranks import Rig, parse, worker_spec


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
@pytest.mark.parametrize(
    "layout",
    [
        *("tp2", "dp2", "pp2", "dp3", "tp4", "dp2 tp2", "pp2 tp2", "dp2 pp2"),
        *(pytest.param(f"{name} cuda", marks=pytest.mark.gpu) for name in ("tp2", "dp2", "pp2")),
    ],
)
def test_a_layout_changes_no_bit(ranks_of, model_folder, layout, family):
    sizes, device = parse(layout), "cuda" if "cuda" in layout else "cpu"
    spec = replace(worker_spec(model_folder(family), device=device, exact=True), reference=None)
    ranks = ranks_of(sizes.ranks, device)
    ranks = Rig.on(ranks, replace(spec, parallelism=sizes))
    assert history(ranks) == history_on_threads(spec)
