"""The doctor, `rlexp data` and `rlexp plan`, on pictures."""

import re

import pytest

from rlexp.doctor.worker import InspectedWorker
from rlexp.plan.compose import compose_config
from rlexp.plan.memory.checks import estimate_run
from rlexp.plan.memory.summary import show_plan
from rlexp.plan.preview import show_data
from rlexp.plan.rows import read_training_rows
from tests.commands import plan, small
from tests.doctor.faults import failures
from tests.fixtures import viewers
from tests.vision.models import Stock, in_tower
from tests.vision.runs import TOWER

SHAPES = "dataset=shapes"


class MirroredPictures(InspectedWorker):
    """The generator and the trainer share this fault."""

    def __init__(self, spec, group):
        super().__init__(spec, group)
        tower, inputs = self.trainer.model.tower, self.trainer.model.tower._inputs
        tower._inputs = lambda p: inputs(p) | {"pixel_values": inputs(p)["pixel_values"].flip(-1)}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("idefics3", [SHAPES]),
        ("qwen3_vl", [SHAPES, TOWER, "adapter=lora"]),
        ("gemma3", [SHAPES, TOWER, "algorithm=sft"]),
        ("qwen3_5", [f"environment.dialogue={viewers.__file__}:Slides"]),
    ],
)
def test_the_doctor_passes_a_sound_model_and_finds_wrong_pixels(vision_folder, family, overrides):
    assert failures(vision_folder(family), *overrides) == []
    first, *_ = failures(vision_folder(family), *overrides, worker=MirroredPictures)
    assert first.name == "log-probabilities against stock"


def test_data_shows_where_pictures_stand_and_what_they_cost(vision_folder, capsys):
    config = compose_config(small(vision_folder("gemma3"), SHAPES, "algorithm=sft"))
    show_data(config, read_training_rows(config), 1)
    shown = capsys.readouterr().out
    assert re.search(r"<boi><soft> x 16<eoi>\s*How many .*\n<assistant>«\d<end>»", shown)
    assert "pictures: 144 x 144 pixels" in shown and re.search(r"picture +16 +16 ", shown)
    assert "624 training rows have pictures, 624 different ones." in shown


def test_every_rank_is_planned_with_the_whole_tower(vision_folder, capsys):
    weights = Stock(folder := vision_folder("qwen3_5")).model.named_parameters()
    tower = sum(each.numel() for name, each in weights if in_tower(name))
    layout = "parallelism.world_size=4", "parallelism.pp_size=2"
    frozen, trained = (
        estimate_run(plan(*small(folder, SHAPES, *layout, *more))) for more in ([], [TOWER])
    )
    added = [b.state - a.state for a, b in zip(frozen.holdings, trained.holdings, strict=True)]
    assert added == [12 * tower] * 2
    assert show_plan(compose_config(small(folder, SHAPES, TOWER)), 8)
    assert "the whole vision tower, which is trained" in capsys.readouterr().out
