"""Makes it quicker to import torch and transformers, and to read a large dataset."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_OBJECTS = 100_000


@contextmanager
def paused_gc() -> Iterator[None]:
    """Disables garbage collection during heavy imports, where it takes a quarter of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # Once old, the new objects are spared two collections. Counting frozen ones is slow.
        if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
