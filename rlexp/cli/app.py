"""The Hydra app: a run or a sweep. Only this module imports Hydra.

Heavy modules are imported inside functions, so that a mistyped key is reported at once.
"""

import itertools
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlexp import console
from rlexp.checkpoints.folder import run_of
from rlexp.cli.exits import exit_on_error
from rlexp.cli.resume import record_sweep, resumed_path, starting_settings
from rlexp.cli.sweeps import finish_sweep, resume_sweep, run_member
from rlexp.config.parse import parse_config, unknown_key
from rlexp.config.schema import Config
from rlexp.errors import UsageError, did_you_mean
from rlexp.run.preflight import Job, check_folder, check_jobs, job_named
from rlexp.tracking.folder import SWEEP, read_object
from rlexp.tracking.lock import locked
from rlexp.tracking.names import distinguishing_names, varied_settings

_PACKAGE = Path(__file__).parent.parent
# A wheel carries conf/ inside the package; a checkout has it beside the package.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_OPEN_ENDED = ("dataset.chat_template_kwargs.", "dataset.task_args.", "backend.engine_args.")


def run_evaluation(arguments: list[str]) -> None:
    """A run of no steps, in a folder of its own. `resume=` lends it weights and settings."""
    fixed, first = ["train.steps=0"], ["logger.samples_per_step=null"]
    if resumed := resumed_path(arguments):
        arguments = [word for word in arguments if not word.startswith("resume=")]
        if any(word.startswith(("model=", "model.name=")) for word in arguments):
            raise UsageError("resume= names the model to score, so another cannot be given.")
        saved = starting_settings(resumed)
        if any(word.startswith("dataset=") for word in arguments):
            del saved["sampling"]["max_new_tokens"]  # a dataset brings its own limit
        first = [*_starting_from(saved, arguments), *first]
        fixed.append(f"model.name={_quoted(resumed)}")
    if any(word.startswith("train.steps=") for word in arguments):
        raise UsageError("rlexp eval trains nothing, so train.steps does not apply.")
    run_app(_inserted([*first, *fixed], arguments))


def run_app(arguments: list[str]) -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, and leaves the reporting to us
    if resumed := resumed_path(arguments):
        if (resumed / SWEEP).exists():
            _resume_sweep(resumed, arguments)
            return
        arguments = _inserted(_resuming(resumed, arguments), arguments)
    sys.argv[1:] = arguments
    with _explained():
        hydra.main(str(CONF), "config", version_base="1.3")(_job)()


def compose_config(overrides: Sequence[str] = (), config_dir: Path | None = None) -> Config:
    """The config that `rlexp OVERRIDES` would run with."""
    if resumed := resumed_path(overrides):
        overrides = [*_starting_from(starting_settings(resumed), overrides), *overrides]
    if config_dir:
        overrides = [*overrides, f"hydra.searchpath=['file://{config_dir.resolve()}']"]
    with _explained(), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return _parse(hydra.compose("config", list(overrides)))


class Checks(Callback):
    """Runs before Hydra writes anything, and after a sweep's last job.

    Hydra turns a callback's exception into a warning, so these exit instead.
    """

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        with exit_on_error(), _explained():
            job = Job("", _parse(config), Path(config.hydra.run.dir))
            resumed = job.config.resume and Path(job.config.resume).expanduser().resolve()
            if resumed and run_of(resumed) == job.folder.resolve():
                check_jobs([job])
                return
            check_folder(job.folder, "hydra.run.dir")
            check_jobs([job])
            with locked(job.folder):  # another run may have taken it during the checks
                check_folder(job.folder, "hydra.run.dir")
                (job.folder / ".hydra").mkdir()

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        with exit_on_error(), _explained():
            loader, folder = GlobalHydra.instance().config_loader(), Path(config.hydra.sweep.dir)
            jobs, sweep = list[Job](), _sweep_overrides(config)
            for name, overrides in zip(distinguishing_names(sweep), sweep, strict=True):
                with job_named(name):
                    parsed = _parse(loader.load_sweep_config(config, overrides))
                jobs.append(Job(name, parsed, folder / str(len(jobs))))
            check_folder(folder, "hydra.sweep.dir")
            check_jobs(jobs)
            self._held = ExitStack()
            self._held.enter_context(locked(folder))
            check_folder(folder, "hydra.sweep.dir")
            record_sweep(folder, jobs, varied_settings(sweep))

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        with exit_on_error(), self._held:
            finish_sweep(Path(config.hydra.sweep.dir))


