"""Seeds the random generators of the user's code.

Forked processes start with copies of each one, so every episode would draw the same numbers.
"""

import gc
import random
import sys
import zlib
from typing import Any

from rlexp.types import Key


class Generators:
    """The global generators, and those that were made by the time of `collect`."""

    def __init__(self) -> None:
        self._found: dict[int, tuple[Any, float]] = {}  # each with a draw that tells it from others
        self.collect()

    def collect(self) -> None:
        numpy = sys.modules.get("numpy.random")
        kinds = (random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ()))
        for each in gc.get_objects():
            if issubclass(type(each), kinds) and id(each) not in self._found:
                self._found[id(each)] = each, each.random()

    def seed(self, key: Key) -> None:
        for generator, draw in self._found.values():
            seed = _seed((key, draw))
            if bits := getattr(generator, "bit_generator", None):
                bits.state = type(bits)(seed).state
            else:
                generator.seed(seed)
        random.seed(seed := _seed(key))
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(seed)


def _seed(value: object) -> int:
    return zlib.crc32(repr(value).encode())
