"""A limit on how deeply input may nest, far below where Python's recursion gives out."""

from typing import Any

MAX_DEPTH = 50
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep, which is the limit"
_CONTAINERS = (dict, list, tuple)


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [each for each in level if isinstance(each, _CONTAINERS)]
        if not containers:
            return False
        level = [
            x for each in containers for x in (each.values() if isinstance(each, dict) else each)
        ]
    return True
