"""Composes a Config from Hydra's groups and overrides, on top of a resumed run's settings."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra import version
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlexp.config.keys import flatten, keys_with, unknown_key
from rlexp.config.parse import parse_config
from rlexp.config.schema import Config, Trait
from rlexp.config.wandb_variables import without_overruled_mode
from rlexp.errors import UsageError, did_you_mean
from rlexp.files.nesting import MAX_DEPTH, TOO_DEEP
from rlexp.plan.resolve import Choices, LoadedConfig, resolve
from rlexp.plan.resume import starting_settings
from rlexp.tracking.upgrade import upgraded_for_staleness
from rlexp.usercode.functions import PYTHON

_FOLDERS = ("resume", "hydra.run.dir", "hydra.sweep.dir")  # None of these can be swept.


def prepared(arguments: Sequence[str]) -> list[str]:
    """Returns the arguments with their paths quoted, and refuses one that nests too deeply."""
    for argument in arguments:
        unquoted = re.sub(r"""'[^']*'|"[^"]*\"""", "", argument)
        depths = itertools.accumulate((c in "[{(") - (c in "]})") for c in unquoted)
        if max(depths, default=0) > MAX_DEPTH:
            raise UsageError(f"The value of {argument.partition('=')[0]:.80} {TOO_DEEP}.")
    return list(map(_with_quoted_path, arguments))


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def given_path(key: str, arguments: Sequence[str]) -> Path | None:
    """Returns the path that the last override of a key gives, as Hydra will read it."""
    if not (given := [each for each in arguments if each.startswith(f"{key}=")]):
        return None
    with explained_hydra_errors():
        value = OverridesParser.create().parse_override(_with_quoted_path(given[-1])).value()
    return None if value is None else Path(str(value)).expanduser().resolve()


def _path_in(code: str) -> str:
    """Returns the path of `FILE.py:FUNCTION`, or of `model:FOLDER@LABEL`."""
    if code.startswith("model:"):
        return re.sub(r"@[^@/,]*$", "", code.removeprefix("model:"))
    return code.rpartition(":")[0]


def _with_quoted_path(argument: str) -> str:
    key, _, value = argument.partition("=")
    is_code = key in keys_with(Trait.CODE)
    is_path = is_code or key in (*_FOLDERS, *keys_with(Trait.PATH))
    if not is_path or re.fullmatch(r"""null|['"].*|""", value):
        return argument
    if key == "environment.tools" and re.fullmatch(r"""\[[^'"]+\]""", value) and "],[" not in value:
        return f"{key}=[{','.join(quoted(each.strip()) for each in value[1:-1].split(','))}]"
    exists = os.path.exists(os.path.expanduser(_path_in(value) if is_code else value))
    if exists or (key in _FOLDERS and "\\" not in value):  # A backslash is Hydra's own escape.
        return f"{key}={quoted(value)}"
    if not value.isascii() and not re.search(r"""['"({\[]""", value):  # It may be a sweep.
        return f"{key}={','.join(map(quoted, value.split(',')))}"
    return argument


_PACKAGE = Path(__file__).parent.parent
# A wheel carries conf/ inside the package; a checkout has it beside the package.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
RESUMED = "+resumed=saved"  # the override that lays a run's saved settings over the defaults
_NEW_TOKENS = "sampling.max_new_tokens"
_OF_TASKS = ("dataset.eval_size", "dataset.reward", _NEW_TOKENS)  # given by unless_own_rows
_FOR_GENERATION = ("train.steps=0", "eval.temperature=${sampling.temperature}")
_OPEN_ENDED = (
    "model.chat_template_kwargs.",
    "dataset.chat_template_kwargs.",
    "dataset.task_args.",
    "dataset.judge.request_args.",
    "backend.engine_args.",
)


def _unless_own_rows(of_task: Any, general: Any, *, _root_: DictConfig) -> Any:
    """Keeps a built-in task's reward and limits from the rows that a user puts in its place."""
    rows = _root_.dataset
    return general if rows.path or rows.mix or rows.eval_path else of_task


OmegaConf.register_new_resolver("unless_own_rows", _unless_own_rows, replace=True)


def compose_config(
    overrides: Sequence[str] = (),
    config_dir: Path | Sequence[Path] | None = None,
    config_name: str = "config",
) -> Config:
    """Returns the config that `rlexp OVERRIDES` would run with."""
    folders = [config_dir] if isinstance(config_dir, Path) else config_dir or ()
    with explained_hydra_errors(), own_hydra(folders):
        overrides = _after_resumed(prepared(overrides))
        return resolve_composed(hydra.compose(config_name, overrides), overrides)


