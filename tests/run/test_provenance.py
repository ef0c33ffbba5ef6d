"""What a run records of its making, and what a resume and a report do with that."""

import json
import shutil
import subprocess
from dataclasses import asdict
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from rlexp import api
from rlexp.cli.app import run_app
from rlexp.errors import UsageError
from rlexp.files.redaction import redact, without_secrets
from rlexp.tracking.stretches import read_stretches
from tests import tiny
from tests.commands import read_lines, rlexp, small, train, write_lines

REWARD = """
import helper
def score(completions, **_):
    return [helper.SIGN * sum(map(str.isdigit, text)) for text in completions]
"""


@pytest.fixture
def options(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(REWARD)
    Path("helper.py").write_text("SIGN = +1\n")
    for name in ("train", "test"):
        write_lines(Path(f"{name}.jsonl"), [{"prompt": f"{name} {n}"} for n in range(8)])
    data = ("dataset=file", "dataset.path=train.jsonl", "dataset.eval_path=test.jsonl")
    more = ("dataset.reward=mine.py:score", "sampling.max_new_tokens=6", "train.steps=2")
    return lambda *own: small(model_folder(), *data, *more, *own)


def verdicts(*runs):
    report = api.compare(runs)
    return report.result, "\n".join(f"{each.result}: {each.text}" for each in report.verdicts)


def git(*arguments):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    return subprocess.check_output(["git", *identity, *arguments], text=True).strip()


def test_a_run_records_its_command_code_and_data_but_no_secret(options, monkeypatch):
    secrets = ["hf_" + "a1" * 17, "plain-value-of-a-variable", "in-a-dot-env-file", "typedword"]
    monkeypatch.setenv("JUDGE_API_KEY", secrets[1])
    Path(".env").write_text("A=1\n")
    git("init", "-q"), git("add", "."), git("commit", "-qm", "Start")
    Path(".env").write_text(f"A={secrets[2]}\n")
    Path("credentials.py").write_text(f"X = {secrets[2]!r}\n")
    Path("helper.py").write_text(
        f"import credentials\nSIGN = 2\nA = {secrets[0]!r}\nB = {secrets[1]!r}\n"
    )
    Path("conf/logger").mkdir(parents=True)
    Path("conf/logger/quiet.yaml").write_text("defaults: [wandb]\n")
    typed = f"dataset.chat_template_kwargs={{api_token:{secrets[3]}}}"
    result = rlexp("--config-dir", "conf", *options("logger=quiet", typed, "hydra.run.dir=run"))
    assert result.returncode == 0, result.stderr

    (stretch,) = read_stretches(run := Path("run"))
    assert "-m rlexp --config-dir conf" in stretch.command and "logger=quiet" in stretch.command
    assert datetime.now().astimezone() - datetime.fromisoformat(stretch.started) < timedelta(
        hours=1
    )
    assert (stretch.git_commit, "rlexp" in stretch.versions) == (git("rev-parse", "HEAD"), True)
    assert "+SIGN = 2" in (run / stretch.git_diff).read_text()
    copies = {Path(path).name: each.get("copy") for path, each in stretch.files.items()}
    assert copies.keys() == {"mine.py", "helper.py", "credentials.py", "quiet.yaml"}
    assert (run / copies["mine.py"]).read_text() == REWARD
    assert stretch.fingerprints.keys() == {"train", "held_out", "reward"}
    for file in filter(Path.is_file, run.rglob("*")):
        assert not [secret for secret in secrets if secret.encode() in file.read_bytes()], file
    assert api.load_config("resume=run").dataset.chat_template_kwargs == {}


@pytest.mark.parametrize(
    "text",
    [
        'JUDGE_KEY = "{}"',
        'DB_PASSWORD = "a$b{}"',
        "client(api_key='{}')",
        '{{"password": "{}"}}',
        'os.environ["HF_TOKEN"] = "{}"',
        "+backend.engine_args.hf_token={}",
        "https://me:{}@example.com/data",
        "Authorization: Bearer {}",
        "-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_a_credential_is_hidden(text):
    assert "q7Zr" not in redact(text.format("q7Zr-81xKp0w"))


def test_the_fields_own_tokens_are_no_secret():
    code = (
        'eos_token = "<|im_end|>"\ntoken = tokens[0]\nmax_new_tokens=12345678 answer_key=solution1'
    )
    assert redact(code) == code
    assert without_secrets({"think_token": "reasoning"}) == {"think_token": "reasoning"}


def test_code_on_the_python_path_is_part_of_the_reward(options, monkeypatch, capsys):
    Path("library").mkdir()
    helper = Path("helper.py").rename("library/helper.py")
    monkeypatch.syspath_prepend(helper.parent.resolve())
    train("a", *options())
    helper.write_text("SIGN = -1\n")
    train("a", "resume=a", "train.steps=3")
    assert "library/helper.py" in capsys.readouterr().err


def test_an_evaluation_that_is_made_up_under_another_reward_says_so(options):
    Path("mine.py").write_text(
        REWARD.replace("**_):", "trainer_state, **_):\n    1 / (trainer_state.global_step - 2)")
    )
    with pytest.raises(UsageError, match="ZeroDivisionError"):
        train("a", *options())
    Path("mine.py").write_text(REWARD)
    assert "validation/reward" in train("a", "resume=a")[-1]
    assert "with other reward code" in verdicts("a")[1]


@pytest.mark.parametrize(
    ("file", "text", "warning", "name"),
    [
        ("helper.py", "SIGN = -1\n", "The reward has changed since step 2 (", "reward code"),
        ("test.jsonl", '{"prompt": "new"}\n' * 2, "held-out rows have changed", "held-out rows"),
    ],
)
def test_an_edit_is_named_and_ends_all_comparison(options, capsys, file, text, warning, name):
    train("a", *options())
    shutil.copytree("a", "b")
    train("a", "resume=a", "train.steps=3")
    assert "changed" not in capsys.readouterr().err
    Path(file).write_text(text)
    train("b", "resume=b", "train.steps=3", "train.micro_batch_tokens=100")
    assert warning in (warnings := capsys.readouterr().err) and file in warnings
    train("c", *options("train.steps=3", "train.micro_batch_tokens=200", "train.lr=1e-3"))
    result, found = verdicts("a", "b", "c")
    assert result == "cannot tell" and f"resumed at step 3 with other {name}" in found
    assert (
        "they form 3 sets" in found and "anked by" not in found and "the same reward" not in found
    )


def test_each_step_is_judged_by_its_own_settings(options, monkeypatch):
    # With attention in float32 on both sides, a model this small has no mismatch.
    monkeypatch.setattr("rlexp.modeling.attention._FEW_QUERIES", 0)
    train("a", *options("model.dtype=bfloat16"))
    metrics = train("a", "resume=a", "train.steps=3", "model.dtype=float32")
    assert metrics[1]["train/token_mult_prob_error"] > 1.001
    result, found = verdicts("a")
    assert result == "pass" and "(steps 1 to 2)" in found and "within 1.001" in found


def test_more_steps_are_the_same_training_and_another_rate_is_not(options):
    train("straight", *options("train.steps=3", "train.micro_batch_tokens=100"))
    train("a", *options())
    train("faster", "resume=a", "train.steps=3", "train.lr=0.1")
    train("a", "resume=a", "train.steps=3")
    assert "the same reward at each of 3 steps" in verdicts("straight", "a")[1]
    train("faster", "resume=faster", "train.micro_batch_tokens=7", "train.steps=4")
    assert verdicts("straight", "a", "faster")[0] == "cannot tell"
    result, found = verdicts("straight", "faster")
    assert result == "cannot tell" and "resumed at step 3 with train.lr 0.01 -> 0.1" in found


def test_steps_that_are_done_again_lose_their_old_settings(options):
    train("a", *options("checkpoint.keep=null"))
    train("a", "resume=a", "train.steps=3", "train.lr=0.1")
    train("a", "resume=a/checkpoints/step_2", "train.steps=3")
    assert len(read_stretches(Path("a"))) == 3
    assert "resumed" not in verdicts("a")[1]


@pytest.mark.parametrize("override", ["train.lr=0.5", "train.lr=0.01", "parallelism=tp2"])
def test_a_swept_key_cannot_be_overridden(options, override):
    jobs = [
        {"name": name, "swept": {}, "config": asdict(api.load_config(*options(*name.split())))}
        for name in ("train.lr=0.01", "train.lr=0.02 parallelism.tp_size=3")
    ]
    Path("sweep").mkdir()
    Path("sweep/sweep.json").write_text(json.dumps({"cwd": str(Path.cwd()), "jobs": jobs}))
    with pytest.raises(UsageError, match="in which the sweep's jobs differ"):
        run_app(["resume=sweep", override])
    assert not Path("sweep/0").exists()


def test_a_template_gets_the_runs_first_day(tmp_path, monkeypatch):
    dated = "{{ strftime_now('%d %b %Y') }}" + tiny.TEMPLATE
    folder = tiny.save(tmp_path / "model", "llama", words=tiny.tokenizer(dated))

    class Earlier(datetime):
        @classmethod
        def now(cls):
            return datetime(2024, 7, 26, 12)

    with monkeypatch.context() as patch:
        patch.setattr("rlexp.plan.planner.datetime", Earlier)
        train(run := tmp_path / "run", *small(folder, "train.steps=1"))
    train(run, f"resume={run}", "train.steps=2")
    train(other := tmp_path / "other", *small(folder, "train.steps=2", "backend.max_sequences=9"))
    prompts = [tiny.tokenizer().decode(s["prompt_ids"]) for s in read_lines(run / "samples.jsonl")]
    assert {prompt[:11] for prompt in prompts} == {"26 Jul 2024"} and len(prompts) == 64
    assert "they differ in their template date" in verdicts(run, other)[1]
