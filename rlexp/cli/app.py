"""The Hydra app: a shell that hands each run or sweep to the same code as the Python API does."""

import itertools
import math
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar, copy_context
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from rlexp import console
from rlexp.checkpoints.folder import run_of, saved_steps
from rlexp.cli.exits import exit_on_error
from rlexp.cli.hydra_files import config_files, redact_hydra_files
from rlexp.cli.sweeps import finish_sweep, record_sweep, resume_sweep, run_member
from rlexp.config.limits import MAX_JOBS
from rlexp.config.schema import Config
from rlexp.errors import UsageError
from rlexp.run.compose import (
    CONF,
    compose_config,
    explained_hydra_errors,
    parse_composed,
    starting_from,
)
from rlexp.run.evaluation import TWO_MODELS
from rlexp.run.overrides import prepared, quoted
from rlexp.run.preflight import Job, check_folder, job_named, plan_job, plan_run, plan_sweep
from rlexp.run.resume import given_path, resumed_path, starting_settings
from rlexp.tracking.folder import SWEEP, read_object
from rlexp.tracking.lock import locked
from rlexp.tracking.names import distinguishing_names, varied_settings

if TYPE_CHECKING:
    from rlexp.run.job import PlannedRun

# Hydra builds the callback and calls the task, and gives the two no other way to meet.
_plans: ContextVar[Sequence[Callable[[], "PlannedRun"]]] = ContextVar("plans", default=())


def run_evaluation(arguments: list[str]) -> None:
    """Scores a model, in a folder of its own. `resume=` lends it a run's weights and settings."""
    fixed, first = ["train.steps=0"], ["logger.samples_per_step=null"]
    if resumed := resumed_path(arguments):
        arguments = [word for word in arguments if not word.startswith("resume=")]
        if any(word.startswith(("model=", "model.name=")) for word in arguments):
            raise UsageError(TWO_MODELS)
        saved = starting_settings(resumed)
        if any(word.startswith("dataset=") for word in arguments):
            del saved["sampling"]["max_new_tokens"]  # a dataset brings its own limit
        first = [*starting_from(saved, arguments), *first]
        fixed.append(f"model.name={quoted(str(resumed))}")
    for key in ("train.steps", "train.epochs"):
        if any(word.startswith(f"{key}=") for word in arguments):
            raise UsageError(f"rlexp eval trains nothing, so {key} does not apply.")
    run_app(_inserted([*first, *fixed], arguments))


def run_app(arguments: list[str]) -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, and leaves the reporting to us
    arguments = prepared(arguments)
    if resumed := resumed_path(arguments):
        if (resumed / SWEEP).exists():
            _resume_sweep(resumed, arguments)
            return
        arguments = _inserted(_resuming(resumed, arguments), arguments)
    sys.argv[1:] = arguments
    with explained_hydra_errors():
        copy_context().run(hydra.main(str(CONF), "config", version_base="1.3")(_job))


class Checks(Callback):
    """Plans the jobs before Hydra writes anything, and reports after a sweep's last one.

    Hydra turns a callback's exception into a warning, so these exit instead.
    """

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        with exit_on_error(), explained_hydra_errors():
            job = Job("", _parse(config), Path(config.hydra.run.dir))
            run = plan_run(job, "hydra.run.dir")
            _plans.set([lambda: run])
            if not job.resumes_in_place:
                with locked(job.folder):  # Another run may have taken it during the planning.
                    check_folder(job.folder, "hydra.run.dir")
                    (job.folder / ".hydra").mkdir()

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        with exit_on_error(), explained_hydra_errors():
            loader, folder = GlobalHydra.instance().config_loader(), Path(config.hydra.sweep.dir)
            jobs, sweep, now = list[Job](), _sweep_overrides(config), datetime.now().astimezone()
            for name, overrides in zip(distinguishing_names(sweep), sweep, strict=True):
                with job_named(name):
                    parsed = _parse(loader.load_sweep_config(config, overrides))
                jobs.append(Job(name, parsed, folder / str(len(jobs)), now))
            check_folder(folder, "hydra.sweep.dir")
            self._held = ExitStack()
            _plans.set(self._held.enter_context(plan_sweep(jobs)))
            self._held.enter_context(locked(folder))
            check_folder(folder, "hydra.sweep.dir")
            record_sweep(folder, jobs, varied_settings(sweep))

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        with exit_on_error(), self._held:
            finish_sweep(Path(config.hydra.sweep.dir))


