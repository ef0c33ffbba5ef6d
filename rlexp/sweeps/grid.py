"""Expands a sweep's overrides into its jobs, as Hydra's basic sweeper will."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf, read_write

from rlexp.config.keys import flatten
from rlexp.config.limits import MAX_JOBS
from rlexp.errors import UsageError

_MOST_COMPOSED = 32


def given_overrides(hydra_settings: Mapping[str, Any]) -> list[str]:
    """Returns a sweep file's parameters, and then the command line's overrides."""
    parameters = hydra_settings["sweeper"].get("params") or {}
    listed = [f"{key}={value}" for key, value in parameters.items()]
    return listed + hydra_settings["overrides"]["task"]


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


def grid_axes(overrides: Sequence[str]) -> dict[str, list[str]]:
    """Returns the overrides that each key takes in turn. A key that is not swept has one."""
    axes = {}
    for key, override in _parsed(overrides).items():
        if override.is_interval_sweep():
            raise UsageError(
                f"{override.input_line} is an interval, and a grid needs a list of values. To "
                "search it, pip install hydra-optuna-sweeper, and start a sweep with "
                "hydra/sweeper=optuna."
            )
        axes[key] = _values(key, override)
    if math.prod(map(len, axes.values())) > MAX_JOBS:
        keys = " x ".join(key for key, values in axes.items() if len(values) > 1)
        raise UsageError(f"The sweep over {keys} has more than {MAX_JOBS:,} jobs, the limit.")
    return axes


def grid(overrides: Sequence[str]) -> list[list[str]]:
    """Returns each job's overrides, in the order in which the jobs run."""
    return [list(job) for job in itertools.product(*grid_axes(overrides).values())]


class Composer:
    """Composes a grid's jobs. Hydra reads every file anew for each, which takes 0.1 seconds.

    So where a job differs from an earlier one only in plain values, those are set in that one's
    config. A result holds until the next call.
    """

    def __init__(self, config: DictConfig) -> None:
        self._config, self._parser = config, OverridesParser.create()
        self._composed: list[tuple[list[str], set[str], DictConfig]] = []  # with its plain keys

    def __call__(self, overrides: list[str]) -> DictConfig:
        for applied, plain, composed in reversed(self._composed):
            changed = [new for old, new in zip(applied, overrides, strict=True) if old != new]
            if all(key_of(each) in plain and _is_scalar(each) for each in changed):
                with read_write(composed):
                    for each in self._parser.parse_overrides(changed):
                        OmegaConf.update(composed, each.key_or_group, each.value())
                applied[:] = overrides
                return composed
        composed = GlobalHydra.instance().config_loader().load_sweep_config(self._config, overrides)
        self._composed.append((list(overrides), _plain_keys(composed, overrides), composed))
        del self._composed[:-_MOST_COMPOSED]
        return composed


def _plain_keys(composed: DictConfig, overrides: Sequence[str]) -> set[str]:
    """Returns the keys whose overrides do nothing but set one value."""
    raw: Any = OmegaConf.to_container(composed, resolve=False)
    own, keys = raw.pop("hydra"), [key_of(each).lstrip("~") for each in overrides]
    if "override" in repr((raw, own["sweep"])):  # Something may be named after them.
        return set()
    plain = flatten(raw).keys() & map(key_of, filter(_is_scalar, overrides))
    alone = (key for key in plain if sum(f"{key}.".startswith(f"{k}.") for k in keys) == 1)
    return set(alone) - own["runtime"]["choices"].keys()


def _is_scalar(override: str) -> bool:
    return bool(re.fullmatch(r"[\w.]+=[\w.+-]+", override))


def example_trial(overrides: Sequence[str]) -> list[str]:
    """Returns the overrides of a trial that a search could draw, for checking it beforehand."""
    trial = []
    for key, override in _parsed(overrides).items():
        if override.is_interval_sweep():
            low, high = override.value().start, override.value().end
            trial.append(f"{key}={type(high)((low + high) / 2)}")
        else:
            trial.append(_values(key, override)[0])
    return trial


def fixed_keys(overrides: Sequence[str]) -> list[str]:
    return [key_of(k) for k, each in _parsed(overrides).items() if not each.is_sweep_override()]


def _parsed(overrides: Sequence[str]) -> dict[str, Any]:
    loader = GlobalHydra.instance().config_loader()  # It expands glob(*).
    parsed = OverridesParser.create(loader).parse_overrides(list(overrides))
    return {override.get_key_element(): override for override in parsed}


def _values(key: str, override: Any) -> list[str]:
    if not override.is_sweep_override():
        return [f"{key}={override.get_value_element_as_str()}"]
    values = itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1)
    if not (listed := [f"{key}={value}" for value in values]):
        raise UsageError(f"{override.input_line} has no values, so the sweep would have no jobs.")
    return listed
