"""Expands a sweep's overrides into its jobs, as Hydra's basic sweeper will."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser

from rlexp.config.limits import MAX_JOBS
from rlexp.errors import UsageError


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
