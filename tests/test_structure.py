"""Rules about the code that import-linter cannot express."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import read_lines, small

ROOT = Path(__file__).parents[1]


def modules_matching(pattern):
    files = (ROOT / "rlexp").rglob("*.py")
    found = (file for file in files if re.search(pattern, file.read_text(), re.MULTILINE))
    return sorted(file.relative_to(ROOT / "rlexp").as_posix() for file in found)


def test_one_module_imports_the_internals_of_transformers():
    assert modules_matching(r"^\s*(from|import) transformers\.") == ["transformers_internals.py"]


def test_one_module_handles_signals():
    assert modules_matching(r"signal\.(signal|pthread_sigmask|setitimer)\b") == [
        "process/signals.py"
    ]


def test_only_an_algorithms_own_modules_name_it():
    assert modules_matching(
        r"\b(Grpo|Distill|Dpo|Sft)Config\b|[\"'](grpo|distill|dpo|sft)[\"']"
    ) == [f"algorithms/{name}.py" for name in ("distill", "dpo", "grpo", "policy_loss", "sft")]


ADDING = """
import sys, rlexp, rlexp.algorithms
rlexp.algorithms.__path__.append("rlexp/algorithms")
run = rlexp.train(rlexp.load_config(*sys.argv[1:], config_dir="conf"), out="run")
print(*(chart.metric for chart in rlexp.compare(run).charts))
"""


@pytest.mark.slow
def test_the_algorithm_that_the_docs_add_trains(model_folder, tmp_path):
    page = (ROOT / "docs/development.md").read_text()
    files = re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert [name for name, _ in files] == ["rlexp/algorithms/raft.py", "conf/algorithm/raft.yaml"]
    for name, text in files:
        (tmp_path / "added" / name).parent.mkdir(parents=True)
        (tmp_path / "added" / name).write_text(text)
    module = tmp_path / "added/rlexp/algorithms/raft.py"  # as it is once its types are annotated
    module.write_text("from __future__ import annotations\n" + module.read_text())
    overrides = small(model_folder(), "algorithm=raft", "train.steps=8")
    command = [sys.executable, "-P", "-c", ADDING, *overrides]
    printed = subprocess.check_output(command, cwd=tmp_path / "added", text=True)
    metrics = read_lines(tmp_path / "added/run/metrics.jsonl")
    assert metrics[-1]["validation/reward"] > metrics[0]["validation/reward"] + 0.2
    assert printed.splitlines()[-1].startswith("reward token_mult_prob_error")


def test_no_test_module_imports_another():
    pattern = re.compile(r"^from tests\.[\w.]*\btest_", re.MULTILINE)
    assert [f.name for f in (ROOT / "tests").rglob("*.py") if pattern.search(f.read_text())] == []
