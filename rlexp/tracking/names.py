"""Names runs by what differs between them."""

from collections import Counter
from collections.abc import Mapping, Sequence


def distinguishing_names(overrides: Sequence[Sequence[str]]) -> list[str]:
    """Returns a unique name for each run, such as `tp_size=2 seed=1`, from its overrides."""
    names = [label(settings) for settings in varied_settings(overrides)]
    repeats = Counter(names)
    return [
        name if name and repeats[name] == 1 else f"{name} #{index}".lstrip()
        for index, name in enumerate(names)
    ]


def varied_settings(overrides: Sequence[Sequence[str]]) -> list[dict[str, str]]:
    """Returns, for each run, the settings that are not the same in all."""
    runs = [dict(_split(override) for override in run) for run in overrides]
    keys = dict.fromkeys(key for run in runs for key in run)
    varied = [key for key in keys if len({run.get(key) for run in runs}) > 1]
    return [{key: run[key] for key in varied if key in run} for run in runs]


def label(settings: Mapping[str, str]) -> str:
    endings = Counter(key.rpartition(".")[2] for key in settings)

    def short(key: str) -> str:
        ending = key.rpartition(".")[2]
        return key if endings[ending] > 1 or ending in ("name", "path", "dtype") else ending

    return " ".join(f"{short(key)}={value}" for key, value in settings.items())


def _split(override: str) -> tuple[str, str]:
    key, _, value = override.lstrip("+").partition("=")
    return key, value
