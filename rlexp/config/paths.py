"""The settings that can be paths."""

import re
from pathlib import Path
from typing import Any

PATH_KEYS = (
    "model.name",
    "model.tokenizer",
    "model.chat_template",
    "adapter.path",
    "algorithm.reference",
    "algorithm.teacher",
    "dataset.path",
    "dataset.eval_path",
)
CODE_KEYS = (
    *("dataset.reward", "algorithm.custom_loss", "algorithm.custom_advantages"),
    *("environment.tools", "environment.factory", "environment.dialogue"),
)
_FILE_OR_MODEL = r"[^\s+*:][^+*:]*\.py(?=:)|(?<=\bmodel:)[^+]+?(?=(?:@[^@/+]*)?\s*(?:\+|$))"


def anchored(settings: dict[str, Any], cwd: str) -> dict[str, Any]:
    """Makes relative paths point where they did for a run that was started in `cwd`."""

    def absolute(match: re.Match[str]) -> str:
        return str(Path(cwd, match[0])) if Path(cwd, match[0]).exists() else match[0]

    for section, values in settings.items():
        for key, value in values.items() if isinstance(values, dict) else ():
            name = f"{section}.{key}"
            if value and name in PATH_KEYS:
                values[key] = re.sub(".+", absolute, value)
            elif value and name == "dataset.mix":
                values[key] = [anchored({"dataset": dict(each)}, cwd)["dataset"] for each in value]
            elif name == "environment.tools" and isinstance(value, list):
                values[key] = [re.sub(_FILE_OR_MODEL, absolute, each) for each in value]
            elif value and (name in CODE_KEYS or name.startswith("algorithm.custom_")):
                values[key] = re.sub(_FILE_OR_MODEL, absolute, value)
    return settings


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())
