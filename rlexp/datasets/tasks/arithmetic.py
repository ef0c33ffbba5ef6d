"""A generated task that a 135M model learns in minutes on a CPU."""

import itertools
import operator
from collections.abc import Iterator

from rlexp.datasets.rows import Row

_OPERATIONS = {"+": operator.add, "-": operator.sub}
_OPERANDS = range(1, 21)
_MISSES = (1, -1, 2, -2, 10)


def arithmetic_rows() -> Iterator[Row]:
    questions = itertools.product(_OPERATIONS.items(), _OPERANDS, _OPERANDS)
    for number, ((symbol, operation), a, b) in enumerate(questions, start=1):
        answer = operation(a, b)
        right, wrong = (f"{a} {symbol} {b} = {answer + miss}" for miss in (0, _MISSES[(a + b) % 5]))
        columns = {
            "prompt": f"What is {a} {symbol} {b}?",
            "answer": str(answer),
            "completion": right,
            "chosen": right,
            "rejected": wrong,
        }
        yield Row(columns, "arithmetic", number, "row")
