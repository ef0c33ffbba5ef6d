"""Names runs by what differs between them."""

from collections import Counter
from collections.abc import Sequence


def distinguishing_names(overrides: Sequence[Sequence[str]]) -> list[str]:
    """From each run's KEY=VALUE overrides: `tp_size=2 seed=1`. No two names are the same."""
    runs = [dict(_split(override) for override in run) for run in overrides]
    keys = dict.fromkeys(key for run in runs for key in run)
    varied = [key for key in keys if len({run.get(key) for run in runs}) > 1]
    endings = Counter(key.rpartition(".")[2] for key in varied)

    def short(key: str) -> str:
        ending = key.rpartition(".")[2]
        return key if endings[ending] > 1 or ending in ("name", "path") else ending

    names = [" ".join(f"{short(key)}={run[key]}" for key in varied if key in run) for run in runs]
    repeats = Counter(names)
    return [
        name if name and repeats[name] == 1 else f"{name} #{index}".lstrip()
        for index, name in enumerate(names)
    ]


def _split(override: str) -> tuple[str, str]:
    key, _, value = override.lstrip("+").partition("=")
    return key, value
