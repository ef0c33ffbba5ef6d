"""What format 1 stored opens whole. These files are never written anew."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rlexp.checkpoints.export.model import ExportOptions, export
from rlexp.checkpoints.folder import newest_whole
from rlexp.errors import UsageError
from rlexp.report.build import write_report
from tests.commands import read_lines, train

STORED = Path(__file__).parents[1] / "fixtures" / "format_1"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    return Path("run").resolve()


def test_it_resumes_as_it_did(run):
    found, expected = (
        train(run, "resume=run", "train.steps=4", "parallelism=single"),
        read_lines(Path("continued.jsonl")),
    )
    assert found[:3] == expected[:3]
    for name in ("train/reward", "train/grad_norm", "train/kl_penalty"):
        assert [s[name] for s in found[3:]] == pytest.approx(
            [s[name] for s in expected[3:]], rel=1e-3
        )


def test_it_counts_as_a_run_with_fast_numerics(run):
    with pytest.raises(UsageError, match='numerics was "fast" and cannot change'):
        train(run, "resume=run", "train.steps=4", "numerics=exact")


def test_it_exports_as_it_did(run):
    export(newest_whole(run), Path("out").resolve(), ExportOptions(strict=True))
    (shard,) = Path("out").glob("*.safetensors")
    torch.testing.assert_close(load_file(shard), load_file("exported.safetensors"), rtol=0, atol=0)


def test_it_is_reported(run):
    report = write_report([run], run)
    assert (report.result, report.table[1][1:3]) == ("pass", ["finished", "2"])
