"""KTO: whole steps against TRL's recorded losses and gradients, and the rows that it takes."""

import math
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.nn.utils import parameters_to_vector

import rlexp
from rlexp.algorithms.kto import KTO
from rlexp.datasets.rows import Row, UnusableRowError
from rlexp.errors import UsageError
from tests import oracle
from tests.commands import results, small, train
from tests.fixtures import trl_cases as cases
from tests.ranks import settings

RECORDED = Path(cases.__file__).with_name("trl.safetensors")
KTO_RUN = ("algorithm=kto", "dataset=file", "train.batch_size=5")
USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [cases.save_model(tmp_path_factory.mktemp("model"), seed) for seed in (1, 0)]


@pytest.mark.parametrize(
    ("layout", "case", "numerics"),
    [
        ("tp1", "kto", "fast"),
        ("tp1", "apo", "fast"),
        ("tp1", "kto", "exact"),
        ("dp2 pp2", "kto", "fast"),
    ],
)
def test_a_step_matches_trl(models, tmp_path, on_layout, case, numerics):
    """With a huge epsilon and as large a rate, AdamW's first update is the gradient."""
    step = "train.steps=1", "train.warmup_steps=0", "train.lr=1e6", "train.eps=1e6"
    plain = "dataset.chat_template=false", "dataset.shuffle=false", "train.max_grad_norm=null"
    own = f"algorithm.reference={models[1]}", "train.micro_batch_tokens=30", "eval.every=0"
    own += (f"numerics={numerics}",)
    overrides = small(models[0], *KTO_RUN, *step, *plain, *own, *on_layout, *cases.KTO[case][1])
    (metrics,) = train(tmp_path / "run", *overrides, dataset=cases.LABELLED)
    start, end = (
        parameters_to_vector(oracle.stock_model(folder).parameters()).detach()
        for folder in (models[0], rlexp.export_model(tmp_path / "run", tmp_path / "out"))
    )
    recorded = load_file(RECORDED)
    assert (metrics["train/baseline"] > 0.1) == (case == "kto")
    assert metrics["train/loss"] == pytest.approx(recorded[f"{case}.loss"].item(), abs=1e-5)
    assert oracle.relative_error(start - end, recorded[f"{case}.gradient"]) < 1e-4


def test_it_learns_and_resumes_with_the_same_bits(model_folder, tmp_path, capsys):
    rows = [
        {"prompt": f"Say {n}", "completion": "no" if n % 4 else "123", "label": not n % 4}
        for n in range(60)
    ]
    overrides = small(model_folder(), *KTO_RUN, "train.steps=6", "eval.every=3", "train.lr=3e-3")
    whole = train(tmp_path / "whole", *overrides, dataset=rows)
    assert whole[0]["validation/loss"] == pytest.approx(0.5, abs=1e-4)
    assert whole[-1]["validation/log_ratio_good"] > 0 > whole[-1]["validation/log_ratio_bad"]
    assert "algorithm.desirable_weight=" in capsys.readouterr().err
    stop = [lambda step: step == 3]
    train(tmp_path / "parts", *overrides, dataset=rows, callbacks=stop)
    train(tmp_path / "parts", f"resume={tmp_path}/parts", dataset=rows)
    assert results(tmp_path / "parts") == results(tmp_path / "whole")


def test_a_batch_of_one_has_no_baseline_and_is_refused():
    with pytest.raises(UsageError, match="Raise train.batch_size to 2"):
        settings("algorithm=kto", "train.batch_size=1")


def read(columns, *overrides):
    return KTO.row_reader(settings(*KTO_RUN, *overrides))(Row(columns, "rows.jsonl", 1))


@pytest.mark.parametrize(
    ("columns", "labels"),
    [
        ({"prompt": "Hi", "completion": "Hello", "label": True}, ("good",)),
        ({"prompt": "Hi", "response": "Hello", " Label": "FALSE "}, ("bad",)),
        ({"prompt": [USER], "completion": [REPLY], "label": 0}, ("bad",)),
        ({"messages": [USER, REPLY], "kto_tag": 1.0}, ("good",)),
        ({"prompt": "Hi", "chosen": "Hello", "rejected": "Go"}, ("good", "bad")),
    ],
)
def test_the_forms_of_a_row(columns, labels):
    item = read(columns)
    assert (item.prompt.messages, item.replies[0]) == ([USER], "Hello")
    assert (item.labels, item.unused) == (labels, ())


def test_only_the_last_reply_of_a_conversation_is_labelled():
    later = [USER | {"content": "More"}, REPLY | {"content": "No"}]
    item = read({"messages": [USER, REPLY, *later], "ok": "bad"}, "algorithm.label_key=ok")
    assert (item.prompt.messages, item.replies) == ([USER, REPLY, later[0]], ("No",))


@pytest.mark.parametrize(
    ("more", "error", "text"),
    [
        ({}, UsageError, "name it with algorithm.label_key"),
        ({"label": 0.7}, UsageError, "0.7 is neither good nor bad"),
        ({"label": math.nan}, UnusableRowError, "no label"),
    ],
)
def test_a_label_is_never_guessed(more, error, text):
    with pytest.raises(error, match=text):
        read({"prompt": "Hi", "completion": "Hello"} | more)
