"""A sweep that Hydra drives: it is checked and recorded first, and then takes its jobs in turn.

A grid lists its jobs beforehand. A search, such as Optuna's, draws each trial after it has seen the
scores of earlier ones. Either runs its jobs here, or through a launcher in other processes.
"""

import itertools
import math
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat
from unittest import mock

from hydra.plugins.sweeper import Sweeper
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from rlexp import console
from rlexp.config.mix import is_graded
from rlexp.config.schema import Config
from rlexp.errors import RunError, UsageError
from rlexp.plan.compose import resolve_composed
from rlexp.run.start import Job, check_folder, job_named, plan_sweep
from rlexp.sweeps.grid import Composer, example_trial, fixed_keys, given_overrides, grid, key_of
from rlexp.sweeps.hydra_files import config_files, redact_hydra_files
from rlexp.sweeps.jobs import Member, score_of
from rlexp.sweeps.launchers import MULTIRUN, check_launcher, runs_here
from rlexp.sweeps.lifecycle import entry_of, prunes, record_sweep, run_members, under_way
from rlexp.sweeps.pool import Pool
from rlexp.tracking.lock import locked
from rlexp.tracking.names import distinguishing_names, label, varied_settings
from rlexp.tracking.scores import RANKED, sign_of
from rlexp.tracking.sweep_record import Search, SweepRecord, enrol

if TYPE_CHECKING:
    from rlexp.run.job import PlannedRun

_LONGEST_FILE_NAME = 255  # bytes
_NUMBER_THEM = "Put ${hydra.job.num} in it."


@dataclass(frozen=True)
class Multirun:
    folder: Path
    pool: Pool | None  # None where a launcher runs the jobs
    planned: Sequence[tuple[Job, Callable[[], "PlannedRun"]]] = ()  # of a grid that runs here
    held: ExitStack = field(default_factory=ExitStack)  # what must be let go when the jobs end
    in_rounds: list[Member] | None = None  # under eval.prune, the jobs that Hydra has handed over

    def drain(self) -> None:
        """Runs the jobs that have waited for all the others."""
        if self.in_rounds:
            run_members(self.in_rounds)
        elif self.pool:
            self.pool.drain()


def begin(config: DictConfig) -> Multirun:
    """Checks the sweep before anything is written. On a login node that means its settings."""
    hydra: Any = OmegaConf.to_container(config.hydra, resolve=False)
    folder, given = Path(config.hydra.sweep.dir).absolute(), given_overrides(hydra)
    is_grid = hydra["sweeper"]["_target_"].endswith(".BasicSweeper")
    overrides = grid(given) if is_grid else [example_trial(given)]
    jobs, pool = _jobs(config, folder, overrides), None
    check_folder(folder, "hydra.sweep.dir")
    if len({prunes(job.config) for job in jobs}) > 1:
        raise UsageError("eval.prune holds for a whole sweep, so it cannot be swept.")
    if (in_rounds := prunes(jobs[0].config)) and not (is_grid and runs_here(hydra["launcher"])):
        raise UsageError(
            "eval.prune runs a grid's jobs in rounds of its own, so it takes no search and no "
            "launcher. cluster.parallel_jobs and cluster.address run jobs side by side."
        )
    with ExitStack() as held:
        if runs_here(hydra["launcher"]):
            pool = held.enter_context(closing(Pool(jobs[0].config.cluster.parallel_jobs)))
            plans = held.enter_context(plan_sweep(jobs))
        else:
            check_launcher(hydra["launcher"], jobs[0].config, hydra["job"]["env_set"])
        if not is_grid:
            _set_direction(config, jobs[0].config)
        held.enter_context(locked(folder))
        check_folder(folder, "hydra.sweep.dir")
        if is_grid:
            record_sweep(folder, jobs, varied_settings(overrides), overrides)
            # Hydra would compose all jobs once more before the first, only to see that it can.
            held.enter_context(mock.patch.object(Sweeper, "validate_batch_is_legal"))
        else:
            search = Search(config.hydra.sweeper.get("n_trials", 0), fixed_keys(given))
            started = datetime.now().astimezone().isoformat()
            SweepRecord(str(Path.cwd()), started, [], search).write(folder)
            OmegaConf.save(config, folder / MULTIRUN)  # Only the basic sweeper does that itself.
        held.enter_context(under_way(folder))
        planned = list(zip(jobs, plans, strict=True)) if pool and is_grid else ()
        return Multirun(folder, pool, planned, held.pop_all(), [] if in_rounds else None)


