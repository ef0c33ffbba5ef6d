"""Composes a Config from Hydra's groups and overrides, on top of a resumed run's settings."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlexp.config.parse import parse_config, unknown_key
from rlexp.config.schema import Config
from rlexp.errors import UsageError, did_you_mean
from rlexp.nesting import TOO_DEEP
from rlexp.run.evaluation import for_evaluation
from rlexp.run.overrides import prepared, quoted
from rlexp.run.resume import resumed_path, starting_settings

_PACKAGE = Path(__file__).parent.parent
# A wheel carries conf/ inside the package; a checkout has it beside the package.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
_OPEN_ENDED = (
    "model.chat_template_kwargs.",
    "dataset.chat_template_kwargs.",
    "dataset.task_args.",
    "backend.engine_args.",
)


def compose_config(overrides: Sequence[str] = (), config_dir: Path | None = None) -> Config:
    """Returns the config that `rlexp OVERRIDES` would run with."""
    overrides = prepared(overrides)
    if resumed := resumed_path(overrides):
        overrides = [*starting_from(starting_settings(resumed), overrides), *overrides]
    if config_dir:
        overrides = [*overrides, f"hydra.searchpath=[{quoted(f'file://{config_dir.resolve()}')}]"]
    with explained_hydra_errors(), _own_hydra():
        return parse_composed(hydra.compose("config", list(overrides)), overrides)


def parse_composed(composed: DictConfig, overrides: Sequence[str]) -> Config:
    settings: dict[str, Any] = {}
    for key in map(str, composed):
        if key != "hydra":
            value = composed[key]
            plain = not OmegaConf.is_config(value)
            settings[key] = value if plain else OmegaConf.to_container(value, resolve=True)
    given = dict(override.lstrip("+").partition("=")[::2] for override in overrides)
    if "train.steps" in given and isinstance(settings.get("train"), dict):
        if given.get("train.epochs", "null") != "null":
            raise UsageError("train.epochs stands in place of train.steps. Give one of the two.")
        settings["train"]["epochs"] = None  # It may come from a preset or from a resumed run.
    config = parse_config(settings)
    if "train.steps" in given and not config.train.steps and not config.resume:
        config = for_evaluation(config, given)
    object.__setattr__(config, "chosen", frozenset(given))
    return config


def starting_from(settings: Mapping[str, Any], overrides: Sequence[str]) -> list[str]:
    """Returns overrides by which the settings replace the defaults, but in groups chosen anew."""
    chosen = {override.partition("=")[0] for override in overrides}
    saved = {key: value for key, value in settings.items() if key not in {*chosen, "resume"}}
    ConfigStore.instance().store("saved", _literal(saved), group="resumed", package="_global_")
    variants = [f"{key}={saved[key]['name']}" for key in ("algorithm", "backend") if key in saved]
    return [*variants, "+resumed=saved"]


def _literal(value: Any) -> Any:
    """Saved settings are resolved already, so a `${` in them is text."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_literal, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Hydra is a singleton, and the caller may be a Hydra app of the user's own."""
    theirs = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = theirs


@contextmanager
def explained_hydra_errors() -> Iterator[None]:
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
    except RecursionError:
        raise UsageError(f"A setting {TOO_DEEP}.") from None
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
        if "recursion" in f"{error}{error.__cause__}".lower():
            raise UsageError(f"A setting refers to itself, or {TOO_DEEP}.") from None
        cause = f"\n{error.__cause__}" if error.__cause__ else ""
        raise UsageError(unknown_key(unknown[1]) if unknown else f"{error}{cause}") from None
