"""A run folder in a colleague's hands, where the files that it was made with are not."""

import shutil
from pathlib import Path

import pytest
import yaml

import rlexp
from rlexp.errors import UsageError
from tests import tiny
from tests.commands import results, small, train

REWARD = """
from pathlib import Path
from parts.count import digits
def score(completions, **_):
    Path("it_ran").touch()
    return list(map(digits, completions))
"""
FILES = {
    "mine.py": REWARD,
    "parts/__init__.py": "",
    "parts/count.py": "def digits(text):\n    return sum(map(str.isdigit, text))\n",
    "chat.jinja": tiny.TEMPLATE.replace("<end>", " <end>"),
}
TRUSTED = "trust_run_code=true"


@pytest.fixture(scope="module")
def made(model_folder, tmp_path_factory):
    """A run of two steps, and the same run of three, in a project that has since been deleted."""
    project, runs = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("runs")
    for name, text in FILES.items():
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(text)
    own = "dataset.reward=mine.py:score", "model.chat_template=chat.jinja", "eval.every=1", TRUSTED
    own += (
        "model.trust_remote_code=true",
        "+model.chat_template_kwargs.notes='/private/notes'",
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        for steps in (2, 3):
            train(runs / str(steps), *small(model_folder(), *own, f"train.steps={steps}"))
    shutil.rmtree(project)
    return runs


@pytest.fixture
def copy(made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return rlexp.RunResult(shutil.copytree(made / "2", tmp_path / "copy"))


def score(*overrides):
    return rlexp.evaluate(rlexp.load_config("logger=none", *overrides)).score


@pytest.mark.parametrize("key", ["resume", "model.name"])
def test_its_code_scores_it_only_on_the_users_word(copy, key):
    """The run was itself started with that word, which does not travel."""
    with pytest.raises(UsageError, match=f"provenance/1/files/mine.py. .* add {TRUSTED}"):
        score(f"{key}=copy")
    assert not Path("it_ran").exists()
    assert not rlexp.load_config("resume=copy").model.trust_remote_code
    assert score(f"{key}=copy", TRUSTED) == copy.score > 0


def test_it_resumes_to_the_same_bits(copy, made, capsys):
    with pytest.raises(UsageError, match=TRUSTED):
        train("copy", "resume=copy", "train.steps=3")
    train("copy", "resume=copy", "train.steps=3", TRUSTED)
    assert results(copy.path) == results(made / "3")
    assert "changed" not in capsys.readouterr().err


def test_a_file_of_the_same_name_counts_only_if_it_is_the_same(copy):
    Path("mine.py").write_text("def score(completions, **_):\n    return [9] * len(completions)\n")
    with pytest.raises(UsageError, match=TRUSTED):
        score("resume=copy")
    assert score("resume=copy", "dataset.reward=mine.py:score") == 9
    shutil.copytree("copy/provenance/1/files", ".", dirs_exist_ok=True)
    assert score("resume=copy") == copy.score


def test_an_edited_copy_is_named(copy, capsys):
    Path("copy/provenance/1/files/parts/count.py").write_text("digits = len\n")
    assert score("resume=copy", TRUSTED) != copy.score
    assert "parts/count.py has been edited" in capsys.readouterr().err
    Path("copy/provenance/1/files/parts/count.py").write_text("digits, KEY = len, '<redacted>'\n")
    with pytest.raises(UsageError, match="what looked like a secret"):
        score("resume=copy", TRUSTED)


def test_an_export_needs_no_word_and_has_a_card_with_no_local_path(copy, model_folder):
    card = (rlexp.export_model("copy", "out") / "README.md").read_text()
    assert yaml.safe_load(card.split("---\n")[1])["tags"] == ["rlexp", "grpo"]
    assert f"fine-tune of `{Path(model_folder()).name}`" in card and "on `arithmetic`" in card
    first = copy.metrics[0]["validation/reward"]
    assert f"| `reward` | {first:.3f} | {copy.score:.3f} |" in card
    assert "| `train.lr` | `0.01` |" in card and "/" not in card
    assert not Path("it_ran").exists()


def test_a_new_export_replaces_a_card_unless_the_user_has_written_in_it(copy):
    for _ in range(2):
        card = rlexp.export_model("copy", "out", overwrite=True) / "README.md"
    assert not Path("out/README.new.md").exists()
    text = card.read_text()
    card.write_text("Mine")
    rlexp.export_model("copy", "out", overwrite=True)
    assert (card.read_text(), Path("out/README.new.md").read_text()) == ("Mine", text)
