"""The Hydra app: a shell that hands each run or sweep to the same code as the Python API does."""

import os
import re
import sys
from collections.abc import Sequence
from contextvars import ContextVar, copy_context
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig

from rlexp import console
from rlexp.checkpoints.folder import run_of, saved_steps
from rlexp.config.schema import Config
from rlexp.config.wandb_variables import is_under_agent, leave_agent
from rlexp.console import exit_on_error, show_error
from rlexp.errors import RunError, UsageError
from rlexp.files.redaction import keep_private
from rlexp.plan.compose import (
    CONF,
    compose_config,
    explained_hydra_errors,
    given_path,
    prepared,
    quoted,
    resolve_composed,
    starting_from,
)
from rlexp.plan.evaluation import TWO_MODELS
from rlexp.plan.resume import starting_settings
from rlexp.run.start import Job, check_folder, plan_job, plan_run
from rlexp.sweeps import multirun
from rlexp.sweeps.extension import split_axes
from rlexp.sweeps.hydra_files import config_files, redact_hydra_files
from rlexp.sweeps.launchers import is_launcher_override
from rlexp.sweeps.lifecycle import finish_sweep, resume_sweep
from rlexp.tracking.folder import STATUS, SWEEP
from rlexp.tracking.lock import locked

if TYPE_CHECKING:
    from rlexp.run.job import PlannedRun

_MULTIRUN_FLAGS = ("-m", "--multirun")
# Hydra builds the callback and calls the task, and gives the two no other way to meet. The
# callback itself holds nothing, since a launcher sends it to other processes.
_planned: ContextVar["PlannedRun | None"] = ContextVar("planned", default=None)
_multirun: ContextVar[multirun.Multirun | None] = ContextVar("multirun", default=None)


def run_evaluation(arguments: list[str]) -> None:
    """Scores a model, in a folder of its own. `resume=` lends it a run's weights and settings."""
    fixed, first = ["train.steps=0"], ["logger.samples_per_step=null"]
    if resumed := given_path("resume", arguments):
        arguments = [word for word in arguments if not word.startswith("resume=")]
        if any(word.startswith(("model=", "model.name=")) for word in arguments):
            raise UsageError(TWO_MODELS)
        first = [*starting_from(starting_settings(resumed), arguments, evaluates=True), *first]
        fixed.append(f"model.name={quoted(str(resumed))}")
    for key in ("train.steps", "train.epochs"):
        if any(word.startswith(f"{key}=") for word in arguments):
            raise UsageError(f"rlexp eval trains nothing, so {key} does not apply.")
    run_app(_inserted([*first, *fixed], arguments))


def run_app(arguments: list[str]) -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, and leaves the reporting to us.
    arguments = prepared(list(map(_from_agent, arguments)) if is_under_agent() else arguments)
    if resumed := given_path("resume", arguments):
        if (resumed / SWEEP).exists():
            _resume_sweep(resumed, arguments)
            return
        arguments = _inserted(_resuming(resumed, arguments), arguments)
    is_help = not {"-h", "--help"}.isdisjoint(arguments)
    sys.argv[1:] = [*arguments, "--resolve"] if is_help else arguments  # Help shows plain values.
    context = copy_context()
    try:
        with explained_hydra_errors():
            context.run(hydra.main(str(CONF), "config", version_base="1.3")(_job))
    except BaseException as error:
        if sweep := context.get(_multirun):
            _abandon(sweep, error)
        raise


def _abandon(sweep: multirun.Multirun, error: BaseException) -> None:
    """Ends a sweep that was stopped, or whose sweeper or launcher has failed."""
    sweep.held.__exit__(type(error), error, error.__traceback__)
    if isinstance(error, Exception) and any(sweep.folder.rglob(STATUS)):
        explained = isinstance(error, UsageError)
        show_error(error if explained else RunError(f"Hydra's plugin has ended the sweep: {error}"))
        finish_sweep(sweep.folder)
        sys.exit(1)