def compose_unresolved(
    overrides: Sequence[str], folders: Sequence[Path], name: str, *, generates: bool = False
) -> LoadedConfig:
    """Composes for the Python API, with the defaults that its further arguments may call for."""
    if generates:
        overrides = [*_FOR_GENERATION, *overrides]
    with explained_hydra_errors(), own_hydra(folders):
        overrides = _after_resumed(own := prepared(overrides))
        config, keys = _parse(composed := hydra.compose(name, overrides), overrides)
        for_own_rows, for_scoring = _for_own_rows(composed), {}
        if config.resume and "dataset" in keys:
            scored = hydra.compose(name, _after_resumed(own, evaluates=True))
            for_scoring[_NEW_TOKENS] = OmegaConf.select(scored, _NEW_TOKENS)
    choices = Choices(keys, flatten(asdict(config)), for_own_rows, for_scoring)
    return LoadedConfig.of(config, choices)


def resolve_composed(composed: DictConfig, overrides: Sequence[str]) -> Config:
    """Turns what Hydra has composed from the overrides into a run's Config."""
    return resolve(*_parse(composed, overrides), lambda: _for_own_rows(composed))


def _for_own_rows(composed: DictConfig) -> dict[str, Any]:
    """Returns the values that a built-in task's settings have where other rows take its place."""
    own = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
    OmegaConf.set_readonly(own, False)
    own.dataset.path = PYTHON
    return {key: OmegaConf.select(own, key, throw_on_resolution_failure=False) for key in _OF_TASKS}


def _after_resumed(overrides: list[str], *, evaluates: bool = False) -> list[str]:
    if not (resumed := given_path("resume", overrides)):
        return overrides
    return [*starting_from(starting_settings(resumed), overrides, evaluates=evaluates), *overrides]


def _parse(composed: DictConfig, overrides: Sequence[str]) -> tuple[Config, frozenset[str]]:
    """Returns the checked settings, and the keys that the overrides name."""
    settings: dict[str, Any] = {}
    for key in map(str, composed):
        if key != "hydra":
            value = composed[key]
            plain = not OmegaConf.is_config(value)
            settings[key] = value if plain else OmegaConf.to_container(value, resolve=True)
    given = dict(override.lstrip("+").partition("=")[::2] for override in overrides)
    _check_packages(settings, given)
    if "train.steps" in given and isinstance(settings.get("train"), dict):
        if given.get("train.epochs", "null") != "null":
            raise UsageError("train.epochs stands in place of train.steps. Give one of the two.")
        settings["train"]["epochs"] = None  # It may come from a preset or from a resumed run.
    return parse_config(settings), frozenset(given)


def _check_packages(settings: Mapping[str, Any], given: Mapping[str, str]) -> None:
    """Refuses an experiment file that lacks its header.

    Hydra files a config's settings under the name of its folder, unless its header says not.
    """
    known = {each.name for each in fields(Config)}
    for group in given.keys() & settings.keys() - known:
        if isinstance(settings[group], dict) and not given[group].startswith("{"):
            raise UsageError(
                f"The settings of {group}/{given[group]}.yaml ended up under the key {group}. "
                "Make this the file's first line: # @package _global_"
            )


def starting_from(
    settings: Mapping[str, Any], overrides: Sequence[str], *, evaluates: bool = False
) -> list[str]:
    """Returns overrides by which the settings replace the defaults, but in groups chosen anew.

    A run that `evaluates` on another dataset gets that dataset's limit on new tokens.
    """
    chosen = {override.partition("=")[0] for override in overrides}
    settings = without_overruled_mode(settings)
    saved = {key: value for key, value in settings.items() if key not in {*chosen, "resume"}}
    if "train.staleness" in chosen:
        saved = upgraded_for_staleness(saved)
    if evaluates and "dataset" in chosen:
        saved["sampling"] = {k: v for k, v in saved["sampling"].items() if k != "max_new_tokens"}
    ConfigStore.instance().store("saved", _literal(saved), group="resumed", package="_global_")
    groups = ("algorithm", "backend", "adapter")  # Their options differ in their keys.
    variants = [f"{key}={saved[key]['name']}" for key in groups if key in saved]
    return [*variants, RESUMED]


def _literal(value: Any) -> Any:
    """Escapes interpolations. Saved settings are resolved already, so a `${` in them is text."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_literal, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


@contextmanager
def own_hydra(config_dirs: Sequence[Path] = ()) -> Iterator[None]:
    """Starts a Hydra that also searches `config_dirs`, as `--config-dir` makes it.

    Hydra is a singleton, and the caller may be a Hydra app of the user's own.
    """
    if missing := [folder for folder in config_dirs if not folder.is_dir()]:
        raise UsageError(f"There is no folder of configs at {missing[0]}.")
    theirs = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        # Hydra's public way, hydra.searchpath, does not reach a primary config.
        search_path = create_config_search_path(str(CONF))
        for folder in config_dirs:
            last = SearchPathQuery(provider="schema")
            search_path.prepend("command-line", f"file://{folder.resolve()}", last)
        version.setbase("1.3")
        Hydra.create_main_hydra2("rlexp", search_path)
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
