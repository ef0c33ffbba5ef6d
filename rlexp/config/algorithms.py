"""Finds each algorithm's settings. The algorithms are plug-ins, so no list of them is kept."""

import importlib
import pkgutil
from typing import Any, get_args, get_type_hints

_PACKAGE = "rlexp.algorithms"


def settings_types() -> dict[str, Any]:
    """Maps each `algorithm.name` to its class of settings, whose `name` field lists it."""
    found: dict[str, Any] = {}
    for entry in pkgutil.iter_modules(importlib.import_module(_PACKAGE).__path__):
        for thing in vars(importlib.import_module(f"{_PACKAGE}.{entry.name}")).values():
            if isinstance(thing, type) and (settings := vars(thing).get("settings_type")):
                if not (names := get_args(get_type_hints(settings)["name"])):
                    raise TypeError(f'{settings.__name__} needs a field `name: Literal["..."]`.')
                found |= dict.fromkeys(names, settings)
    return found
