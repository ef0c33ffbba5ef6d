"""The files and commands that the docs show are run as they stand."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from rlexp import api
from rlexp.plan.rows import read_training_rows
from tests.agents.stage import agent_stage
from tests.commands import read_lines, rlexp

ROOT = Path(__file__).parents[1]


def write_files_of(page, folder):
    """Writes the files that a page shows, and returns its blocks of commands."""
    text = (ROOT / "docs" / page).read_text()
    for name, content in re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)^```", text, re.M | re.S):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return re.findall(r"^```sh\n(.*?)^```", text, re.M | re.S)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.xdist_group("2_cpu_ranks")  # The largest group starts first, and this test is long.
def test_the_tutorial_ends_in_a_model_that_has_learned_its_task(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "text": True}
    printed = []
    for block in write_files_of("tutorial.md", tmp_path):
        result = subprocess.run(["bash", "-ec", block], capture_output=True, **options)
        assert result.returncode == 0, block + result.stderr
        printed.append(result.stdout)
    assert "Likely cause: train.lr" in "".join(printed)
    trained = [
        m.get("validation/reward", 0) for m in read_lines(tmp_path / "runs/lr/0/metrics.jsonl")
    ]
    (scored,) = read_lines(tmp_path / "runs/score/metrics.jsonl")
    assert scored["validation/reward"] == max(trained[1:]) > trained[0] > 0.3
    assert re.fullmatch(r"Sum: \d+\n", printed[-1])


def test_the_tools_and_environments_of_the_docs_load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = [block.split()[1:] for block in write_files_of("episodes.md", tmp_path)[1:]]
    first_rows = [read_training_rows(api.load_config(*each)).train[0] for each in commands]
    offered = [[tool["function"]["name"] for tool in row.prompt.tools] for row in first_rows]
    assert offered == [["add"], ["increment"], []]


def test_the_agent_of_the_docs_has_two_contexts(tmp_path):
    write_files_of("agents.md", tmp_path)
    with agent_stage(f"{tmp_path}/checker.py:solve") as play:
        (episode,) = play(lambda prompt: "19" if "first try" in prompt else "Say 19.")
    assert [each.messages[-1]["content"] for each in episode.agent.contexts] == ["Say 19.", "19"]


def test_the_experiment_and_sweep_files_compose(tmp_path):
    write_files_of("sweeps.md", tmp_path)
    for choice in ("+experiment=gsm", "+sweeps=gsm_lr"):
        config = api.load_config(choice, config_dir=tmp_path / "my_conf")
        assert (config.algorithm.name, config.train.steps) == ("dapo", 100)
        assert "gsm8k" in config.dataset.path
    result = rlexp("--config-dir", "my_conf", "+sweeps=gsm_lr", "train.eps=-1", cwd=tmp_path)
    assert "In the job lr=2e-06 seed=0: train.eps=-1" in result.stderr


def test_every_link_between_pages_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    broken = []
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
