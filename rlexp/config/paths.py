"""The settings that can be paths."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlexp.config.keys import has_trait
from rlexp.config.schema import Trait

_FILE_OR_MODEL = r"[^\s+*:][^+*:]*\.py(?=:)|(?<=\bmodel:)[^+]+?(?=(?:@[^@/+]*)?\s*(?:\+|$))"


def anchored(settings: dict[str, Any], cwd: str) -> dict[str, Any]:
    """Makes relative paths point where they did for a run that was started in `cwd`."""
    return with_files_replaced(
        settings, lambda _, path: str(Path(cwd, path)) if os.path.exists(Path(cwd, path)) else path
    )


def with_files_replaced(
    settings: dict[str, Any], change: Callable[[str, str], str]
) -> dict[str, Any]:
    """Puts change(key, path) for all that may be a path in nested settings, in place."""

    def changed(key: str, value: Any) -> Any:
        if key in ("dataset.mix", "eval.benchmarks"):
            sources = ({"dataset": dict(each)} for each in value)
            return [with_files_replaced(s, lambda _, p: change(key, p))["dataset"] for s in sources]
        if has_trait(key, Trait.PATH):
            return change(key, value)
        if not (has_trait(key, Trait.CODE) or key.startswith("algorithm.custom_")):
            return value
        if isinstance(value, list):
            return [changed(key, each) for each in value]
        return re.sub(_FILE_OR_MODEL, lambda match: change(key, match[0]), value)

    for section, values in settings.items():
        for name, value in values.items() if isinstance(values, dict) else ():
            values[name] = value and changed(f"{section}.{name}", value)
    return settings


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())
