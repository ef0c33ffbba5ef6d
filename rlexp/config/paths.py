"""The settings that can be paths."""

import re
from pathlib import Path
from typing import Any

_KEYS = ("model.name", "algorithm.reference", "dataset.path", "dataset.eval_path", "dataset.reward")


def anchored(settings: dict[str, Any], cwd: str) -> dict[str, Any]:
    """Makes relative paths point where they did for a run that was started in `cwd`."""

    def absolute(match: re.Match[str]) -> str:
        return str(Path(cwd, match[0])) if Path(cwd, match[0]).exists() else match[0]

    for section, key in (name.split(".") for name in _KEYS):
        if value := settings.get(section, {}).get(key):
            pattern = r"[^\s+*:]+\.py(?=:)" if key == "reward" else ".+"
            settings[section][key] = re.sub(pattern, absolute, value)
    return settings


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())
