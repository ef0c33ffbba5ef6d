"""wandb's environment variables, which fill in the logger's settings that were left at null."""

import os
from collections.abc import Mapping
from typing import Any

_SYNONYMS = {"dryrun": "offline", "run": "online"}
_SENDING_LESS = {"online": ("offline", "disabled"), "offline": ("disabled",)}


def is_under_agent() -> bool:
    """Says whether `wandb agent` has started this process."""
    return bool(os.environ.get("WANDB_SWEEP_ID"))


def leave_agent() -> bool:
    """Keeps several runs from merging into an agent's one. Says whether there was an agent."""
    was_under_agent = is_under_agent()
    for name in ("WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH") if was_under_agent else ():
        os.environ.pop(name, None)
    return was_under_agent


def mode_from_environment() -> str | None:
    """Returns WANDB_MODE. An agent's run is online without it, as its sweep awaits the metric."""
    mode = os.environ.get("WANDB_MODE") or ("online" if is_under_agent() else None)
    return mode and _SYNONYMS.get(mode, mode)


def with_wandb_variables(logger: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {"mode": "offline", "project": "rlexp"}
    given = {"mode": mode_from_environment(), "project": os.environ.get("WANDB_PROJECT")}
    if logger.get("name") == "wandb":
        defaults |= {key: value for key, value in given.items() if value}
    return {**logger, **{key: v for key, v in defaults.items() if logger.get(key) is None}}


def without_overruled_mode(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a run's saved settings for a resume, in which WANDB_MODE may hold data back.

    It never makes a run upload, since the saved mode may have been the user's own choice.
    """
    logger, mode = saved.get("logger"), mode_from_environment()
    if isinstance(logger, dict) and mode in _SENDING_LESS.get(logger.get("mode", ""), ()):
        return {**saved, "logger": {**logger, "mode": mode}}
    return dict(saved)