def _from_agent(argument: str) -> str:
    """Turns an agent's `--train.lr=0.1` into an override. Hydra's own flags have a dash in them."""
    if match := re.fullmatch(r"--(?!(?:cfg|package|info)=)([+\w./]+)=(.*)", argument, re.DOTALL):
        return f"{match[1]}={'null' if match[2] == 'None' else match[2]}"
    return argument


class Checks(Callback):
    """Plans the jobs before Hydra writes anything, and reports after a sweep's last one.

    Hydra turns a callback's exception into a warning, so these exit instead.
    """

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        with exit_on_error(), explained_hydra_errors():
            parsed = resolve_composed(config, list(config.hydra.overrides.task))
            job = Job("", parsed, Path(config.hydra.run.dir))
            _planned.set(plan_run(job, "hydra.run.dir"))
            if not job.resumes_in_place:
                with locked(job.folder):  # Another run may have taken it during the planning.
                    check_folder(job.folder, "hydra.run.dir")
                    (job.folder / ".hydra").mkdir()

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        with exit_on_error(), explained_hydra_errors():
            if leave_agent():
                console.warn("A wandb agent expects one run, so this sweep's jobs report apart.")
            _multirun.set(multirun.begin(config))

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        sweep = _multirun.get()
        assert sweep is not None
        with exit_on_error():
            with sweep.held:
                sweep.drain()
            finish_sweep(sweep.folder)


def _job(settings: DictConfig) -> SupportsFloat | None:
    context = HydraConfig.get()
    keep_private(context.job.env_set)
    if context.mode != RunMode.RUN:
        return multirun.run_job(context, settings, _multirun.get())
    planned = _planned.get()  # A config of the user's own may have left the callback out.
    config = planned.config if planned else resolve_composed(settings, context.overrides.task)
    folder, files = Path(context.runtime.output_dir), config_files(context)
    redact_hydra_files(folder, asdict(config))
    try:
        run = planned or plan_job(Job("", config, folder))
        run.execute(folder, folder.name, config_files=files)
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) or saved_steps(folder):
            console.say_last(f"To go on: {console.resume_command(folder)}")
        raise
    console.say(f"Run folder: {folder}")
    return None


def _inserted(overrides: Sequence[str], arguments: Sequence[str]) -> list[str]:
    """Puts overrides just before the user's own, since Hydra wants all overrides in a row."""
    first = next((i for i, word in enumerate(arguments) if "=" in word and word[0] != "-"), 0)
    return [*arguments[:first], *overrides, *arguments[first:]]


def _resuming(path: Path, arguments: Sequence[str]) -> list[str]:
    """Returns the overrides that put the saved settings first, and choose the folder."""
    overrides, run = starting_from(starting_settings(path), arguments), run_of(path)
    sweeps = any(a in _MULTIRUN_FLAGS or a.startswith("+sweeps=") for a in arguments)
    if run and not sweeps and given_path("hydra.run.dir", arguments) in (None, run):
        # The folder's .hydra stays as the first start wrote it.
        overrides += [
            f"hydra.run.dir={quoted(str(run))}",
            "hydra.output_subdir=null",
        ]
    return overrides


def _resume_sweep(folder: Path, arguments: Sequence[str]) -> None:
    launching, axes = list(filter(is_launcher_override, arguments)), list[str]()
    handled = (*launching, *_MULTIRUN_FLAGS)
    overrides = [w for w in arguments if w not in handled and not w.startswith("resume=")]
    if refused := [w for w in overrides if w.startswith(("-", "hydra.", "hydra/", "+sweeps"))]:
        raise UsageError(
            f"A sweep is resumed in its own folder with its own jobs, so {refused[0]} does not "
            "apply. Settings such as train.steps=100 do, to every job, and -m KEY=A,B adds jobs."
        )
    if any(flag in arguments for flag in _MULTIRUN_FLAGS):
        axes, overrides = split_axes(folder, overrides)

    def compose(saved: dict[str, Any]) -> Config:
        return compose_config([*starting_from(saved, overrides), *overrides])

    resume_sweep(folder, compose, axes, launching)