def _job(settings: DictConfig) -> None:
    context, plans = HydraConfig.get(), _plans.get()
    folder, files = Path(context.runtime.output_dir), config_files(context)
    config = parse_composed(settings, context.overrides.task)
    redact_hydra_files(folder, asdict(config))
    if context.mode != RunMode.RUN:
        jobs = read_object(Path(context.runtime.cwd, context.sweep.dir, SWEEP))["jobs"]
        number = context.job.num
        job = Job(jobs[number]["name"], config, folder)
        run_member(job, number, len(jobs), plans[number] if plans else None, files)
        return
    try:
        run = plans[0]() if plans else plan_job(Job("", config, folder))
        run.execute(folder, folder.name, config_files=files)
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) or saved_steps(folder):
            console.say_last(f"To go on: {console.resume_command(folder)}")
        raise
    console.say(f"Run folder: {folder}")


def _inserted(overrides: Sequence[str], arguments: Sequence[str]) -> list[str]:
    """Puts overrides just before the user's own, since Hydra wants all overrides in a row."""
    first = next((i for i, word in enumerate(arguments) if "=" in word and word[0] != "-"), 0)
    return [*arguments[:first], *overrides, *arguments[first:]]


def _resuming(path: Path, arguments: Sequence[str]) -> list[str]:
    """Returns the overrides that put the saved settings first, and choose the folder."""
    overrides, run = starting_from(starting_settings(path), arguments), run_of(path)
    sweeps = any(a in ("-m", "--multirun") or a.startswith("+sweeps=") for a in arguments)
    if run and not sweeps and given_path("hydra.run.dir", arguments) in (None, run):
        # The folder's .hydra stays as the first start wrote it.
        overrides += [
            f"hydra.run.dir={quoted(str(run))}",
            "hydra.output_subdir=null",
        ]
    return overrides


def _resume_sweep(folder: Path, arguments: Sequence[str]) -> None:
    overrides = [word for word in arguments if not word.startswith("resume=")]
    if refused := [word for word in overrides if word.startswith(("-", "hydra.", "+sweeps"))]:
        raise UsageError(
            f"A sweep is resumed in its own folder with its own jobs, so {refused[0]} does not "
            "apply. Settings such as train.steps=100 do, to every job."
        )
    resume_sweep(
        folder, lambda saved: compose_config([*starting_from(saved, overrides), *overrides])
    )


def _parse(composed: DictConfig) -> Config:
    return parse_composed(composed, list(composed.hydra.overrides.task))


def _sweep_overrides(sweep: Any) -> list[list[str]]:
    """Returns each job's overrides, in the order in which Hydra's sweeper runs them."""
    saved = OmegaConf.to_container(sweep.hydra, resolve=False)
    assert isinstance(saved, dict)
    given = [f"{key}={value}" for key, value in (saved["sweeper"].get("params") or {}).items()]
    loader = GlobalHydra.instance().config_loader()  # for glob(*)
    choices = {}
    for override in OverridesParser.create(loader).parse_overrides(
        given + saved["overrides"]["task"]
    ):
        key = override.get_key_element()
        swept = override.is_sweep_override()
        values = (
            override.sweep_string_iterator() if swept else [override.get_value_element_as_str()]
        )
        choices[key] = [f"{key}={value}" for value in itertools.islice(values, MAX_JOBS + 1)]
    if math.prod(map(len, choices.values())) > MAX_JOBS:
        keys = " x ".join(key for key, values in choices.items() if len(values) > 1)
        raise UsageError(f"The sweep over {keys} has more than {MAX_JOBS:,} jobs, the limit.")
    return [list(job) for job in itertools.product(*choices.values())]
