"""What format 5 stored opens whole: a trained tower, at staleness 2. It is never written anew.

Its checkpoint has later steps' rollouts, with their pictures.
"""

import shutil
from pathlib import Path

import pytest

from tests.commands import read_lines, train

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_it_resumes_as_it_did(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format_5", tmp_path / "stored"))
    shutil.copy(FIXTURES / "format_1/rewards.py", ".")
    found = train(Path("run"), "resume=run", "train.steps=6")
    for name in ("train/reward", "train/grad_norm"):
        values = [step[name] for step in read_lines(Path("continued.jsonl"))[3:]]
        assert len(values) == 3 and all(values)
        assert [step[name] for step in found[3:]] == pytest.approx(values, rel=1e-3)
