"""What format 3 stored opens whole: a stopped run at staleness 2. It is never written anew.

Its checkpoint has step 4's rollouts, and for step 5 the weights to sample them from.
"""

import shutil
from pathlib import Path

import pytest

from tests.commands import read_lines, train

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_it_resumes_as_it_did(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format_3", tmp_path / "stored"))
    shutil.copytree(FIXTURES / "format_1/model", "model")
    shutil.copy(FIXTURES / "format_1/rewards.py", ".")
    found, expected = train(Path("run"), "resume=run"), read_lines(Path("continued.jsonl"))
    for name in ("train/reward", "train/grad_norm", "train/stale_prob_error", "train/lag"):
        values = [step[name] for step in expected[3:]]
        assert len(values) == 3 and all(values)
        assert [step[name] for step in found[3:]] == pytest.approx(values, rel=1e-3)
