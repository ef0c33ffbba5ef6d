"""Makes it quicker to import torch and transformers, and to read a large dataset."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused_gc() -> Iterator[None]:
    """Disables garbage collection during heavy imports, where it takes a quarter of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # Once old, the new objects are spared two collections.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
