"""Plays episodes: with turns from a script, or with a real generator and no environment."""

import json
from contextlib import contextmanager
from pathlib import Path

from rlexp.datasets.items import Item, Prompt
from rlexp.datasets.rows import Row
from rlexp.episodes.episode import Episode, SampledTurn, as_batch
from rlexp.episodes.host import ToolHost
from rlexp.episodes.player import Player
from rlexp.episodes.spec import EnvironmentSpec
from rlexp.plan.environments import open_environment
from rlexp.plan.rows import reward_recipe
from rlexp.rewards.calling import Submission
from rlexp.rewards.grader import start_grader
from rlexp.types import Completion, Sampling, TurnRequest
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
        return {turn.episode: self._say(turn) for turn in turns}

    def _say(self, turn):
        whole = self._tokenizer.encode(next(self._scripts[turn.episode]) + "<|im_end|>")
        ids = tuple(whole[: turn.max_tokens])
        return SampledTurn.of(Completion(ids, (-1.0,) * len(ids), None, len(ids) < len(whole), 0))


@contextmanager
def scripted_stage(reader, *overrides):
    """Yields a function that plays scripts, and returns their episodes."""
    config = settings(*overrides)
    spec, reward = EnvironmentSpec.of(config.environment), reward_recipe(config)
    with open_environment(config, spec, reader, reward) as env:
        prompt = Prompt(QUESTION, True, tools=env.environment.inspect(ToolHost.describe).schemas)

        def play(*scripts, limit=2000, **columns):
            ids, _ = env.format.prompt(prompt)
            episodes = [Episode(prompt, ids, (0, index)) for index in range(len(scripts))]
            rows = [Row({"prompt": QUESTION} | columns, "rows", 1)] * len(scripts)
            Player(limit, env).play(episodes, rows, Scripted(reader.chat.tokenizer, scripts))
            return episodes

        yield play


def interleaved(rig, prompts, distribution, samples=3, size=6):
    """Plays three turns each. The episodes pause for different times, so they pass each other."""
    groups = [
        [Episode(Prompt([]), prompt, (0, index, sample)) for sample in range(samples)]
        for index, prompt in enumerate(prompts)
    ]
    episodes, tick = [episode for group in groups for episode in group], 0

    def request(number):
        episode = episodes[number]
        ids = episode.prompt_ids + (tuple(episode.ids.tolist()) if episode.turns else ())
        turn = len(episode.turns)
        return TurnRequest(number, ids, (*episode.key, turn), size - number % 3, turn == 2)

    due = dict.fromkeys(range(len(episodes)), 0)
    with rig.clients.generator.session(Sampling(distribution, 6 * size, frozenset({0}))) as session:
        while any(len(episode.turns) < 3 for episode in episodes):
            ready = [number for number, when in due.items() if when == tick]
            finished, tick = session.advance(list(map(request, ready)), (), 2), tick + 1
            for number, turn in finished.items():
                episodes[number].turns.append(turn)
                if len(episodes[number].turns) < 3:
                    episodes[number].observations.append(tuple(range(10, 12 + number % 4)))
                    due[number] = tick + number * 5 % 4
    return as_batch(groups)


def grade(episodes, reward):
    batch = [
        Submission(Item(Row({}, "rows", 1), e.prompt), "", e.ids, None, e.messages, e.final_state)
        for e in episodes
    ]
    with start_grader(reward_recipe(settings(f"dataset.reward={AGENTS}:{reward}")), 1) as grader:
        return grader.grade(batch, 0)
