"""A generated task that cannot be solved without looking: how many of the shapes are red?"""

import random
from collections.abc import Iterator

import numpy as np

from rlexp.datasets.rows import Row
from rlexp.files.pictures import Picture

Colour = tuple[int, int, int]

_QUESTION = "How many red shapes are there?"
_ROWS, _MOST_RED, _MOST_OTHERS = 640, 4, 3
_GRID, _CELL, _RADIUS, _JITTER = 3, 48, 15, 5  # The last three are in pixels.
_RED, _OTHERS = (220, 40, 40), ((40, 80, 220), (30, 160, 60))


def shapes_rows(count: int = _ROWS) -> Iterator[Row]:
    """Every row asks the same, and each answer is as common as any other."""
    for number in range(1, count + 1):
        rng, red = random.Random(number), 1 + number % _MOST_RED
        others = rng.choices(_OTHERS, k=rng.randint(1, _MOST_OTHERS))
        columns = {
            "prompt": _QUESTION,
            "image": _drawn([_RED] * red + others, rng),
            "answer": str(red),
            "completion": str(red),
            "chosen": str(red),
            "rejected": str(red + len(others)),
        }
        yield Row(columns, "shapes", number, "row")


def _drawn(colours: list[Colour], rng: random.Random) -> Picture:
    """Draws a circle or a square of each colour, in cells of their own.

    It sets the pixels itself, so that the rows are the same under any release of PIL.
    """
    from PIL import Image

    pixels = np.full((_GRID * _CELL, _GRID * _CELL, 3), 255, np.uint8)
    across, down = np.ogrid[-_RADIUS : _RADIUS + 1, -_RADIUS : _RADIUS + 1]
    circle = across**2 + down**2 <= _RADIUS * (_RADIUS + 1)
    for colour, cell in zip(colours, rng.sample(range(_GRID**2), len(colours)), strict=True):
        x, y = (
            _CELL * at + _CELL // 2 + rng.randint(-_JITTER, _JITTER) for at in divmod(cell, _GRID)
        )
        box = pixels[y - _RADIUS : y + _RADIUS + 1, x - _RADIUS : x + _RADIUS + 1]
        box[rng.choice((circle, ...))] = colour
    return Picture.of_image(Image.fromarray(pixels))
