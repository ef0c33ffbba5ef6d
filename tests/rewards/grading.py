"""Starts a grader, and gives it texts."""

from contextlib import contextmanager
from pathlib import Path

from rlexp.datasets.forms import Forms
from rlexp.datasets.rows import Row
from rlexp.plan.rows import reward_recipe
from rlexp.rewards.calling import Submission
from rlexp.rewards.grader import start_grader
from tests.ranks import settings

FILE = Path(__file__).parents[1] / "fixtures" / "rewards.py"


@contextmanager
def grading(reward, *overrides, **columns):
    config = settings(f"dataset.reward='{reward}'", *overrides)
    row = Row({"prompt": "Q", "answer": "7"} | columns, "rows.jsonl", 3)
    item = Forms(config.dataset).problem(row, needs_answer=True)
    with start_grader(reward_recipe(config), steps=9) as grader:
        yield lambda texts, *sizes, step=100: grader.grade(
            [Submission(item, text, (1,) * len(text)) for text in texts], step, *sizes
        )


def grade(reward, texts, *overrides, per_call=None, group=1, **columns):
    with grading(reward, *overrides, **columns) as grade_texts:
        return grade_texts(texts, per_call, group)
