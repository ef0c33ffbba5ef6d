"""Clients with no model behind them, for testing what an algorithm asks for and in what order."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from rlexp.algorithms.base import Context
from rlexp.algorithms.grpo import GRPO
from rlexp.chat.encoding import Problem
from rlexp.datasets.corpus import Tally
from rlexp.datasets.dataset import Dataset
from rlexp.datasets.forms import Item, Prompt
from rlexp.datasets.rows import Row
from rlexp.episodes.sampler import run_episodes
from rlexp.generation.session import Completion
from rlexp.rewards.grader import Grades
from rlexp.rollouts.collector import RolloutCollector
from rlexp.rollouts.supply import RolloutSupply
from rlexp.tracking.step_log import StepLog
from rlexp.training.shares import BatchResult
from tests.ranks import settings


class FakeModel:
    """Is trainer and generator. Every token's log-probability falls by 1 with each update.

    Sample i of a group has i + 1 tokens, and the last sample is truncated.
    """

    def __init__(self):
        self.version, self.calls, self.truncated_error = 0, [], 0

    def play(self, episodes, sampling, at_once):
        return run_episodes(episodes, self, at_once)

    def advance(self, turns, *_):
        def completion(index):
            last = index == max(turn.key[-1] for turn in turns)
            logprobs = (-1.0 - self.version - last * self.truncated_error,) * (index + 1)
            return Completion.of([7] * (index + 1), logprobs, truncated=last, version=self.version)

        return {turn.context: completion(turn.key[-1]) for turn in turns}

    def logprobs(self, batch, distribution):
        self.calls.append(("logprobs", batch))
        return self._scores(batch)

    def train(self, batch, loss, lr):
        self.calls.append(("train", batch))
        result = BatchResult(self._scores(batch), {"loss": self.version, "skipped_updates": 0})
        self.version += 1
        return result

    def _scores(self, batch):
        return np.full(len(batch.ids), -1.0 - self.version, np.float32)


def by_length(row, ids):
    return float(len(ids))


def grpo_step(*overrides, model=None, reward=by_length, functions=None):
    """Runs the first step on rows whose prompts are (0,), (1,) and so on."""
    config, model = settings("algorithm.group_size=3", *overrides), model or FakeModel()
    prompt = Prompt([{"role": "user", "content": "?"}])
    rows = [Problem(Item(Row({"n": n}, "rows", n), prompt), (n,)) for n in range(50)]

    def grade(submissions, *_, **_options):
        rewards = [reward(each.item.row.number, each.ids) for each in submissions]
        return replace(Grades.blank(len(rewards)), rewards=rewards)

    chat = SimpleNamespace(
        vocab_size=9, stop_ids=frozenset(), thought_tags=(), decode=lambda ids: "x" * len(ids)
    )
    chat.banned_ids, chat.pictures = (), None
    chat.parse, chat.read = lambda *_: None, lambda *_: SimpleNamespace(reply="x")
    collector = RolloutCollector(config, chat, model, SimpleNamespace(grade=grade))
    clients = SimpleNamespace(trainer=model, weight_sync=SimpleNamespace(push=lambda: 0))
    dataset = Dataset(rows, [], Tally(), config.train.batch_size, None)
    supply = RolloutSupply(config, dataset, clients, collector)
    context = Context(
        config, dataset, clients, None, range(1, 2), collector, functions or {}, supply
    )
    GRPO(context).step(1, 0.1, log := StepLog())
    return model, log
