"""Pictures through vLLM."""

from importlib.util import find_spec

import pytest

from tests.fixtures.viewers import Slides
from tests.vision import models
from tests.vision.runs import TOWER, TURNS, run

pytestmark = pytest.mark.vllm
NEEDS_TORCHVISION = pytest.mark.skipif(not find_spec("torchvision"), reason="needs torchvision")


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("idefics3", ""),
        pytest.param("idefics3", "parallelism.tp_size=2 adapter=lora", marks=pytest.mark.extra),
        pytest.param("idefics3", "adapter=lora adapter.targets=[fc1]", marks=pytest.mark.extra),
        pytest.param("qwen3_vl", "", marks=[pytest.mark.extra, NEEDS_TORCHVISION]),
    ],
)
def test_vllm_sees_what_the_trainer_does_while_the_tower_learns(tmp_path, family, overrides):
    """Every step shows the same two pictures, so features that outlived an update would show."""
    folder = models.save(tmp_path / "model", family, wide=True)
    chosen = "backend=vllm", "eval.every=0", "train.lr=3e-2", TOWER, *TURNS, *overrides.split()
    metrics = run(folder, tmp_path / "run", *chosen, dialogue=Slides)
    assert all(m["train/token_mult_prob_error"] < 1.0001 and m["train/grad_norm"] for m in metrics)
