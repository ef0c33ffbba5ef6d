"""The NCCL variables of every rank, trainer and generator alike: set here, and compared here."""

import ctypes
import itertools
import os
from collections.abc import Mapping

from rlexp.errors import RunError

# If one end of a link has it on and the other off, NCCL fails while it sets up P2P.
_DEFAULTS = {"NCCL_CUMEM_ENABLE": "1"}
# These describe one machine or its logging, or are read by torch and not by NCCL.
_MAY_DIFFER = (
    "NCCL_SOCKET_IFNAME",
    "NCCL_IB_HCA",
    "NCCL_IB_GID_INDEX",
    "NCCL_HOSTID",
    "NCCL_TOPO_",
    "NCCL_DEBUG",
    "NCCL_ASYNC_ERROR_HANDLING",
)


def chosen_variables() -> dict[str, str]:
    """Returns the NCCL variables that were set where rlexp started, to send to every rank."""
    return {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}


def apply_variables(chosen: Mapping[str, str]) -> None:
    """Sets a rank's NCCL variables, before NCCL starts.

    The user's chosen values override the node's, except for those in `_MAY_DIFFER`. The node's
    values override rlexp's defaults.
    """
    for name, value in (_DEFAULTS | dict(chosen)).items():
        if name not in os.environ or (name in chosen and not name.startswith(_MAY_DIFFER)):
            os.environ[name] = value


def seen_variables() -> dict[str, str]:
    """Reads the NCCL variables from libc, since os.environ misses what extensions have set."""
    table = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    entries = itertools.takewhile(bool, (table[index] for index in itertools.count()))
    pairs = (os.fsdecode(entry).partition("=")[::2] for entry in entries)
    return {n: v for n, v in pairs if n.startswith("NCCL_") and not n.startswith(_MAY_DIFFER)}


def check_agreement(seen: Mapping[str, Mapping[str, str]]) -> None:
    """Raises if the ranks' NCCL variables differ. `seen` is keyed by the rank's name."""
    for variable in sorted({name for variables in seen.values() for name in variables}):
        holders: dict[str | None, list[str]] = {}
        for rank, variables in seen.items():
            holders.setdefault(variables.get(variable), []).append(rank)
        if len(holders) > 1:
            sides = [
                f"{'unset' if value is None else repr(value)} on {', '.join(ranks)}"
                for value, ranks in holders.items()
            ]
            raise RunError(
                f"{variable} is {', but '.join(sides)}. NCCL can hang or fail when the ends of a "
                "link differ. Set it where you start rlexp, and it is the same on every rank."
            )


def nccl_advice(message: str) -> str | None:
    """Returns the cause and the cure of an NCCL failure that is the machine's, if it is one."""
    cure = "Set NCCL_NVLS_ENABLE=0 where you start rlexp, or restart NVIDIA's Fabric Manager."
    if "NVLink SHARP" in message or "transport/nvls" in message:
        return f"NCCL could not set up NVLink SHARP (NVLS) on this machine's switches. {cure}"
    if "NCCL error: unhandled cuda error" in message:  # vLLM passes on no more than this.
        return f"NCCL_DEBUG=WARN shows the cause. A common one is NVLink SHARP (NVLS). {cure}"
    return None
