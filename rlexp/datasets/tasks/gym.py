"""Generated tasks from reasoning-gym, each with its own verifier."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from rlexp.config.schema import DatasetConfig
from rlexp.datasets.rows import Row
from rlexp.datasets.tasks import gym_answers
from rlexp.errors import UsageError, did_you_mean, first_line

_DEFAULTS = {"size": 2000, "seed": 0}  # not the run's seed, so that all runs hold out the same rows


@dataclass(frozen=True)
class _Task:
    """A task that each process rebuilds, since some cannot be pickled and others are large."""

    name: str
    options: str  # as JSON

    def score_answer(self, answer: str, entry: dict[str, Any]) -> float:
        name = entry.get("metadata", {}).get("source_dataset", self.name)
        return gym_answers.score(_create(self.name, self.options), name, answer, entry)


@cache
def _create(name: str, options: str) -> Any:
    import reasoning_gym

    arguments = json.loads(options)
    if name == "composite":
        listed = ({"weight": 1, "config": {}} | each for each in arguments.get("datasets", ()))
        arguments["datasets"] = [reasoning_gym.composite.DatasetSpec(**each) for each in listed]
    return reasoning_gym.create_dataset(name, **arguments)


@dataclass(frozen=True, repr=False)
class Verifier:
    """Scores a completion for one entry. It is sent to the grading process with its row."""

    task: Any
    entry: dict[str, Any]

    def __call__(self, completion: str) -> float:
        tagged = re.findall(r"<answer>(.*?)</answer>", completion, re.DOTALL)
        answer = tagged[-1] if tagged else completion.strip().rpartition("\n")[2]
        return float(self.task.score_answer(answer.strip(), self.entry))


def gym_rows(config: DatasetConfig) -> Iterator[Row]:
    try:
        import reasoning_gym  # an extra, and slow to import
    except ImportError:
        raise UsageError("This dataset needs an extra. In a clone: pip install '.[gym]'") from None
    name, known = config.task or "", reasoning_gym.factory.DATASETS
    if name not in known:
        hint = did_you_mean(name, known) or f" There are: {', '.join(sorted(known))}."
        raise UsageError(f"reasoning-gym has no dataset.task={name}.{hint}")
    task = _Task(name, json.dumps(_DEFAULTS | (config.task_args or {})))
    try:
        entries = _create(task.name, task.options)
    except (TypeError, ValueError, AssertionError) as error:
        raise UsageError(f"dataset.task_args do not suit {name} ({first_line(error)}).") from None
    for number, entry in enumerate(entries, start=1):
        columns = {"prompt": entry["question"], "answer": entry["answer"]}
        yield Row(columns | {"verifier": Verifier(task, entry)}, name, number, "row")
