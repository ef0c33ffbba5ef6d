"""Hashes a checkpoint's files on a cluster's nodes, so that they do not all pass the driver."""

import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from rlexp import console
from rlexp.checkpoints.folder import Hasher, digests
from rlexp.config.schema import ClusterConfig
from rlexp.errors import first_line
from rlexp.runtime.ray_session import joined_ray, ray_nodes


def hasher_for(cluster: ClusterConfig) -> Hasher:
    if cluster.address is None:
        return digests
    return partial(_on_cluster, cluster.address, cluster.timeout)


def _on_cluster(address: str, timeout: float, files: Sequence[Path]) -> list[str]:
    found: dict[Path, str] = {}
    with joined_ray(address) as ray:
        nodes = [node for node in ray_nodes(ray) if node.cpus]
        on_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        task, shares = ray.remote(num_cpus=0)(digests), {}
        for index, node in enumerate(nodes):
            if share := files[index :: len(nodes)]:
                call = task.options(scheduling_strategy=on_node(node.id, soft=False)).remote(share)
                shares[call] = node, share
        # A node whose mount is stuck would never answer.
        ray.wait(list(shares), num_returns=len(shares), timeout=timeout)
        for call, (node, share) in shares.items():
            try:
                found |= zip(share, ray.get(call, timeout=0), strict=True)
            except ray.exceptions.RayError as error:  # That is no sign of a damaged file.
                ray.cancel(call, force=True)
                cause = first_line(getattr(error, "cause", error))
                console.warn(
                    f"The node {node} could not check its files ({cause}), so this one did."
                )
    left = list(itertools.filterfalse(found.__contains__, files))
    found |= zip(left, digests(left), strict=True)
    return [found[file] for file in files]
