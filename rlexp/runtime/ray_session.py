"""Starts a private Ray, or joins a user's cluster. Only this module imports Ray."""

import logging
import os
import secrets
import signal
import site
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from rlexp.errors import UsageError, first_line
from rlexp.process.signals import handling, stops_blocked
from rlexp.runtime.placement import Node
from rlexp.runtime.reaper import reaping

_LOOPBACK_ONLY = (
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # despite its name, "0" means that on Linux too
)


@contextmanager
def local_ray(cpus: int, gpus: int) -> Iterator[tuple[Any, Path]]:
    """Yields a `ray` that listens on loopback and contacts nothing, and a scratch folder."""
    if "ray" in sys.modules and os.environ.get(_LOOPBACK_ONLY) != "0":
        raise UsageError(
            "Ray is already imported in this process, and would listen on the network. Set "
            f"{_LOOPBACK_ONLY}=0 before importing it, or name a cluster with cluster.address."
        )
    os.environ.update(
        {_LOOPBACK_ONLY: "0"},
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_MODE="token",  # other users of this machine can reach loopback
    )
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    ray = _import_ray()  # It reads those variables as it is imported.

    # Ray's sockets go in here, and a socket's path can have only about 100 characters.
    parent = None if len(tempfile.gettempdir()) < 20 else "/tmp"
    with tempfile.TemporaryDirectory(None, "rlexp", parent, ignore_cleanup_errors=True) as scratch:
        # Unless it finds this file at home, Ray asks the metadata addresses which cloud it is on.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
        worker_environment = {"HOME": str(Path.home())}
        worker_environment |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
        worker_environment["VLLM_HOST_IP"] = "127.0.0.1"
        earlier, started = set(psutil.Process().children(recursive=True)), set[psutil.Process]()
        try:
            # Python finds what `pip install --user` installed by the home folder too.
            home = {"HOME": scratch, "PYTHONUSERBASE": site.getuserbase()}
            with mock.patch.dict(os.environ, home), stops_blocked():
                _connect(
                    ray,
                    address="local",
                    num_cpus=cpus,
                    num_gpus=gpus,
                    object_store_memory=_object_store_bytes(),
                    include_dashboard=False,
                    runtime_env={"env_vars": worker_environment},
                    _temp_dir=scratch,
                )
            started = set(psutil.Process().children(recursive=True)) - earlier
            with ExitStack() as stack:
                with stops_blocked():
                    stack.enter_context(reaping(started, scratch))
                yield ray, Path(scratch)
        finally:
            _shut_down(ray, started)


def _import_ray() -> Any:
    """Imports Ray with its automatic start turned off.

    Left alone, a call that comes after a shutdown would start Ray anew, with its defaults.
    """
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
    import ray

    del os.environ["RAY_ENABLE_AUTO_CONNECT"]  # It has been read, and the user's code may need it.
    return ray


def _shut_down(ray: Any, started: set[psutil.Process]) -> None:
    """Kills Ray's processes, as they block the SIGTERM after which Ray would wait for each."""
    family = set(started)
    for process in started:
        with suppress(psutil.Error):
            family.update(process.children(recursive=True))
    with mock.patch.object(subprocess.Popen, "terminate", subprocess.Popen.kill):
        ray.shutdown()
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 10  # The next job needs their memory.
    while any(map(_holds_memory, family)) and time.monotonic() < deadline:
        time.sleep(0.02)


def _holds_memory(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def joined_ray(address: str) -> Iterator[Any]:
    """Joins a cluster, with its own token and interfaces. Leaving it ends the run's actors."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = _import_ray()
    try:
        try:
            if address != "auto":  # Ray itself would go on trying for minutes
                host, _, port = address.rpartition(":")
                socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
            _connect(ray, address=address)
        except (OSError, RuntimeError, ray.exceptions.RayError) as error:
            raise UsageError(
                f"Cannot join a Ray cluster at cluster.address={address} ({first_line(error)}). "
                "Start rlexp on one of its nodes, with the address that `ray start --head` printed."
            ) from None
        yield ray
    finally:
        ray.shutdown()


def ray_nodes(ray: Any) -> list[Node]:
    nodes = []
    for node in (node for node in ray.nodes() if node["Alive"]):
        cpus, gpus = (int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
        nodes.append(Node(node["NodeManagerAddress"], cpus, gpus, node["NodeID"]))
    return nodes


def assigned_gpu() -> str | None:
    """Returns the GPU that Ray has reserved for this actor, as CUDA_VISIBLE_DEVICES names it."""
    ray = sys.modules.get("ray")
    return ",".join(map(str, ray.get_gpu_ids())) or None if ray and ray.is_initialized() else None


@dataclass(frozen=True)
class Pulse:
    """A value in Ray's head that changes whenever any of a run's ranks makes progress.

    The driver cannot ask the ranks, since an actor answers no call while it works on another.
    """

    key: str = field(default_factory=lambda: f"rlexp/pulse/{secrets.token_hex(8)}")

    def beat(self) -> None:
        _key_value_store()._internal_kv_put(self.key, secrets.token_bytes(8))

    def read(self) -> bytes | None:
        return _key_value_store()._internal_kv_get(self.key)


def _key_value_store() -> Any:
    from ray.experimental import internal_kv

    return internal_kv


def free_resources(ray: Any) -> str:
    free = ray.available_resources()
    return f"{free.get('CPU', 0):g} CPUs and {free.get('GPU', 0):g} GPUs"


def _object_store_bytes() -> int:
    """Sizes Ray's object store, which holds only batches. Only the filled part takes memory."""
    room = min(psutil.virtual_memory().total // 10, psutil.disk_usage("/dev/shm").free // 2)
    return max(2**29, min(room, 2**33))


def _connect(ray: Any, **options: Any) -> None:
    verbose = "NCCL_DEBUG" in os.environ or "VLLM_LOGGING_LEVEL" in os.environ
    # Under `uv run`, Ray would upload the working folder and build an environment for each rank.
    no_upload = mock.patch.object(
        ray._private.ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False
    )
    own_sigterm = handling([signal.SIGTERM], None)  # Ray's handler would abort the process.
    with warnings.catch_warnings(action="ignore"), no_upload, own_sigterm:
        ray.init(log_to_driver=verbose, logging_level=logging.ERROR, **options)
