"""A generated task that cannot be solved without its tool: on which shelf is a thing?"""

import itertools
import zlib
from collections.abc import Iterator

from rlexp.datasets.messages import Conversation
from rlexp.datasets.rows import Row

_COLOURS = "red blue green yellow black white brown pink purple orange grey silver golden"
_THINGS = (
    "kettle lamp chair clock hammer bottle basket pillow ladder mirror candle blanket bucket "
    "helmet jacket pencil wallet camera guitar teapot rope vase bowl spoon drum kite broom towel "
    "brush plate box ball hat scarf radio bell fan flag map torch"
)
_ITEMS = list(map(" ".join, itertools.product(_COLOURS.split(), _THINGS.split())))


def lookup(item: str) -> int:
    """Finds the shelf that an item is on.

    Args:
        item: Its colour and name.
    """
    if item not in _ITEMS:
        raise ValueError(f"There is no {item}.")
    return 10 + zlib.crc32(item.encode()) % 90


def lookup_rows(examples: int = 1) -> Iterator[Row]:
    """Yields prompts with worked examples, from which a model with no tool format can start."""
    worked = [
        message for item in _ITEMS[:: len(_ITEMS) // examples + 1] for message in _solved(item)
    ]
    asked = [item for item in _ITEMS if _question(item) not in worked]
    for number, item in enumerate(asked, start=1):
        columns = {"prompt": [*worked, _question(item)], "answer": str(lookup(item))}
        yield Row(columns, "lookup", number, "row")


def _question(item: str) -> dict[str, str]:
    return {"role": "user", "content": f"Which shelf is the {item} on?"}


def _solved(item: str) -> Conversation:
    call = {"type": "function", "function": {"name": "lookup", "arguments": {"item": item}}}
    return [
        _question(item),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "lookup", "content": str(lookup(item))},
        {"role": "assistant", "content": f"It is on shelf {lookup(item)}."},
    ]
