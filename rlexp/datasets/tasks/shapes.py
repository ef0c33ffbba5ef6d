"""A generated task that cannot be solved without looking: how many of the shapes are red?"""

import random
from collections.abc import Iterator

from rlexp.datasets.rows import Row
from rlexp.files.pictures import Picture

_QUESTION = "How many red shapes are there?"
_ROWS, _MOST_RED, _MOST_OTHERS = 640, 4, 3
_GRID, _CELL, _RADIUS, _JITTER = 3, 48, 15, 5  # The last three are in pixels.
_RED, _OTHERS = "#dc2828", ("#2850dc", "#1ea03c")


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


def _drawn(colours: list[str], rng: random.Random) -> Picture:
    """Draws a circle or a square of each colour, in cells of their own."""
    from PIL import Image, ImageDraw

    pen = ImageDraw.Draw(image := Image.new("RGB", (_GRID * _CELL,) * 2, "white"))
    for colour, cell in zip(colours, rng.sample(range(_GRID**2), len(colours)), strict=True):
        x, y = (
            _CELL * at + _CELL // 2 + rng.randint(-_JITTER, _JITTER) for at in divmod(cell, _GRID)
        )
        draw = rng.choice((pen.ellipse, pen.rectangle))
        draw((x - _RADIUS, y - _RADIUS, x + _RADIUS, y + _RADIUS), colour)
    return Picture.of_image(image)
