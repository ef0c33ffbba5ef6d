"""Finds what hardware there is, and whether a run fits on it."""

import math
import os
import shutil

import torch
from transformers import PreTrainedConfig

from rlexp import console
from rlexp.config.schema import Config
from rlexp.errors import UsageError
from rlexp.modeling.loading import ModelSpec
from rlexp.plan.generator import check_generator, generator_layout
from rlexp.plan.reward_models import named_reward_models
from rlexp.runtime.placement import (
    Node,
    Placement,
    describe_nodes,
    fits,
    rank_room,
)
from rlexp.runtime.ray_session import joined_ray, ray_nodes


def find_nodes(config: Config) -> list[Node]:
    if config.cluster.address:
        with joined_ray(config.cluster.address) as ray:
            return ray_nodes(ray)
    cores = min(len(os.sched_getaffinity(0)), torch.get_num_threads())
    return [Node("this machine", cores, torch.cuda.device_count())]


def pick_device(config: Config, nodes: list[Node]) -> str:
    if config.cluster.device != "auto":
        return config.cluster.device
    if any(node.gpus for node in nodes):
        return "cuda"
    if config.cluster.address and config.cluster.wait:
        raise UsageError(
            "The cluster has no GPU yet, and an autoscaler may add some. Say which to wait for: "
            "cluster.device=cuda or cluster.device=cpu."
        )
    return "cpu"


def compute_dtype(config: Config, device: str) -> str:
    if config.model.dtype != "auto":
        return config.model.dtype
    return "bfloat16" if device == "cuda" and config.numerics == "fast" else "float32"


def place(
    config: Config, model: PreTrainedConfig, spec: ModelSpec, device: str, cores: int = 1
) -> Placement:
    """Lays out the trainer's, the generator's and the reward models' ranks on a kind of device."""
    generator = generator_layout(config, model)
    check_generator(config, spec, device)
    layout, cluster = config.parallelism, config.cluster
    if layout.cpu_offload and device != "cuda":
        raise UsageError(
            "parallelism.cpu_offload applies only on CUDA, and this run is on the CPU."
        )
    takes_turns = device == "cuda" and generator and generator.colocated
    if config.backend.offload_optimizer and config.algorithm.needs.generator and not takes_turns:
        raise UsageError(
            "backend.offload_optimizer applies only on CUDA, to a generator that has its own "
            "weights on the trainer's GPUs, such as a colocated vLLM. Set it to false."
        )
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    if config.train.compile and device == "cpu" and not (compiler or cluster.address):
        raise UsageError("train.compile needs g++ on a CPU. Install it, or name another in CXX.")
    # Tensor-parallel ranks talk several times per layer, so they share a node.
    together = math.lcm(
        layout.tp_size, generator.tp_size if generator and generator.colocated else 1
    )
    return Placement(
        layout.ranks,
        device,
        cores,
        cluster.timeout,
        together,
        generator,
        cluster.address,
        cluster.wait,
        layout.cpu_offload,
        reward_devices=config.dataset.reward_devices if named_reward_models(config) else None,
        overlaps=config.train.staleness > 0 and not config.only_evaluates,
    )


def check_fit(placement: Placement, nodes: list[Node], *, is_alone: bool) -> None:
    """Refuses a run that the nodes cannot hold, and warns if one alone leaves GPUs idle."""
    cuda, gpus = placement.device == "cuda", sum(node.gpus for node in nodes)
    needed = sum(placement.blocks) * cuda
    if placement.address:
        if not (placement.wait or fits(placement.blocks, rank_room(placement, nodes))):
            cpus = ", and a CPU for each" if cuda else ""
            raise UsageError(
                f"This run needs {placement.describe_needs()}{cpus}. "
                f"The cluster has:{describe_nodes(nodes)}\n"
                "Use a smaller layout, or set cluster.wait=SECONDS to wait for an autoscaler."
            )
    elif needed > gpus:  # CPU ranks may outnumber the cores
        smaller = f"Use at most {gpus} rank{'s' * (gpus > 1)}, or set" if gpus else "Set"
        shared = " dataset.reward_devices=0 puts reward models on the trainer's first GPU."
        raise UsageError(
            f"This layout needs {placement.describe_needs()}, one for each rank, and torch sees "
            f"{gpus}. {smaller} cluster.device=cpu.{shared if placement.reward_devices else ''}"
        )
    if gpus > needed and is_alone:
        whose = "the cluster's" if placement.address else "this machine's"
        console.warn(f"This run leaves {gpus - needed} of {whose} {gpus} GPUs idle.")
