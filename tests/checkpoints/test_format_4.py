"""What format 4 stored opens whole: LoRA on experts, at staleness 2. It is never written anew.

Its checkpoint has a later step's rollouts, with their routes.
"""

import shutil
from pathlib import Path

import pytest

from tests.commands import read_lines, train

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_it_resumes_as_it_did_and_still_has_its_routes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format_4", tmp_path / "stored"))
    shutil.copy(FIXTURES / "format_1/rewards.py", ".")
    found, expected = (
        train(Path("run"), "resume=run", "train.steps=6"),
        read_lines(Path("continued.jsonl")),
    )
    for name in ("train/reward", "train/grad_norm", "train/route_flips"):
        values = [step[name] for step in expected[3:]]
        assert len(values) == 3 and all(values)
        assert [step[name] for step in found[3:]] == pytest.approx(values, rel=1e-3)
