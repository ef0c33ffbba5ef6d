"""Checks a run's environment before anything loads, and opens it when the run starts."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from rlexp.chat.encoding import Reader
from rlexp.config.mix import sources_of
from rlexp.config.schema import Config
from rlexp.datasets.items import Item
from rlexp.datasets.tools import Tool
from rlexp.episodes.environment import Environment
from rlexp.episodes.host import ToolHost
from rlexp.episodes.player import Player
from rlexp.episodes.spec import EnvironmentSpec
from rlexp.errors import UsageError
from rlexp.rewards.recipe import AUTO, Recipe
from rlexp.usercode.functions import NOTHING, Supplied


def with_own_reward(
    config: Config, chosen: Collection[str], supplied: Supplied = NOTHING
) -> Config:
    """Leaves out the default reward where the environment gives one. `chosen` are the keys set."""
    is_preset = config.dataset.reward == "number" and not {"dataset.reward", "resumed"} & {*chosen}
    if not ((is_preset or config.dataset.reward == AUTO) and config.environment.has_class):
        return config
    with closing(Environment(EnvironmentSpec.of(config.environment, supplied))) as environment:
        if not environment.inspect(ToolHost.has_reward):
            return config
    return replace(config, dataset=replace(config.dataset, reward=None))


def tool_schemas(config: Config, supplied: Supplied, *, needs_reward: bool = True) -> list[Tool]:
    """Loads the environment in a process of its own, so that a broken one fails early."""
    if not config.environment.is_used:
        if (config.environment.max_turns or 1) > 1:  # Only now is it known that no tools= came.
            raise UsageError(
                "environment.max_turns needs something that answers a turn: environment.tools, "
                "environment.factory or environment.dialogue."
            )
        sources = (source.dataset for source in sources_of(config.dataset))
        is_lookup = any(each.generate == "lookup" and not each.path for each in sources)
        if is_lookup and config.algorithm.needs.generator:
            raise UsageError(
                "dataset=lookup cannot be solved without its tool. Add environment=lookup."
            )
        return []
    with closing(Environment(EnvironmentSpec.of(config.environment, supplied))) as environment:
        description = environment.inspect(ToolHost.describe)
    has_reward = all(source.dataset.reward for source in sources_of(config.dataset))
    if (
        needs_reward
        and config.algorithm.needs.reward
        and not (has_reward or description.has_reward)
    ):
        raise UsageError(
            f"algorithm={config.algorithm.name} needs a reward. dataset.reward is null, and the "
            "environment has no get_reward()."
        )
    return description.schemas


def with_tools(item: Item, schemas: list[Tool]) -> Item:
    """Offers the model the tools that can be run, in place of any that the row lists."""
    unused = item.unused
    if item.prompt.tools and list(item.prompt.tools) != schemas:
        unused += tuple(name for name in ("tools", "functions") if name in item.row.columns)
    return replace(
        item, prompt=replace(item.prompt, tools=schemas, has_environment=True), unused=unused
    )


@contextmanager
def open_environment(
    config: Config, spec: EnvironmentSpec, policy: Reader, rewards: Iterable[Recipe]
) -> Iterator[Player]:
    recipes = [each for reward in rewards for each in (reward, *reward.mix.values())]
    copies = any(part.code for recipe in recipes for part in recipe.parts)
    with closing(Environment(spec, copies=copies)) as environment:
        turns, chat = config.environment.max_turns, policy.chat
        yield Player(environment, chat, policy.episodes, turns, policy.max_length)
