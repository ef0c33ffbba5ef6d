"""Checks a run's environment before anything loads, and opens it when the run starts."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

from rlexp.agents.host import AgentHost
from rlexp.agents.player import AgentPlayer
from rlexp.chat.encoding import Reader
from rlexp.config.mix import sources_of
from rlexp.config.schema import Config
from rlexp.datasets.items import Item
from rlexp.datasets.tasks.blank import blank_rows
from rlexp.datasets.tools import Tool
from rlexp.episodes.environment import Environment
from rlexp.episodes.host import ToolHost
from rlexp.episodes.player import Player
from rlexp.episodes.spec import EnvironmentSpec
from rlexp.errors import UsageError
from rlexp.plan.evaluation import is_default_task
from rlexp.plan.resume import is_saved_run
from rlexp.rewards.recipe import AUTO, Recipe, read_recipe
from rlexp.usercode.functions import NOTHING, Supplied
from rlexp.usercode.processes import UserProcess


def sets_own_tasks(config: Config, chosen: Collection[str], supplied: Supplied = NOTHING) -> bool:
    """Says whether no rows were named, and a factory makes prompts without any, as in TRL."""
    dataset, environment = config.dataset, config.environment
    if not (environment.factory and is_default_task(dataset, chosen)) or dataset.eval_path:
        return False
    if config.only_evaluates and is_saved_run(config.model.name):  # It has rows of its own.
        return False
    with closing(Environment(EnvironmentSpec.of(environment, supplied))) as opened:
        if read_recipe(dataset, 1).needs_answer and (
            "dataset.reward" in chosen or not opened.inspect(ToolHost.has_reward)
        ):
            return False
        return opened.inspect(partial(ToolHost.makes_prompt, row=next(blank_rows()).columns))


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
                "environment.factory, environment.dialogue or environment.agent."
            )
        sources = (source.dataset for source in sources_of(config.dataset))
        tasks = {each.generate for each in sources if not each.path}
        if "blank" in tasks:
            raise UsageError(
                "dataset=none has no prompts. It is for an environment.factory, dialogue or agent "
                "that makes its own."
            )
        if "lookup" in tasks and config.algorithm.needs.generator:
            raise UsageError(
                "dataset=lookup cannot be solved without its tool. Add environment=lookup."
            )
        return []
    spec = EnvironmentSpec.of(config.environment, supplied)
    if spec.agent:
        process = UserProcess[AgentHost].start("rlexp environment")
        process.load(partial(AgentHost, spec.agent), spec.agent.key)
        process.kill()
        return []
    with closing(Environment(spec)) as environment:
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
    config: Config,
    spec: EnvironmentSpec,
    policy: Reader,
    rewards: Iterable[Recipe],
    device: str = "cpu",
) -> Iterator[Player | AgentPlayer]:
    if spec.agent:
        shares_cores = device == "cpu" and not config.cluster.address
        with closing(AgentPlayer(spec, policy, config, shares_cores=shares_cores)) as player:
            yield player
        return
    recipes = [each for reward in rewards for each in (reward, *reward.mix.values())]
    copies = any(part.code for recipe in recipes for part in recipe.parts)
    with closing(Environment(spec, copies=copies)) as environment:
        turns, chat = config.environment.max_turns, policy.chat
        yield Player(environment, chat, policy.episodes, turns, policy.max_length)
