"""The variables that a rank takes over from the process that started the run."""

import os
from collections.abc import Mapping

from rlexp.parallel.nccl_environment import chosen_variables

_PREFIXES = ("HF_", "HUGGING_FACE_", "VLLM_")
# Names that end so are paths on one machine, so a node's own value stands.
_NODES_OWN = ("_HOME", "_CACHE", "_ROOT", "_PATH", "_DIR")
_NEVER = ("VLLM_HOST_IP",)


class Variables(dict[str, str]):
    """Environment variables that print only their names, since they may hold a token."""

    def __repr__(self) -> str:
        return f"Variables({', '.join(self)})"


def drivers_variables() -> Variables:
    """Returns what to send to every rank. On a joined cluster, ranks inherit none of it."""
    own = {n: v for n, v in os.environ.items() if n.startswith(_PREFIXES) and n not in _NEVER}
    return Variables(own | chosen_variables())


def adopt(variables: Mapping[str, str]) -> None:
    """Sets all but the NCCL variables. Their libraries read them once, as they are imported."""
    for name, value in variables.items():
        if name.startswith(_PREFIXES) and not (name.endswith(_NODES_OWN) and name in os.environ):
            os.environ[name] = value
