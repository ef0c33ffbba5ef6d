"""Post-training experiments whose result does not depend on the parallel layout.

The names in `__all__` are the Python API, which docs/python.md describes.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rlexp.errors import RunError, UsageError

__all__ = [
    "Config",
    "RunError",
    "RunResult",
    "UsageError",
    "compare",
    "evaluate",
    "export_model",
    "generate",
    "load_config",
    "train",
]

if TYPE_CHECKING:
    from rlexp.api import RunResult, compare, evaluate, export_model, generate, load_config, train
    from rlexp.config.schema import Config
else:

    def __getattr__(name: str) -> Any:
        """Imports the API on first use, since every rank and grading process imports rlexp."""
        if name not in __all__:
            raise AttributeError(f"module 'rlexp' has no attribute {name!r}")
        return getattr(importlib.import_module("rlexp.api"), name)

    def __dir__() -> list[str]:
        return __all__
