"""The settings that can be paths."""

import re
from pathlib import Path
from typing import Any

from rlexp.config.keys import has_trait
from rlexp.config.schema import Trait

_FILE_OR_MODEL = r"[^\s+*:][^+*:]*\.py(?=:)|(?<=\bmodel:)[^+]+?(?=(?:@[^@/+]*)?\s*(?:\+|$))"


def anchored(settings: dict[str, Any], cwd: str) -> dict[str, Any]:
    """Makes relative paths point where they did for a run that was started in `cwd`."""

    def absolute(match: re.Match[str]) -> str:
        return str(Path(cwd, match[0])) if Path(cwd, match[0]).exists() else match[0]

    for section, values in settings.items():
        for key, value in values.items() if isinstance(values, dict) else ():
            name = f"{section}.{key}"
            if value and has_trait(name, Trait.PATH):
                values[key] = re.sub(".+", absolute, value)
            elif value and name in ("dataset.mix", "eval.benchmarks"):
                values[key] = [anchored({"dataset": dict(each)}, cwd)["dataset"] for each in value]
            elif name == "environment.tools" and isinstance(value, list):
                values[key] = [re.sub(_FILE_OR_MODEL, absolute, each) for each in value]
            elif value and (has_trait(name, Trait.CODE) or name.startswith("algorithm.custom_")):
                values[key] = re.sub(_FILE_OR_MODEL, absolute, value)
    return settings


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())
