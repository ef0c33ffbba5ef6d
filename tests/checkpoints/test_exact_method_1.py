"""A run that the first method of exact numerics stored. These files are never written anew."""

import shutil
from pathlib import Path

import pytest

from rlexp.tracking.stretches import EXACT_METHOD, read_stretches
from tests.commands import read_lines, train

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_it_goes_on_as_it_did_but_for_rounding(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "exact_method_1", tmp_path / "stored"))
    shutil.copytree(FIXTURES / "format_1" / "model", "model")
    shutil.copy(FIXTURES / "format_1" / "rewards.py", ".")
    found = train(run := Path("run").resolve(), "resume=run", "train.steps=4")
    expected = read_lines(Path("continued.jsonl"))
    assert found[:2] == expected[:2] and len(found) == 4
    for name in ("train/reward", "train/grad_norm", "train/token_mult_prob_error"):
        assert [s[name] for s in found] == pytest.approx([s[name] for s in expected], rel=1e-4)
    assert [each.exact_method for each in read_stretches(run)] == [1, EXACT_METHOD]
