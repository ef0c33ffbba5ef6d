"""A Ray cluster of two nodes on this machine, as private as the one that rlexp starts."""

import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from tests.commands import can_mount, own_disk

RAY = str(Path(sys.executable).with_name("ray"))


@contextmanager
def two_nodes(cpus, hidden=None):
    """Yields the address, and the environment that a driver needs to join.

    The head node, which has the first number of CPUs, sees the folder `hidden` empty.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = os.environ | {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with TemporaryDirectory(prefix="ray", dir="/tmp") as home, ExitStack() as stack:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={home}"]
        for role, count in zip((head, [f"--address=127.0.0.1:{port}"]), cpus, strict=True):
            prefix = own_disk(hidden, "1m") if hidden and role is head and can_mount() else []
            log = Path(home, f"{len(role)}.log")
            sizes = [f"--num-cpus={count}", "--num-gpus=0", f"--object-store-memory={2**27}"]
            with log.open("w") as output:
                node = psutil.Popen(
                    [
                        *prefix,
                        RAY,
                        "start",
                        "--block",
                        "--node-ip-address=127.0.0.1",
                        *role,
                        *sizes,
                    ],
                    env=environment | {"HOME": home, "PYTHONUNBUFFERED": "1"},
                    stdout=output,
                    stderr=subprocess.STDOUT,
                )
            stack.callback(_end, node)
            while "--block" not in log.read_text():
                assert node.poll() is None, log.read_text()
                time.sleep(0.2)
        yield f"127.0.0.1:{port}", environment


def _end(node):
    family = [node, *node.children(recursive=True)]
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(family, timeout=10)
