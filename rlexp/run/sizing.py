"""What each rank of a layout holds, and roughly how much memory that takes, from a config alone."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil
from transformers import PreTrainedConfig

from rlexp.config.schema import Config
from rlexp.errors import UsageError
from rlexp.generation.vllm_limits import kv_bytes_per_token
from rlexp.modeling.loading import ModelSpec, skeleton
from rlexp.modeling.packed import LOGITS_PER_CHUNK
from rlexp.parallel.groups import FakeGroup
from rlexp.parallel.shares import HeadShare, share
from rlexp.parallel.stages import apply_pp
from rlexp.parallel.tensor import apply_tp, head_share
from rlexp.runtime.placement import Placement
from rlexp.transformers_internals import GradientCheckpointingLayer

_FLOAT32 = 4  # bytes
_PROCESS_BYTES = 300 * 2**20  # A rank needs at least this for Python, Ray and torch.


@dataclass(frozen=True)
class Holding:
    """Of the ranks that differ only in their data- and context-parallel place."""

    ranks: range
    layers: range
    heads: HeadShare | None
    state: int  # bytes of weights, gradients, optimizer state and reference
    peak: int  # with the larger of what a training pass and what generation add


@dataclass(frozen=True)
class _Counts:
    """Parameters that tensor and pipeline parallelism leave on a rank."""

    total: int
    in_layers: int
    layers: int


def holdings(
    config: Config, model: PreTrainedConfig, spec: ModelSpec, placement: Placement
) -> list[Holding]:
    layout, text = config.parallelism, model.get_text_config()
    cuts = [_sizes(spec, model, rank, layout.tp_size) for rank in range(layout.tp_size)]
    found, per_stage = [], layout.ranks // layout.pp_size
    for stage in range(layout.pp_size):
        module = skeleton(spec, model)
        apply_pp(module, FakeGroup(stage, layout.pp_size))
        layers = share(getattr(text, "num_hidden_layers", 1), stage, layout.pp_size)
        stacked = [m for m in module.modules() if isinstance(m, GradientCheckpointingLayer)]
        inner = {parameter for layer in stacked for parameter in layer.parameters()}
        for rank, sizes in enumerate(cuts):
            tally = Counter[bool]()
            for name, parameter in module.named_parameters():
                tally[parameter in inner] += sizes[name]
            counts = _Counts(tally.total(), tally[True], len(layers))
            attends = getattr(text, "num_attention_heads", None)
            heads = head_share(text, rank, layout.tp_size) if attends else None
            width = spec.torch_dtype.itemsize
            state = _state(config, counts)
            training = _training(config, text, counts, width, in_flight=layout.pp_size - stage)
            generation = _generation(config, model, counts, width, placement)
            ranks = range(stage * per_stage + rank, (stage + 1) * per_stage, layout.tp_size)
            found.append(Holding(ranks, layers, heads, state, state + max(training, generation)))
    return found


def least_cpu_bytes(
    model: PreTrainedConfig, spec: ModelSpec, placement: Placement, *, trains: bool
) -> int:
    """Returns the least memory of a job's ranks, if they run on this machine's CPU, and else 0."""
    if placement.device != "cpu" or placement.address:
        return 0
    copies = 4 if trains else 1  # with gradients and AdamW's two moments
    state = copies * _FLOAT32 * skeleton(spec, model).num_parameters()
    return placement.processes * _PROCESS_BYTES + state


def check_memory(
    model: PreTrainedConfig, spec: ModelSpec, placement: Placement, *, trains: bool
) -> None:
    """Refuses CPU ranks that cannot fit. An evaluation and the doctor need only the weights."""
    needed, ranks = least_cpu_bytes(model, spec, placement, trains=trains), placement.processes
    if needed > (memory := machine_bytes()):
        raise UsageError(
            f"{ranks:,} CPU rank{'s' * (ranks > 1)} of this model would need at least "
            f"{needed / 2**30:,.1f} GiB, and this machine has {memory / 2**30:,.1f} GiB. Use fewer "
            "ranks (parallelism.world_size, backend.replicas), a smaller model, or cluster.address."
        )


def machine_bytes() -> int:
    """Counts swap, and heeds a container's limit."""
    limit = Path("/sys/fs/cgroup/memory.max")
    capped = [int(text)] if limit.exists() and (text := limit.read_text().strip()).isdigit() else []
    return min([psutil.virtual_memory().total, *capped]) + psutil.swap_memory().total


def _sizes(spec: ModelSpec, model: PreTrainedConfig, rank: int, ranks: int) -> dict[str, int]:
    module = skeleton(spec, model)
    apply_tp(module, FakeGroup(rank, ranks))
    return {name: p.numel() for name, p in module.named_parameters(remove_duplicate=False)}


def _state(config: Config, counts: _Counts) -> int:
    """Returns a rank's bytes of weights, gradients and optimizer state.

    A reference counts as a model of the policy's size, unless it is freed before training.
    """
    layout, reference = config.parallelism, config.algorithm.needs.reference
    copies = 5 if reference and reference.per_token else 4
    on_device = not layout.cpu_offload
    shared = on_device * copies * _FLOAT32 * counts.total // (layout.dp_size * layout.cp_size)
    # Exact numerics keep rounded weights and gradient sums, whole and in float64.
    return shared + (config.numerics == "exact") * 4 * _FLOAT32 * counts.total


def _training(
    config: Config, text: PreTrainedConfig, counts: _Counts, width: int, in_flight: int
) -> int:
    layout, train = config.parallelism, config.train
    whole = (train.max_length or 0) * config.algorithm.needs.sequences_per_pass
    tokens = max(train.micro_batch_tokens, whole) // layout.cp_size
    hidden = getattr(text, "hidden_size", 0)
    # A layer keeps about 1.5 values for each row of its matrices, and four copies of the stream.
    rows = counts.in_layers // max(counts.layers * hidden, 1)
    active = getattr(text, "num_experts_per_tok", 1) / (getattr(text, "num_experts", 0) or 1)
    layer = tokens * int(1.5 * rows * min(active, 1) * width + 4 * hidden * _FLOAT32)
    kept = tokens * hidden * _FLOAT32 if train.activation_checkpointing else layer
    activations = in_flight * counts.layers * kept + layer
    logits = 3 * _FLOAT32 * LOGITS_PER_CHUNK * (in_flight == 1)

    outer = counts.total - counts.in_layers
    if layout.dp_size * layout.cp_size > 1 or layout.cpu_offload:  # gathered, with gradients
        copies = 2 * _FLOAT32 * (outer + 2 * counts.in_layers // max(counts.layers, 1))
    else:  # the embedding's gradient before it is added, and autocast's weights
        copies = _FLOAT32 * outer + (width < _FLOAT32) * width * counts.total
    return activations + logits + copies


def _generation(
    config: Config, model: PreTrainedConfig, counts: _Counts, width: int, placement: Placement
) -> int:
    """Returns the bytes that generating adds on a trainer's rank, less its freed gradients."""
    if not config.algorithm.needs.generator or placement.generator:
        return 0
    layout = config.parallelism
    sharers = layout.dp_size * layout.cp_size
    copies = width * (width < _FLOAT32) * counts.total  # autocast's
    if sharers > 1 or layout.cpu_offload:  # layers are gathered in the compute dtype, and need none
        copies += _FLOAT32 * (counts.total - counts.in_layers * (width < _FLOAT32))
    per_token = kv_bytes_per_token(model, layout.tp_size) * width // layout.pp_size
    freed = _FLOAT32 * counts.total // sharers * (not layout.cpu_offload)
    return copies + config.backend.cache_tokens * per_token - freed
