"""Generated tasks from reasoning-gym, each with its own verifier."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rlexp.config.schema import DatasetConfig
from rlexp.data.rows import Row
from rlexp.errors import UsageError, did_you_mean, first_line

_DEFAULTS = {"size": 2000, "seed": 0}  # not the run's seed, so that all runs hold out the same rows


@dataclass(frozen=True, repr=False)
class Verifier:
    """Travels with its row to the grading process."""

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
    try:
        task = reasoning_gym.create_dataset(name, **_DEFAULTS | (config.task_args or {}))
    except (TypeError, ValueError, AssertionError) as error:
        raise UsageError(f"dataset.task_args do not suit {name} ({first_line(error)}).") from None
    for number, entry in enumerate(task, start=1):
        columns = {"prompt": entry["question"], "answer": entry["answer"]}
        yield Row(columns | {"verifier": Verifier(task, entry)}, name, number, "row")