def run_job(context: Any, settings: DictConfig, multirun: Multirun | None) -> SupportsFloat | None:
    """Runs or queues the job that Hydra has composed. A search gets its score."""
    sweep, folder = Path(context.runtime.cwd, context.sweep.dir), Path(context.runtime.output_dir)
    record, number, own = SweepRecord.read(sweep), context.job.num, list(context.overrides.task)
    checked, plan = multirun.planned[number] if multirun and multirun.planned else (None, None)
    config = checked.config if checked else resolve_composed(settings, own)
    redact_hydra_files(folder, asdict(config), sweep)
    if record.search:
        drawn = (each for each in own if key_of(each) not in record.search.fixed_keys)
        swept = {key_of(each): each.partition("=")[2] for each in drawn}
        name, count = label(swept) or f"#{number}", record.search.trials
    else:
        name, swept, count = record.jobs[number].name, record.jobs[number].swept, len(record.jobs)
    if any(sweep / e.folder == folder and e.number != number for e in record.jobs if record.search):
        raise UsageError(f"hydra.sweep.subdir puts two trials in {folder}. {_NUMBER_THEM}")
    job = Job(name, config, folder, datetime.fromisoformat(record.started or ""))
    if not (checked and checked.folder == folder):  # Else it is listed as it is.
        enrol(sweep, entry_of(sweep, number, job, swept, own))
    member = Member(
        job, sweep, number, count, plan, config_files(context), Path(context.runtime.cwd)
    )
    pool = multirun.pool if multirun else None
    if multirun and multirun.in_rounds is not None:
        multirun.in_rounds.append(
            replace(member, variables={k: str(v) for k, v in context.job.env_set.items()})
        )
    elif pool:
        pool.add(member)
    else:
        member.run_launched()
    if not record.search:
        return None
    if "optuna" in context.sweeper["_target_"]:
        return _OptunaScore(folder, pool)
    if pool:
        pool.drain()
    return score_of(folder)


@dataclass(frozen=True)
class _OptunaScore:
    """A score that is read when Optuna asks, which is once it has handed out a batch of trials.

    That lets a pool run the batch side by side. And an error raised here fails only this trial,
    while NaN, or an error raised by the job, would end the search.
    """

    run: Path
    pool: Pool | None

    def __float__(self) -> float:
        if self.pool:
            self.pool.drain()
        if math.isnan(score := score_of(self.run)):
            raise RunError(f"{self.run} has no score.")
        return score


def _jobs(config: DictConfig, sweep: Path, overrides: Sequence[list[str]]) -> list[Job]:
    compose, now, jobs = Composer(config), datetime.now().astimezone(), []
    names = distinguishing_names(overrides)
    for number, (name, own) in enumerate(zip(names, overrides, strict=True)):
        with job_named(name):
            composed = compose(own)
            with open_dict(composed):
                composed.hydra.job.id = composed.hydra.job.num = number
            if Path(composed.hydra.sweep.dir).absolute() != sweep:
                raise UsageError("hydra.sweep.dir differs between jobs. Use hydra.sweep.subdir.")
            folder = _job_folder(sweep, str(composed.hydra.sweep.subdir))
            jobs.append(Job(name, resolve_composed(composed, own), folder, now))
    folders = sorted(job.folder for job in jobs)
    for first, second in itertools.pairwise(folders):
        if second.is_relative_to(first):
            raise UsageError(f"hydra.sweep.subdir puts two jobs in {first}. {_NUMBER_THEM}")
    return jobs


def _job_folder(sweep: Path, subdir: str) -> Path:
    folder = Path(os.path.normpath(sweep / subdir))
    if Path(os.path.normpath(sweep)) not in folder.parents:
        raise UsageError(
            f"hydra.sweep.subdir is {subdir!r}, which is no folder inside the sweep's."
        )
    if any(len(os.fsencode(part)) > _LONGEST_FILE_NAME for part in folder.parts):
        raise UsageError(
            f"hydra.sweep.subdir is too long for a folder's name: {subdir}. "
            "hydra.job.config.override_dirname.exclude_keys leaves keys out of it."
        )
    return folder


def _set_direction(config: DictConfig, job: Config) -> None:
    """Sets the direction of a search to suit its score.

    Optuna minimises by default, which would search for the worst reward.
    """
    from rlexp.algorithms.base import algorithm_of

    sweeper, charts = config.hydra.sweeper, algorithm_of(type(job.algorithm)).charts
    metric = "reward" if is_graded(job) else next((m for m in RANKED if m in charts), "loss")
    metric = (job.eval.metric or metric).removeprefix("validation/")
    if "direction" not in sweeper:
        console.say(f"Each trial's score is its final {metric}.")
        return
    if OmegaConf.is_list(sweeper.direction):
        raise UsageError("A job has one score, so hydra.sweeper.direction takes one direction.")
    is_typed = "hydra.sweeper.direction" in map(key_of, config.hydra.overrides.hydra)
    if sign_of(metric) > 0 and not is_typed:
        with read_write(sweeper):
            sweeper.direction = "maximize"
    direction = getattr(sweeper.direction, "name", sweeper.direction)
    console.say(f"Searching to {direction} the final {metric}.")
