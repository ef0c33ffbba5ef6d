import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import pytest
from omegaconf import OmegaConf

from rlexp.checkpoints.folder import EXPORT_MANIFEST
from rlexp.config import keys
from rlexp.config.keys import all_keys, flatten
from rlexp.config.schema import Trait
from rlexp.errors import UsageError
from rlexp.plan.compose import CONF, compose_config

OPTIONS = [file for file in sorted(CONF.glob("*/*.yaml")) if file.stem != "base"]


@pytest.mark.parametrize("file", OPTIONS, ids=lambda file: f"{file.parent.name}={file.stem}")
def test_every_shipped_config_loads(file):
    group = file.parent.name
    config = compose_config([f"{'+' * (group == 'sweeps')}{group}={file.stem}"])
    assert config.train.steps > 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("parallelism.tp_size=0", "parallelism.tp_size=0: it must be greater than 0"),
        ("parallelism.cp_size=1.5", "parallelism.cp_size=1.5: it must be a valid integer"),
        ("parallelism.pp_size=true", "parallelism.pp_size=true: it must be a valid integer"),
        ("parallelism.world_size=-2", "world_size=-2: it must be greater than 0"),
        (
            "parallelism.tp_size=2 parallelism.world_size=3",
            "tp x cp x pp = 2 x 1 x 1 = 2 (3 = 1 x 2 + 1)",
        ),
        ("parallelism.world_size=6 parallelism.shard_size=4", "which is 6. It can be 1, 2, 3, 6."),
        ("cluster.address=local", "that is no address"),
        ("backend.memory_fraction=0.5", "does not apply to the chosen backend"),
        ("backend=vllm backend.dtype=half", 'backend.dtype="half": it must be'),
        ("algorithm.group_size=1", "algorithm.group_size=1: it must be greater than or equal to 2"),
        ("sampling.temperature=0", "Training needs samples that differ"),
        ("sampling.top_p=0", "sampling.top_p=0: it must be greater than 0"),
        ("train.lr=-1", "train.lr=-1: it must be greater than or equal to 0"),
        ("train.lr=nan", "train.lr=NaN: it must be a finite number"),
        ("train.max_length=16", "leaves no room for a prompt"),
        ("model.dtype=fp16", "it must be 'auto', 'float32' or 'bfloat16'"),
        ("parallelism.tpsize=2", "Did you mean parallelism.tp_size?"),
        ("+parallelism.tpsize=2", "Did you mean parallelism.tp_size?"),
        ("+trian.lr=1", "There is no setting trian.lr. Did you mean train.lr?"),
        ("tp_size=2", "Did you mean parallelism.tp_size or backend.tp_size?"),
        ("algorithm.beta=0.1", "algorithm.beta does not apply to the chosen algorithm"),
        ("+algorithm.beta=0.1", "algorithm.beta does not apply to the chosen algorithm"),
        ("algorithm.reference=other", "no effect until algorithm.kl_coef"),
        ("algorithm=dpo algorithm.loss=ipo algorithm.label_smoothing=0.1", "applies only to"),
        ("train.minibatches=5", "more than the 4 groups of a step"),
        ("algorithm=dpo train.minibatches=2", "does not apply to algorithm=dpo"),
        ("algorithm=sft algorithm.custom_loss=a.py:f", "does not apply to the chosen algorithm"),
        ("train.epochs=1 train.steps=5", "Give one of the two"),
        ("train.epochs=0", "train.epochs=0: it must be greater than 0"),
        ("model=smollm2_135", "Did you mean smollm2_135m?"),
        ("sweeps=tp_size", "+sweeps=NAME"),
        ("~train.lr", "train.lr has no value"),
        ("train.lr=${nothing}", "nothing"),
        ("reprot", "Cannot read the argument 'reprot'"),
    ],
)
def test_a_wrong_setting_names_the_cause(overrides, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        compose_config(overrides.split())


@pytest.mark.parametrize(
    "layout",
    [
        "tp_size=2 world_size=3",
        "tp_size=4 world_size=2",
        "cp_size=2 tp_size=2 pp_size=3 world_size=18",
    ],
)
def test_every_suggested_layout_works(layout):
    given = [f"parallelism.{size}" for size in layout.split()]
    with pytest.raises(UsageError) as refusal:
        compose_config(given)
    suggestions = str(refusal.value).partition("that work:\n")[2].splitlines()
    assert suggestions
    for line in suggestions:
        compose_config(given + line.split())


def test_the_reference_page_lists_every_setting():
    page = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    page = page.partition("## Settings")[2]
    documented = set(re.findall(r"^\| `([a-z_.]+)` \|", page, re.MULTILINE))
    keys = all_keys()
    assert documented == {key for key in keys if not any(k.startswith(f"{key}.") for k in keys)}


@pytest.mark.parametrize(
    "override",
    ["dataset.chat_template_kwargs={think:false}", "+dataset.chat_template_kwargs.think=false"],
)
def test_template_arguments_can_be_given_either_way(override):
    assert compose_config([override]).dataset.chat_template_kwargs == {"think": False}


def test_a_config_of_ones_own_can_be_the_one_to_start_from(tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [config, _self_]\nseed: 7\n")
    assert compose_config(["train.lr=1"], tmp_path, "mine").seed == 7


def test_an_experiment_file_without_its_header_is_told_so(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("train:\n  lr: 0.1\n")
    with pytest.raises(UsageError, match="first line: # @package _global_"):
        compose_config(["+experiment=mine"], tmp_path)


def test_the_reference_page_gives_every_default():
    page = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    rows = re.findall(
        r"^\| `([a-z_.]+)` \| `(.*?)` \|", page.partition("## Settings")[2], re.MULTILINE
    )
    defaults = {}
    algorithms = [f"algorithm={file.stem}" for file in (CONF / "algorithm").glob("*.yaml")]
    for choice in (*algorithms, "algorithm=dpo", "backend=vllm", "adapter=lora", "seed=0"):
        defaults |= flatten(json.loads(json.dumps(asdict(compose_config([choice])))))
    assert {key: OmegaConf.from_dotlist([f"v={text}"]).v for key, text in rows} == defaults


def test_a_trait_counts_on_either_side_of_an_optional_type():
    inside, outside = Annotated[str, Trait.PATH] | None, Annotated[str | None, Trait.PATH]
    assert Trait.PATH in keys._marks(inside) and Trait.PATH in keys._marks(outside)


def test_an_export_of_other_rows_gets_the_default_task_only_if_that_is_named(tmp_path):
    (tmp_path / EXPORT_MANIFEST).write_text('{"dataset": "rows.csv"}')
    scored = f"model.name={tmp_path}", "train.steps=0"
    with pytest.raises(UsageError, match=r"was trained on rows\.csv"):
        compose_config(scored)
    assert compose_config([*scored, "dataset=arithmetic"]).dataset.generate == "arithmetic"
