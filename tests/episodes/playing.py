"""Plays episodes: with turns from a script, or with a real generator and no environment."""

import json
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from rlexp.datasets.items import Item, Prompt
from rlexp.datasets.rows import Row
from rlexp.episodes.host import ToolHost
from rlexp.episodes.sampler import run_episodes
from rlexp.episodes.spec import EnvironmentSpec
from rlexp.episodes.trajectory import ModelCall, Trajectory, as_batch
from rlexp.generation.session import Completion, TurnRequest
from rlexp.plan.environments import open_environment
from rlexp.plan.rows import reward_recipe
from rlexp.rewards.calling import Submission
from rlexp.rewards.grader import start_grader
from rlexp.types import Sampling
from tests.ranks import settings

AGENTS = Path(__file__).parents[1] / "fixtures/agents.py"
QUESTION = [{"role": "user", "content": "Count."}]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def tools(*names):
    return f"environment.tools=[{','.join(f'{AGENTS}:{name}' for name in names)}]"


class Scripted:
    """Has episode i say the texts of `scripts[i]` in turn, each with an end token."""

    def __init__(self, tokenizer, scripts):
        self._tokenizer, self._scripts = tokenizer, [iter(each) for each in scripts]

    def advance(self, turns, ended, passes):
        return {turn.context: self._say(turn) for turn in turns}

    def _say(self, turn):
        whole = self._tokenizer.encode(next(self._scripts[turn.context]) + "<|im_end|>")
        ids = tuple(whole[: turn.max_tokens])
        return Completion.of(ids, [-1.0] * len(ids), truncated=len(ids) < len(whole), version=0)


@contextmanager
def scripted_stage(reader, *overrides):
    """Yields a function that plays scripts, and returns their episodes."""
    config = settings(*overrides)
    spec, reward = EnvironmentSpec.of(config.environment), reward_recipe(config)
    with open_environment(config, spec, reader, filter(None, [reward])) as env:
        prompt = Prompt(QUESTION, True, tools=env.environment.inspect(ToolHost.describe).schemas)

        def play(*scripts, limit=2000, **columns):
            ids, _ = env.format.prompt(prompt)
            row = Row({"prompt": QUESTION} | columns, "rows", 1)
            episode = partial(env.play, row, prompt, ids, limit)
            episodes = [((0, index), episode) for index in range(len(scripts))]
            return run_episodes(episodes, Scripted(reader.chat.tokenizer, scripts), env.at_once)

        yield play


def interleaved(rig, prompts, distribution, samples=3, size=6):
    """Plays three turns each. The episodes pause for different times, so they pass each other."""
    groups = [[Trajectory() for _ in range(samples)] for _ in prompts]
    episodes, tick = [episode for group in groups for episode in group], 0
    contexts = [prompt for prompt in prompts for _ in range(samples)]
    added = list(contexts)

    def request(number):
        turn = len(episodes[number].calls)
        key = (0, *divmod(number, samples), turn)
        return TurnRequest(number, contexts[number], key, size - number % 3, turn == 2)

    due = dict.fromkeys(range(len(episodes)), 0)
    with rig.clients.generator.session(Sampling(distribution, 6 * size, frozenset({0}))) as session:
        while any(len(episode.turns) < 3 for episode in episodes):
            ready = [number for number, when in due.items() if when == tick]
            finished, tick = session.advance(list(map(request, ready)), (), 2), tick + 1
            for number, turn in finished.items():
                episodes[number].calls.append(ModelCall(added[number], turn))
                if len(episodes[number].turns) < 3:
                    added[number] = tuple(range(10, 12 + number % 4))
                    contexts[number] += (*turn.ids.tolist(), *added[number])
                    due[number] = tick + number * 5 % 4
    return as_batch(groups)


def grade(episodes, reward):
    batch = [
        Submission(
            Item(Row({}, "rows", 1), e.prompt),
            "",
            e.trajectory.ids,
            None,
            e.messages,
            e.final_state,
        )
        for e in episodes
    ]
    with start_grader(reward_recipe(settings(f"dataset.reward={AGENTS}:{reward}")), 1) as grader:
        return grader.grade(batch, 0)
