"""Runs a sweep's jobs one by one, ends it with its report, and resumes it."""

import json
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlexp import console
from rlexp.cli.exits import show_error
from rlexp.config.schema import Config, LoggerConfig
from rlexp.errors import UsageError
from rlexp.redaction import without_secrets
from rlexp.run.preflight import Job, job_named, plan_job, plan_sweep
from rlexp.run.resume import relocated, starting_settings
from rlexp.tracking.folder import (
    CONFIG,
    IMPLIED_SETTINGS,
    SWEEP,
    RunFolder,
    flatten,
    read_object,
    read_status,
)
from rlexp.tracking.lock import is_locked, locked

if TYPE_CHECKING:
    from rlexp.run.job import PlannedRun


def record_sweep(folder: Path, jobs: Sequence[Job], swept: Sequence[dict[str, str]]) -> None:
    """Lists the jobs, so that those which never started can be resumed too."""
    listed = [
        {"name": job.name, "swept": values, "config": without_secrets(asdict(job.config))}
        for job, values in zip(jobs, swept, strict=True)
    ]
    started = jobs[0].started and jobs[0].started.isoformat()
    record = {"format": 1, "cwd": str(Path.cwd()), "started": started, "jobs": listed}
    (folder / SWEEP).write_text(json.dumps(record, indent=2) + "\n")


def run_member(
    job: Job,
    number: int,
    count: int,
    planned: "Callable[[], PlannedRun] | None" = None,
    config_files: Sequence[Path] = (),
) -> None:
    """Runs one job. `planned` fetches its plan, if the sweep has made one."""
    sweep = job.folder.resolve().parent
    console.say(f"\nJob {number + 1} of {count}: {job.name}")
    try:
        run = planned() if planned else plan_job(job)
        run.execute(job.folder, job.name, _group(sweep), config_files)
    except KeyboardInterrupt:
        console.say_last(f"To go on: {console.resume_command(sweep)}")
        raise
    except Exception as error:  # noqa: BLE001 - it is in status.json, and the other jobs go on
        show_error(error)
        if is_locked(job.folder) is False:  # a resumed job can fail before it opens its folder
            with suppress(OSError):
                RunFolder(job.folder).fail(error)


def finish_sweep(folder: Path) -> None:
    from rlexp.report.build import write_report
    from rlexp.tracking.wandb_run import log_summary

    report = write_report([folder], folder)
    logger = LoggerConfig(**read_object(folder / SWEEP)["jobs"][0]["config"]["logger"])
    if logger.name == "wandb":
        charts = {chart.metric: chart.points() for chart in report.charts}
        verdicts = [[str(verdict.result), verdict.text] for verdict in report.verdicts]
        tables = {"verdicts": [["result", "finding"], *verdicts], "runs": report.table}
        log_summary(logger, folder, _group(folder.resolve()), str(report.result), charts, tables)
    if any(run.state != "finished" for run in report.runs):
        sys.exit(1)


def _group(sweep: Path) -> str:
    return f"{sweep.parent.name}/{sweep.name}"


def resume_sweep(folder: Path, compose: Callable[[dict[str, Any]], Config]) -> None:
    """`compose` applies the command line's overrides to a job's saved settings."""
    with locked(folder):
        record, jobs = read_object(folder / SWEEP), {}
        first_start = record.get("started") and datetime.fromisoformat(record["started"])
        swept = _differing([flatten(entry["config"]) for entry in record["jobs"]])
        if "train.steps" in swept:
            swept.append("train.epochs")
        for number, entry in enumerate(record["jobs"]):
            run = folder / str(number)
            status = read_status(run) if (run / CONFIG).exists() else {}
            started = bool(status)
            saved = starting_settings(run) if started else relocated(entry["config"], record["cwd"])
            with job_named(entry["name"]):
                config = compose(saved)
                _refuse_change(swept, saved, config)
            if status.get("state") == "finished" and _is_done(run, status["step"], config):
                console.say(f"Job {number + 1}, {entry['name']}, has finished.")
            else:
                origin = entry["config"]["resume"]  # the sweep may itself go on from a run
                origin = origin and str(Path(record["cwd"], Path(origin).expanduser()))
                config = replace(config, resume=str(run) if started else origin)
                jobs[number] = Job(entry["name"], config, run, first_start)
        with plan_sweep(list(jobs.values())) as plans:
            for (number, job), planned in zip(jobs.items(), plans, strict=True):
                run_member(job, number, len(record["jobs"]), planned)
    finish_sweep(folder)


def _differing(settings: Sequence[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for each in settings for key in each if key != "resume")
    return [key for key in keys if len({repr(each.get(key)) for each in settings}) > 1]


def _refuse_change(swept: Sequence[str], saved: dict[str, Any], config: Config) -> None:
    before, after = (
        IMPLIED_SETTINGS | flatten(saved),
        flatten(json.loads(json.dumps(asdict(config)))),
    )
    if key := next((k for k in swept if k in before and after.get(k) != before[k]), None):
        raise UsageError(
            f"{key} is one of the settings in which the sweep's jobs differ, so it cannot be "
            f"overridden ({json.dumps(before[key])} -> {json.dumps(after.get(key))}): their names "
            "would no longer say what they ran with. Start a new sweep, or resume a single job."
        )


def _is_done(run: Path, step: int, config: Config) -> bool:
    """Another count of epochs becomes a count of steps only once the job is planned."""
    epochs = read_object(run / CONFIG)["train"].get("epochs")
    return step >= config.train.steps and config.train.epochs in (None, epochs)
