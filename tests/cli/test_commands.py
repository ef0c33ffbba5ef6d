"""The command line, in processes of its own."""

import ipaddress
import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from wandb.proto.wandb_internal_pb2 import Record

from tests.commands import command, read_lines, rlexp, small, status, watch

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def sweep(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs") / "sweep"
    overrides = small(
        model_folder(), "+sweeps=tp_size", "logger=wandb", f"hydra.sweep.dir={folder}"
    )
    pids, addresses = set(), set()

    def note_addresses(process):
        with suppress(psutil.Error):
            pids.update(each.pid for each in (process, *process.children(recursive=True)))
        ours = (each for each in psutil.net_connections() if each.pid in pids)
        addresses.update(end.ip for each in ours for end in (each.laddr, each.raddr) if end)

    result = watch(overrides, folder.with_name("log"), note_addresses)
    assert result.code == 0, result.output
    return SimpleNamespace(folder=folder, addresses=addresses, **vars(result))


@pytest.mark.slow
def test_a_sweep_ends_in_a_report_and_a_verdict(sweep):
    for name in ("report.html", "reward.png", "token_mult_prob_error.png", "summary.csv"):
        assert (sweep.folder / name).stat().st_size > 0
    assert "PASS  tp_size=2 against tp_size=1: the same reward at each of 3 steps" in sweep.output
    assert sweep.output.endswith(f"Report: {sweep.folder / 'report.html'}\n")
    assert rlexp("report", sweep.folder, "--check").returncode == 0


@pytest.mark.slow
def test_the_console_has_our_lines_and_no_others(sweep):
    ours = (
        "Job",
        "GRPO",
        "Layout",
        "Host memory",
        "  ",
        "step",
        "run ",
        "tp_size=",
        "PASS",
        "WARNING",
        "Verdict",
        "Report",
        "warning: This run leaves",
    )
    assert [line for line in sweep.output.splitlines() if line and not line.startswith(ours)] == []


@pytest.mark.slow
def test_a_run_leaves_the_documented_files(sweep):
    run = sweep.folder / "1"
    assert (
        status(run).items() >= {"format": 1, "state": "finished", "step": 3, "error": None}.items()
    )
    assert (run / ".hydra" / "config.yaml").exists()
    metrics = read_lines(run / "metrics.jsonl")
    assert [step["step"] for step in metrics] == [0, 1, 2, 3]
    page = (ROOT / "docs" / "outputs.md").read_text()
    assert [name for name in metrics[-1] if f"`{name}`" not in page] == [
        "train/reward/digits",
        "validation/reward/digits",
    ]
    one, two = (read_lines(sweep.folder / job / "samples.jsonl") for job in "01")
    assert {"step", "prompt", "completion", "reward", "prompt_ids", "logprobs"} < one[0].keys()
    assert [s["completion_ids"] for s in one[:32]] == [s["completion_ids"] for s in two[:32]]


@pytest.mark.slow
def test_a_local_run_stays_on_loopback_and_leaves_no_process(sweep):
    assert sweep.addresses
    for address in map(ipaddress.ip_address, sweep.addresses):
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback
    assert sweep.left == []


def wandb_records(run):
    """Reads the client's transaction log: LevelDB's format, in blocks of 32 KiB."""
    (file,) = run.glob("wandb/offline-run-*/*.wandb")
    data, offset, pending = file.read_bytes(), 7, b""
    while offset + 7 <= len(data):
        size, kind = int.from_bytes(data[offset + 4 : offset + 6], "little"), data[offset + 6]
        pending += data[offset + 7 : offset + 7 + size]
        offset += 7 + size
        offset += gap if (gap := -offset % 32768) < 7 else 0
        if kind in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(pending)
            pending = b""


@pytest.mark.slow
def test_each_job_is_a_wandb_run_of_its_own_in_the_sweeps_group(sweep):
    jobs = [list(wandb_records(sweep.folder / job)) for job in "01"]
    first, second = (next(r.run for r in records if r.HasField("run")) for records in jobs)
    assert (first.display_name, second.display_name) == ("tp_size=1", "tp_size=2")
    assert first.run_id != second.run_id
    assert first.run_group == second.run_group != ""
    config = {item.key: json.loads(item.value_json) for item in second.config.update}
    assert config["parallelism"]["tp_size"] == 2
    items = [item for record in jobs[1] for item in record.history.item]
    logged = [float(i.value_json) for i in items if [i.key, *i.nested_key][-1] == "train/reward"]
    assert logged == [
        step["train/reward"] for step in read_lines(sweep.folder / "1/metrics.jsonl")[1:]
    ]
    (table,) = sweep.folder.glob("1/wandb/offline-run-*/files/media/table/*.json")
    assert len(json.loads(table.read_text())["data"]) == 3 * 32


@pytest.mark.slow
def test_the_sweep_logs_a_summary_run_in_its_group(sweep):
    records = list(wandb_records(sweep.folder))
    summary, job = (
        next(r.run for r in each if r.HasField("run"))
        for each in (records, wandb_records(sweep.folder / "0"))
    )
    assert (summary.display_name, summary.run_group) == ("summary", job.run_group)
    assert "compare/reward" in str([record.config for record in records])  # where charts are kept
    tables = sweep.folder.glob("wandb/offline-run-*/files/media/table/**/*.json")
    rows = {file.name.partition("_")[0]: json.loads(file.read_text())["data"] for file in tables}
    assert ["pass", "tp_size=2 against tp_size=1: the same reward at each of 3 steps."] in rows[
        "verdicts"
    ]
    rewards = [step["train/reward"] for step in read_lines(sweep.folder / "1/metrics.jsonl")[1:]]
    assert [value for name, _, value in rows["reward"] if name == "tp_size=2"] == rewards


@pytest.mark.slow
def test_eval_scores_a_checkpoint_as_training_did(sweep, tmp_path):
    result = rlexp(
        "eval", f"resume={sweep.folder}/1", "parallelism=single", f"hydra.run.dir={tmp_path}"
    )
    first, *_, last = (
        s.get("validation/reward") for s in read_lines(sweep.folder / "1/metrics.jsonl")
    )
    (found,) = read_lines(tmp_path / "metrics.jsonl")
    assert found["validation/reward"] == last != first
    assert f"Mean reward {last:.3f} on 16 prompts; 95% confidence interval" in result.stdout
    assert len(read_lines(tmp_path / "samples.jsonl")) == 16
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.slow
def test_a_resumed_job_goes_on_in_its_folder_and_its_wandb_run(sweep, tmp_path):
    run = shutil.copytree(sweep.folder / "1", tmp_path / "run")
    hydra, first = (run / ".hydra/config.yaml").read_text(), next(run.glob("wandb/offline-run-*"))
    before = next(r.run for r in wandb_records(run) if r.HasField("run"))
    shutil.rmtree(first)
    result = rlexp(f"resume={run}", "train.steps=5", "parallelism=single", cwd=tmp_path)
    assert "train.steps: 3 -> 5" in result.stdout, result.stderr
    assert "parallelism.tp_size: 2 -> 1" in result.stdout
    assert [step["step"] for step in read_lines(run / "metrics.jsonl")] == [0, 1, 2, 3, 4, 5]
    assert (run / ".hydra/config.yaml").read_text() == hydra
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    after = next(r.run for r in wandb_records(run) if r.HasField("run"))
    assert (after.run_id, after.run_group) == (before.run_id, before.run_group)


@pytest.mark.slow
def test_training_goes_on_when_wandb_fails(model_folder, tmp_path):
    overrides = small(model_folder(), "logger=wandb", "logger.project=not/allowed")
    result = rlexp(*overrides, f"hydra.run.dir={tmp_path}")
    assert "warning: wandb failed" in result.stderr
    assert (result.returncode, status(tmp_path)["state"]) == (0, "finished")


@pytest.mark.slow
def test_a_job_that_fails_on_ray_is_shown_and_the_rest_still_run(model_folder, tmp_path):
    broken = shutil.copytree(model_folder(), tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut off")
    overrides = small(
        f"{broken},{model_folder()}", "parallelism=tp2", f"hydra.sweep.dir={tmp_path}/s"
    )
    result = watch(["-m", *overrides], tmp_path / "log")
    assert (result.code, result.left) == (1, [])
    assert [status(tmp_path / "s" / job)["state"] for job in "01"] == ["failed", "finished"]
    assert result.output.count("error:") == 1
    assert "Traceback" not in result.output
    assert "are damaged" in (tmp_path / "s" / "report.html").read_text()
    assert rlexp("report", tmp_path / "s", "--check").returncode == 1


@pytest.mark.parametrize(
    "arguments",
    [
        "parallelism.tp_size=2 parallelism.world_size=3",
        "+parallelism.tpsize=2",
        "-m parallelism.tp_size=1,2,3 parallelism.world_size=2",
        "parallelism.tp_size=1,2",
        "dataset=file dataset.path=absent.csv",
        "report absent",
    ],
)
def test_mistakes_exit_2_before_torch_or_ray_is_imported(tmp_path, arguments):
    traced = [sys.executable, "-X", "importtime", *command(*arguments.split())[1:]]
    result = subprocess.run(traced, capture_output=True, text=True, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 2
    assert "rlexp.errors" in imported
    assert not {"torch", "ray", "transformers"} & imported
    assert "Traceback" not in result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(find_spec("vllm") is not None, reason="vLLM is installed")
def test_without_vllm_its_backend_gives_the_install_command(tmp_path):
    result = rlexp("backend=vllm", cwd=tmp_path)
    assert (result.returncode, "pip install '.[vllm]'" in result.stderr) == (2, True)


@pytest.mark.vllm
def test_a_command_ends_quietly_where_triton_is_installed(model_folder):
    result = rlexp("plan", *small(model_folder()))
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow
def test_a_sweep_checks_its_last_job_against_the_model_before_its_first_runs(
    model_folder, tmp_path
):
    result = rlexp("-m", *small(model_folder(), "parallelism.tp_size=1,10"), cwd=tmp_path)
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "In the job tp_size=10" in result.stderr


@pytest.mark.slow
def test_an_earlier_run_is_never_overwritten(sweep):
    config = sweep.folder / "0" / ".hydra" / "config.yaml"
    before = config.read_text()
    for arguments in (
        [f"hydra.run.dir={sweep.folder}/0"],
        ["-m", f"hydra.sweep.dir={sweep.folder}"],
    ):
        result = rlexp(*arguments, "seed=5")
        assert (result.returncode, config.read_text()) == (2, before)
        assert "already holds a run" in result.stderr


def test_hydras_flags_work(tmp_path):
    assert "parallelism: cp2, ep2, fsdp, fsdp_tp2, pp2, single, tp2, tp4" in rlexp("--help").stdout
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "mine.yaml").write_text("defaults: [base, _self_]\nname: my/model\n")
    assert "name: my/model" in rlexp("--config-dir", tmp_path, "model=mine", "--cfg", "job").stdout


@pytest.mark.slow
def test_a_wheel_runs_from_any_folder(model_folder, tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)  # the wheel is built from the sdist
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    overrides = small(model_folder(), "+sweeps=dpo_tp_size", "parallelism.tp_size=1")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run(command(*overrides), check=True, cwd=tmp_path, env=environment)
    (saved,) = tmp_path.glob("outputs/*/*/multirun.yaml")
    assert str(tmp_path / "site" / "rlexp" / "conf") in saved.read_text()
    assert saved.with_name("report.html").exists()


@pytest.mark.extra
def test_the_exact_sweep_ends_in_a_verdict_on_bits(model_folder, tmp_path):
    """parallel/test_exact.py has its other families and sizes, on ranks that are started once."""
    sweep = ("+sweeps=exact", "parallelism.tp_size=1,2", f"hydra.sweep.dir={tmp_path}")
    result = rlexp(*small(model_folder(), *sweep))
    assert result.returncode == 0 and result.stdout.count("bit-identical") == 1, result.stdout