def _job(settings: DictConfig) -> None:
    from rlexp.run.job import run_job

    config, context = _parse(settings), HydraConfig.get()
    folder = Path(context.runtime.output_dir)
    if context.mode != RunMode.RUN:
        jobs = read_object(Path(context.runtime.cwd, context.sweep.dir, SWEEP))["jobs"]
        job = Job(jobs[context.job.num]["name"], config, folder)
        run_member(job, context.job.num, len(jobs))
        return
    try:
        run_job(config, folder, folder.name)
    except KeyboardInterrupt:
        console.say(f"To go on: rlexp resume={folder}")
        raise
    console.say(f"Run folder: {folder}")


def _inserted(overrides: Sequence[str], arguments: Sequence[str]) -> list[str]:
    """Just before the user's own, since Hydra wants all overrides in a row."""
    first = next((i for i, word in enumerate(arguments) if "=" in word and word[0] != "-"), 0)
    return [*arguments[:first], *overrides, *arguments[first:]]


def _quoted(path: Path) -> str:
    return json.dumps(str(path), ensure_ascii=False)


def _resuming(path: Path, arguments: Sequence[str]) -> list[str]:
    """The overrides that put the saved settings first, and choose the folder."""
    overrides, run = _starting_from(starting_settings(path), arguments), run_of(path)
    named = [a.partition("=")[2].strip("'\"") for a in arguments if a.startswith("hydra.run.dir=")]
    sweeps = any(a in ("-m", "--multirun") or a.startswith("+sweeps=") for a in arguments)
    if run and not sweeps and (not named or Path(named[-1]).resolve() == run):
        # The folder's .hydra stays as the first start wrote it.
        overrides += [
            f"hydra.run.dir={_quoted(run)}",
            "hydra.output_subdir=null",
        ]
    return overrides


def _starting_from(settings: Mapping[str, Any], overrides: Sequence[str]) -> list[str]:
    """Overrides under which the settings replace the defaults, but for groups chosen anew."""
    chosen = {override.partition("=")[0] for override in overrides}
    saved = {key: value for key, value in settings.items() if key not in {*chosen, "resume"}}
    ConfigStore.instance().store("saved", _literal(saved), group="resumed", package="_global_")
    variants = [f"{key}={saved[key]['name']}" for key in ("algorithm", "backend") if key in saved]
    return [*variants, "+resumed=saved"]


def _literal(value: Any) -> Any:
    """Saved settings are resolved already, so a `${` in them is text."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _resume_sweep(folder: Path, arguments: Sequence[str]) -> None:
    overrides = [word for word in arguments if not word.startswith("resume=")]
    if refused := [word for word in overrides if word.startswith(("-", "hydra.", "+sweeps"))]:
        raise UsageError(
            f"A sweep is resumed in its own folder with its own jobs, so {refused[0]} does not "
            "apply. Settings such as train.steps=100 do, to every job."
        )
    resume_sweep(
        folder, lambda saved: compose_config([*_starting_from(saved, overrides), *overrides])
    )


def _parse(composed: DictConfig) -> Config:
    settings: dict[str, Any] = {}
    for key in map(str, composed):
        if key != "hydra":
            value = composed[key]
            plain = not OmegaConf.is_config(value)
            settings[key] = value if plain else OmegaConf.to_container(value, resolve=True)
    return parse_config(settings)


def _sweep_overrides(sweep: Any) -> list[list[str]]:
    """Each job's overrides, in the order in which Hydra's sweeper runs them."""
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
        choices[key] = [f"{key}={value}" for value in values]
    return [list(job) for job in itertools.product(*choices.values())]


@contextmanager
def _explained() -> Iterator[None]:
    """Rewrites Hydra's complaints, some of which advise a `+` that would not help."""
    try:
        yield
    except MissingConfigException as error:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        options = [name for name in error.options or () if name != "base"]
        if not options:
            raise UsageError(str(error).partition("\n")[0]) from None
        hint = did_you_mean(option, options)
        raise UsageError(
            f"There is no {group}={option}.{hint} Options: {', '.join(options)}."
        ) from None
    except OverrideParseException as error:
        raise UsageError(
            f"Cannot read the argument {error.override!r}. Write KEY=VALUE, and quote a value that "
            "has brackets, commas or an equals sign twice: KEY=\"'VALUE'\"."
        ) from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        unknown = re.match(r"Could not override '([^']+)'", str(error))
        if unknown and unknown[1] == "sweeps":
            raise UsageError("A saved sweep takes a plus sign: +sweeps=NAME.") from None
        if unknown and unknown[1].startswith(_OPEN_ENDED):
            raise UsageError(f"A new argument takes a plus sign: +{unknown[1]}=...") from None
        cause = f"\n{error.__cause__}" if error.__cause__ else ""
        raise UsageError(unknown_key(unknown[1]) if unknown else f"{error}{cause}") from None
