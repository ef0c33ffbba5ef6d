"""Settles the defaults that depend on what the user chose. After that, a Config is only values.

The command line does so as it composes. The Python API does so in `train` or `evaluate`, since
their arguments have a say, and until then a `LoadedConfig` remembers the choices.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import InitVar, asdict, dataclass, field, fields
from typing import Any

from rlexp import console
from rlexp.config.keys import flatten
from rlexp.config.parse import with_settings
from rlexp.config.schema import Config
from rlexp.plan.copied_run import check_trusted
from rlexp.plan.environments import sets_own_tasks, with_own_reward
from rlexp.plan.evaluation import for_evaluation
from rlexp.usercode.functions import NOTHING, Supplied


@dataclass(frozen=True)
class Choices:
    """What `load_config` was asked for. Settings are given by their dotted keys."""

    keys: frozenset[str]  # the settings and groups that were named
    values: Mapping[str, Any]  # as they were composed
    for_own_rows: Mapping[str, Any]  # the defaults that change where rows replace a built-in task
    for_scoring: Mapping[str, Any] = field(default_factory=dict)  # and where a run is only scored

    def chosen_in(self, config: Config) -> set[str]:
        """Returns the keys that were named, or that `dataclasses.replace` has changed since."""
        now, before = flatten(asdict(config)), self.values
        return {*self.keys, *(key for key in {*now, *before} if now.get(key) != before.get(key))}


@dataclass(frozen=True)
class LoadedConfig(Config):
    """A Config that is not resolved yet. `replace` keeps its choices, and `asdict` omits them."""

    choices: InitVar[Choices | None] = None

    def __post_init__(self, choices: Choices | None) -> None:
        object.__setattr__(self, "choices", choices)

    @classmethod
    def of(cls, config: Config, choices: Choices) -> "LoadedConfig":
        values = {each.name: getattr(config, each.name) for each in fields(config)}
        return cls(**values, choices=choices)


def choices_of(config: Config) -> Choices | None:
    """Returns None for a config that is resolved already."""
    return getattr(config, "choices", None)


def resolve(
    config: Config,
    chosen: Collection[str],
    for_own_rows: Callable[[], Mapping[str, Any]],
    supplied: Supplied = NOTHING,
) -> Config:
    """Returns the settings that the run has. `chosen` are the keys that the user set."""
    check_trusted(config, chosen)
    if sets_own_tasks(config, chosen, supplied):
        console.say("The environment makes its own prompts, so the run has dataset=none.")
        left_open = {key: value for key, value in for_own_rows().items() if key not in chosen}
        config = with_settings(config, left_open | {"dataset.generate": "blank"})
    config = with_own_reward(config, chosen, supplied)
    if config.only_evaluates and "train.steps" in chosen and not config.resume:
        check_trusted(config := for_evaluation(config, chosen), chosen)  # It takes a run's task.
    return config
