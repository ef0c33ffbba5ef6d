"""The endpoint with a scripted model behind it, for clients in this process or for whole agents."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import openai

from rlexp import console
from rlexp.agents.calls import Responder, Rules
from rlexp.agents.contexts import as_contexts
from rlexp.datasets.items import Item, Prompt
from rlexp.datasets.rows import Row
from rlexp.endpoint.server import Endpoint
from rlexp.episodes.sampler import result_of, run_episodes
from rlexp.episodes.spec import EnvironmentSpec
from rlexp.generation.session import Completion
from rlexp.generation.token_choice import has_ended
from rlexp.plan.environments import open_environment
from rlexp.types import Distribution, Sampling
from tests.chat import templates
from tests.ranks import settings

FIXTURES = Path(__file__).parents[1] / "fixtures"
PLAYERS = FIXTURES / "players.py"
ASKED = [{"role": "user", "content": "Add."}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "exact": {"type": "boolean"}}}
ADD = {"name": "add", "description": "Adds.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": ADD}]


@cache
def reader_of(template="qwen3", max_length=100_000):
    return templates.reader(templates.tokenizer(template), max_length)


class Model:
    """Says `script(the prompt's text)`, which gives ids, or text that the end token follows."""

    def __init__(self, reader, script):
        self._words, self._script, self.turns = reader.chat.tokenizer, script, []
        self._end = reader.chat.template.ending.token

    def advance(self, turns, ended, passes):
        self.turns += turns
        return {turn.context: self._say(turn) for turn in turns}

    def _say(self, turn):
        said = self._script(self._words.decode(turn.prompt))
        whole = [*self._words.encode(said), self._end] if isinstance(said, str) else list(said)
        ends = (
            n
            for n in range(1, len(whole))
            if has_ended(whole[:n], turn.sampling, lambda: self._words)
        )
        length = next(ends, len(whole))
        ids = whole[: min(length, turn.max_tokens)]
        return Completion.of(ids, [-1.0] * len(ids), truncated=len(ids) < length, version=0)


def in_turn(*texts):
    said = iter(texts)
    return lambda _: next(said)


def sampling_of(reader, limit=2000):
    return Sampling(Distribution(), limit, reader.chat.stop_ids)


@cache
def _client():
    return openai.OpenAI(api_key="none", max_retries=0)  # Loading its certificates is slow.


def converse(script, talk, reader=None, most_calls=100):
    """Runs `talk(client)` against one episode's line. Returns its result, and what was sampled."""
    reader, found = reader or reader_of(), SimpleNamespace()

    def sampling(request):
        return sampling_of(reader, request.max_tokens or 2000)

    async def episode(sampler):
        rules = Rules(reader, Prompt([]), sampling, most_calls, console.Warnings())
        sampler.give_way()
        responder = Responder(rules, sampler)
        while (exchanges := await result_of(line.take(None))) is not None:
            responder.accept(exchanges)
        await responder.finish()
        return [call for call in responder.finished if call.choice.was_delivered]

    with closing(Endpoint("the-model")) as endpoint, ThreadPoolExecutor(1) as thread:
        line, model = endpoint.open(), Model(reader, script)
        talking = thread.submit(talk, _client().copy(base_url=endpoint.url, api_key=line.key))
        talking.add_done_callback(lambda _: line.close())
        (found.calls,) = run_episodes([((0, 0), episode)], model)
        found.result = talking.result()
    found.contexts, found.turns = as_contexts(found.calls, truncated=False), model.turns
    found.prompts = [reader.chat.tokenizer.decode(turn.prompt) for turn in model.turns]
    return found


@contextmanager
def agent_stage(agent, *overrides, reader=None):
    """Yields a function that plays an episode for each row, and returns them."""
    reader, config = reader or reader_of(), settings(f"environment.agent={agent}", *overrides)
    with open_environment(config, EnvironmentSpec.of(config.environment), reader, []) as player:

        def play(script, *rows, group=0):
            items = [
                Item(Row(row, "rows", n), Prompt(ASKED)) for n, row in enumerate(rows or [{}], 1)
            ]
            plays = (partial(player.play, item, sampling_of(reader)) for item in items)
            episodes = [((0, group, number), each) for number, each in enumerate(plays)]
            played = run_episodes(episodes, Model(reader, script), player.at_once)
            player.set_aside()
            return played

        yield play
