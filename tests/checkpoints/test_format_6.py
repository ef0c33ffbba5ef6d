"""What format 6 stored opens whole: KTO with Muon, on a 4-bit base. It is never written anew."""

import shutil
from pathlib import Path

import pytest

from tests.commands import read_lines, train

FIXTURE = Path(__file__).parents[1] / "fixtures/format_6"


def test_it_resumes_as_it_did(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "stored"))
    found = train(Path("run"), "resume=run", "train.steps=6")
    for name in ("train/loss", "train/log_ratio_good", "train/grad_norm"):
        values = [step[name] for step in read_lines(Path("continued.jsonl"))[4:]]
        assert len(values) == 3 and all(values)
        assert [step[name] for step in found[4:]] == pytest.approx(values, rel=1e-3)
