"""A Ray cluster of two nodes on this machine, as private as the one that rlexp starts."""

import os
import secrets
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.commands import can_mount, own_disk

# Ray's own way to test several nodes. `ray start` adds none to a cluster that is on loopback.
SERVE = """
import sys
from ray.cluster_utils import Cluster
first, second = sys.argv[1:]
sizes = {"num_gpus": 0, "object_store_memory": 2**27}
head = sizes | {"num_cpus": int(first), "include_dashboard": False}
cluster = Cluster(initialize_head=True, head_node_args=head)
cluster.add_node(num_cpus=int(second), **sizes)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@contextmanager
def two_nodes(cpus, hidden):
    """Yields the address, and the environment that a driver needs to join.

    Where mount namespaces are allowed, the nodes have a disk of their own at the folder `hidden`.
    """
    environment = os.environ | {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with TemporaryDirectory(prefix="ray", dir="/tmp") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        prefix = own_disk(hidden, "1m") if can_mount() else []
        line = [*prefix, sys.executable, "-c", SERVE, *map(str, cpus)]
        own = {"HOME": home, "RAY_TMPDIR": home}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(line, env=environment | own, text=True, **pipes) as nodes:
            address = nodes.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address, environment
