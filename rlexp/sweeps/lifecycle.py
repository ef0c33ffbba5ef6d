"""What surrounds a sweep's jobs: its record, its report, and going on with it later."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from rlexp import console
from rlexp.checkpoints.folder import saved_steps, step_of
from rlexp.config.keys import flatten
from rlexp.config.schema import Config, LoggerConfig
from rlexp.errors import UsageError
from rlexp.files.redaction import redact, secret_values, without_secrets
from rlexp.plan.resume import relocated, starting_settings
from rlexp.run.start import Job, job_named, plan_sweep
from rlexp.sweeps.extension import extended
from rlexp.sweeps.jobs import Member, status_if_begun, wandb_group
from rlexp.sweeps.launchers import check_launcher, launch, launcher_for_resume
from rlexp.sweeps.pool import Pool
from rlexp.tracking.folder import CONFIG, read_object
from rlexp.tracking.lock import locked
from rlexp.tracking.sweep_record import JobRecord, SweepRecord
from rlexp.tracking.upgrade import by_dotted_key

Compose = Callable[[dict[str, Any]], Config]


def entry_of(
    sweep: Path, number: int, job: Job, swept: dict[str, str], overrides: Sequence[str]
) -> JobRecord:
    settings = asdict(job.config)
    typed = [redact(each, secret_values(settings)) for each in overrides]
    folder = job.folder.resolve().relative_to(sweep.resolve()).as_posix()
    return JobRecord(number, folder, job.name, swept, without_secrets(settings), typed or None)


def record_sweep(
    folder: Path,
    jobs: Sequence[Job],
    swept: Sequence[dict[str, str]],
    overrides: Sequence[Sequence[str]] = (),
) -> None:
    """Lists the jobs, so that those which never started can be resumed too."""
    listed = zip(jobs, swept, overrides or [()] * len(jobs), strict=True)
    entries = [entry_of(folder, number, *each) for number, each in enumerate(listed)]
    started = jobs[0].started.isoformat() if jobs[0].started else None
    SweepRecord(str(Path.cwd()), started, entries).write(folder)


@contextmanager
def under_way(sweep: Path) -> Iterator[None]:
    """Keeps the page up to date while the jobs run, and says how to go on if they are stopped."""
    from rlexp.report.live import kept_up_to_date

    try:
        with kept_up_to_date(sweep):
            yield
    except BaseException:
        console.say_last(f"To go on: {console.resume_command(sweep)}")
        raise


def finish_sweep(folder: Path, config: Config | None = None) -> None:
    """Writes the report, and exits with 1 unless every job has finished or was pruned.

    `config` is that of any job as a resume has set it, which may name another logger or metric.
    """
    from rlexp.report.build import write_report
    from rlexp.report.runs import ENDED, unstarted_jobs
    from rlexp.tracking.wandb_run import log_summary

    report = write_report([folder], folder, config.eval.metric if config else None)
    logger = (
        config.logger
        if config
        else LoggerConfig(**SweepRecord.read(folder).jobs[0].config["logger"])
    )
    if logger.name == "wandb":
        charts = {chart.metric: chart.points() for chart in report.charts}
        verdicts = [[str(verdict.result), verdict.text] for verdict in report.verdicts]
        verdicts += (["comparison", answer] for answer in report.answers)
        tables = {"verdicts": [["result", "finding"], *verdicts], "runs": report.table}
        log_summary(logger, folder, wandb_group(folder), str(report.result), charts, tables)
    if unstarted_jobs([folder]) or any(run.state not in ENDED for run in report.runs):
        sys.exit(1)


def resume_sweep(
    folder: Path, compose: Compose, axes: Sequence[str] = (), launching: Sequence[str] = ()
) -> None:
    """Runs what is left of a sweep.

    `compose` applies the command line's settings to a job's saved ones. `axes` are overrides such
    as `seed=0,1,2`, whose missing jobs are added, and `launching` are those of the launcher.
    """
    with locked(folder):
        record = SweepRecord.read(folder)
        if not record.jobs:
            raise UsageError(f"{folder} ended before its first trial. Start the search anew.")
        if axes:
            record = extended(folder, record, axes)
        elif record.search and len(record.jobs) < record.search.trials:
            console.warn("A resume finishes the trials that were begun, and draws no new ones.")
        members, config = _unfinished(folder, record, compose)
        launcher = launcher_for_resume(folder, launching)
        with ExitStack() as stack:
            if members and launcher:
                check_launcher(launcher.hydra.launcher, members[0].job.config)
            elif members:
                plans = stack.enter_context(plan_sweep([member.job for member in members]))
                members = [replace(m, planned=p) for m, p in zip(members, plans, strict=True)]
            if axes:  # Only now, so that a value which fails its checks adds no job.
                record.write(folder)
            if members:
                with under_way(folder):
                    run_members(members, launcher)
    finish_sweep(folder, config)


def run_members(members: Sequence[Member], launcher: Any = None) -> None:
    if all(prunes(member.job.config) for member in members):
        from rlexp.sweeps.rounds import run_in_rounds

        run_in_rounds(members, partial(_run_all, launcher=launcher))
    else:
        _run_all(members, launcher)


def prunes(config: Config) -> bool:
    return config.eval.prune and not config.only_evaluates


def _run_all(members: Sequence[Member], launcher: Any) -> None:
    if launcher:
        launch(launcher, members)
        return
    with closing(Pool(members[0].job.config.cluster.parallel_jobs)) as pool:
        for member in members:
            with member.with_variables():
                pool.add(member)
        pool.drain()


def _unfinished(folder: Path, record: SweepRecord, compose: Compose) -> tuple[list[Member], Config]:
    """Returns the jobs that have work left, and the last job's settings for the sweep's report."""
    first_start = datetime.fromisoformat(record.started) if record.started else None
    swept = _differing([by_dotted_key(entry.config) for entry in record.jobs])
    if "train.steps" in swept:
        swept.append("train.epochs")
    members = []
    for entry in record.jobs:
        run = folder / entry.folder
        status = status_if_begun(run)
        saved = starting_settings(run) if status else relocated(entry.config, record.cwd)
        with job_named(entry.name):
            config = compose(saved)
            _refuse_change(swept, saved, config)
        if status.get("state") == "finished" and _is_done(run, status, config):
            console.say(f"Job {entry.number + 1}, {entry.name}, has finished.")
            continue
        config = (
            replace(config, resume=str(run))
            if status
            else _from_the_start(config, entry, folder, record)
        )
        job = Job(entry.name, config, run, first_start)
        members.append(Member(job, folder, entry.number, record.jobs[-1].number + 1))
    return members, config


def _from_the_start(config: Config, entry: JobRecord, folder: Path, record: SweepRecord) -> Config:
    """Gives a job the checkpoint that its siblings began from, as that run may have gone on."""
    origin, model = entry.config["resume"], config.model
    resume = origin and str(Path(record.cwd or "", Path(origin).expanduser()))
    for sibling in record.jobs if origin or saved_steps(Path(model.name).expanduser()) else ():
        status = status_if_begun(run := folder / sibling.folder)
        if origin and sibling.config["resume"] == origin and status.get("origin"):
            resume = _at_step_of(status["origin"], resume)
        if status and relocated(sibling.config, record.cwd)["model"]["name"] == model.name:
            used = status.get("scored") or starting_settings(run)["model"]["name"]
            model = replace(model, name=_at_step_of(used, model.name))
    return replace(config, resume=resume, model=model)


def _at_step_of(checkpoint: str, name: str) -> str:
    """Returns `name`, or if that is a run which has gone past a checkpoint, that checkpoint."""
    saved, step = saved_steps(Path(name).expanduser()), step_of(Path(checkpoint))
    if step is None or not saved or step_of(saved[0]) == step:
        return name
    if not (kept := saved[0].with_name(Path(checkpoint).name)).exists():
        raise UsageError(f"The sweep's jobs began from {kept}, which that run no longer keeps.")
    return str(kept.resolve())


def _differing(settings: Sequence[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for each in settings for key in each if key != "resume")
    return [key for key in keys if len({repr(each.get(key)) for each in settings}) > 1]


def _refuse_change(swept: Sequence[str], saved: dict[str, Any], config: Config) -> None:
    before, after = (
        by_dotted_key(saved),
        flatten(json.loads(json.dumps(asdict(config)))),
    )
    if key := next((k for k in swept if k in before and after.get(k) != before[k]), None):
        raise UsageError(
            f"{key} is one of the settings in which the sweep's jobs differ, so it cannot be "
            f"overridden ({json.dumps(before[key])} -> {json.dumps(after.get(key))}): their names "
            "would no longer say what they ran with. Start a new sweep, or resume a single job."
        )


def _is_done(run: Path, status: dict[str, Any], config: Config) -> bool:
    saved = read_object(run / CONFIG)
    if status.get("stopped_early") and config.eval.patience == saved["eval"]["patience"]:
        return True
    # Another count of epochs becomes a count of steps only once the job is planned.
    same_epochs = config.train.epochs in (None, saved["train"].get("epochs"))
    return status["step"] >= config.train.steps and same_epochs
