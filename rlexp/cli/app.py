"""The Hydra app: a run or a sweep. Only this module imports Hydra.

Heavy modules are imported inside functions, so that a mistyped key is reported at once.
"""

import itertools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlexp import console
from rlexp.cli.exits import exit_on_error, show_error
from rlexp.config.parse import parse_config, unknown_key
from rlexp.config.schema import Config
from rlexp.errors import UsageError, did_you_mean
from rlexp.run.preflight import check_folder, check_jobs, job_named
from rlexp.tracking.names import distinguishing_names

_PACKAGE = Path(__file__).parent.parent
# A wheel carries conf/ inside the package; a checkout has it beside the package.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_OPEN_ENDED = ("dataset.chat_template_kwargs.", "backend.engine_args.")


def run_app() -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, and leaves the reporting to us
    with _explained():
        hydra.main(str(CONF), "config", version_base="1.3")(_job)()


def compose_config(overrides: Sequence[str] = (), config_dir: Path | None = None) -> Config:
    """The config that `rlexp OVERRIDES` would run with."""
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
            job = _parse(config)
            check_folder(Path(config.hydra.run.dir), "hydra.run.dir")
            check_jobs([("", job)])

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        with exit_on_error(), _explained():
            loader = GlobalHydra.instance().config_loader()
            jobs, sweep = [], _sweep_overrides(config)
            for name, overrides in zip(distinguishing_names(sweep), sweep, strict=True):
                with job_named(name):
                    jobs.append((name, _parse(loader.load_sweep_config(config, overrides))))
            check_folder(Path(config.hydra.sweep.dir), "hydra.sweep.dir")
            check_jobs(jobs)

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        with exit_on_error():
            from rlexp.report.build import write_report

            folder = Path(config.hydra.sweep.dir)
            if any(run.state != "finished" for run in write_report([folder], folder).runs):
                sys.exit(1)


def _job(settings: DictConfig) -> None:
    from rlexp.run.job import run_job

    config, context = _parse(settings), HydraConfig.get()
    folder = Path(context.runtime.output_dir)
    if context.mode == RunMode.RUN:
        run_job(config, folder, folder.name)
        console.say(f"Run folder: {folder}")
        return
    sweep = Path(context.runtime.cwd, context.sweep.dir)
    names = distinguishing_names(_sweep_overrides(OmegaConf.load(sweep / "multirun.yaml")))
    name = names[context.job.num]
    console.say(f"\nJob {context.job.num + 1} of {len(names)}: {name}")
    try:
        run_job(config, folder, name, group=f"{sweep.parent.name}/{sweep.name}")
    except Exception as error:  # noqa: BLE001 - it is in status.json, and the other jobs go on
        show_error(error)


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
