"""Prints a layout and its memory: at the start of a run, or for `rlexp plan`."""

import itertools
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cache, partial

from transformers import PreTrainedConfig

from rlexp import console
from rlexp.checkpoints.folder import MODEL
from rlexp.config.schema import Config
from rlexp.datasets.corpus import Corpus
from rlexp.errors import UsageError
from rlexp.modeling.loading import ModelSpec
from rlexp.modeling.quantised import drop_quantisation
from rlexp.modeling.source import has_tower, open_model, read_config, silence_libraries
from rlexp.modeling.vision.tower import VisionSpec
from rlexp.plan.adapters import with_peft_folder
from rlexp.plan.evaluation import saved_checkpoint
from rlexp.plan.hardware import compute_dtype, fits, place
from rlexp.plan.memory.estimate import (
    GIB,
    USABLE,
    Estimator,
    Hardware,
    MemoryEstimate,
    environment_processes,
    size,
)
from rlexp.plan.memory.lengths import Lengths
from rlexp.plan.memory.search import FitSearch
from rlexp.plan.models import policy_spec
from rlexp.plan.planner import plan_rows, reachable_rows
from rlexp.plan.reward_models import open_reward_models
from rlexp.plan.rows import read_training_rows
from rlexp.plan.tokenizers import check_length_settings
from rlexp.plan.vision import PictureNeed, with_vision
from rlexp.runtime.launch import Team
from rlexp.runtime.placement import Placement


def show_plan(
    config: Config,
    gpus_per_node: int,
    gpu_memory: float | None = None,
    host_memory: float | None = None,
    tokens: int | None = None,
) -> bool:
    """Prints a layout for hardware that need not be here, so `cluster.device=auto` means GPUs.

    Returns False if it does not fit the given GiB. `tokens` stands in for the rows' length.
    """
    silence_libraries()
    config = with_peft_folder(config)
    name, device = config.model.name, "cpu" if config.cluster.device == "cpu" else "cuda"
    if gpu_memory and device == "cpu":
        raise UsageError("This run is on the CPU, so give --host-memory and not --gpu-memory.")
    saved, trust = saved_checkpoint(name), config.model.trust_remote_code
    folder = str(saved.path / MODEL) if saved else name
    model = read_config(folder, trust_remote_code=trust, revision=config.model.revision)
    if saved:
        drop_quantisation(model)
    check_length_settings(config, name, model)
    rows = cache(partial(read_training_rows, config))
    model, vision = _as_loaded(config, folder, model, rows)
    spec = policy_spec(config, name, model, compute_dtype(config, device), vision)
    placement = place(config, model, spec, device)
    lengths = Lengths.assumed(config, tokens) if tokens else _lengths(config, rows)
    gpu, host = (int(each * GIB) if each else None for each in (gpu_memory, host_memory))
    hardware = Hardware(gpu, host, gpus_per_node)
    reward_models = open_reward_models(config, spec.dtype, datetime.now()).values()
    estimator = Estimator(model, hardware, _reference_config(config), reward_models)
    estimate = estimator.estimate(config, spec, placement, lengths)

    console.say(f"{config.algorithm.name.upper()} on {name}, in {spec.dtype}")
    show_layout(config, spec, placement, estimate)
    _show_lengths(config, lengths, tokens)
    _show_needs(placement, gpus_per_node)
    if not (gpu or host):
        return True
    if not (shortfalls := estimate.shortfalls(hardware)):
        console.say(f"It fits, with at least {1 - USABLE:.0%} to spare.")
        return True
    console.say(f"It does not fit with {1 - USABLE:.0%} to spare: {' and '.join(shortfalls)}.")
    _show_remedies(FitSearch(config, model, spec, device, lengths, hardware, estimator), device)
    return False


def show_layout(
    config: Config, spec: ModelSpec, placement: Placement, estimate: MemoryEstimate
) -> None:
    layout = config.parallelism
    console.say(
        f"Layout: dp {layout.dp_size} x cp {layout.cp_size} x pp {layout.pp_size} x "
        f"tp {layout.tp_size} = {layout.ranks} {placement.device} rank{'s' * (layout.ranks > 1)}"
    )
    if layout.shard_size and (copies := layout.dp_size // layout.shard_size) > 1:
        console.say(f"  They hold {copies} copies of the weights (parallelism.shard_size).")
    if layout.ep_size > 1:
        console.say(f"  Every {layout.ep_size} data-parallel ranks share out each layer's experts.")
    if spec.whole:
        console.say(
            f"  Every tensor-parallel rank holds these whole: {', '.join(sorted(spec.whole))}."
        )
    rows = [["  ranks", "layers", "heads", "kv heads", "weights and optimizer", "estimated peak"]]
    for each in estimate.holdings:
        heads = (each.heads.query.held, each.heads.key_value.held) if each.heads else ((), ())
        spans = map(_span, (each.layers, *heads))
        rows.append([f"  {_span(each.ranks)}", *spans, size(each.state), size(each.peak)])
    console.table(rows)
    if not estimate.is_counted:
        console.say("  The peak may be too low: it assumes the activations of a dense model.")
    if spec.adapter:
        ranks = _span(sorted({layer.rank for layer in spec.adapter.layers.values()}))
        console.say(f"Adapter: LoRA of rank {ranks} on {len(spec.adapter.layers)} layers.")
    if spec.four_bit:
        console.say(f"Base: {len(spec.four_bit.matrices)} matrices are quantised to NF4.")
    if spec.vision:
        state = "trained" if spec.vision.trains else "frozen"
        console.say(f"Pictures: every rank holds the whole vision tower, which is {state}.")
    if (environment := config.environment).is_used:
        named = filter(None, (*environment.tool_list, environment.owner))
        alone = "" if config.dataset.reward or config.dataset.mix else " dataset.reward is null."
        console.say(f"Environment, not sandboxed: {', '.join(named)}.{alone}")
    if own := placement.generator:
        where = "the trainer's devices" if own.colocated else "devices of its own"
        counted = ", which the peak includes" if own.colocated and placement.device != "cpu" else ""
        console.say(
            f"Generator: {config.backend.name}, {own.replicas} replica{'s' * (own.replicas > 1)} "
            f"at tp {own.tp_size}, on {where}. A rank needs {size(estimate.generator)}{counted}."
        )
    if placement.overlaps:
        beside = "in turn with" if config.backend.colocated else "beside"
        console.say(f"Staleness: {config.train.staleness}. Generation runs {beside} training.")
    if placement.reward_ranks:
        count, where = placement.reward_ranks, "devices of their own"
        if not placement.reward_devices:
            included = "" if placement.device == "cpu" else ", whose peak includes them"
            where = f"the trainer's first device{included}"
        console.say(
            f"Reward models: {count} rank{'s' * (count > 1)}, on {where}. A rank needs "
            f"{size(estimate.reward)}."
        )
    offloaded = ", with the weights and optimizer" if layout.cpu_offload else ""
    console.say(f"Host memory: {size(estimate.host)}{offloaded}.")


def show_nodes(team: Team) -> None:
    roles = {"trainer": team.trainer, "generator": team.generator, "reward": team.reward}
    for role, actors in roles.items():
        ranks = enumerate(actors.ranks if actors else ())
        for node, run in itertools.groupby(ranks, lambda pair: pair[1].node):
            console.say(f"Node {node}: {role} ranks {_span([index for index, _ in run])}")


def _reference_config(config: Config) -> PreTrainedConfig | None:
    if not (wanted := config.algorithm.needs.reference) or wanted.name is None:
        return None
    try:
        return read_config(wanted.name, trust_remote_code=config.model.trust_remote_code)
    except UsageError as error:
        cause = str(error).partition("\n")[0]
        console.warn(f"The {wanted.role} is counted as a model of the policy's size. {cause}")
        return None


def _as_loaded(
    config: Config, folder: str, model: PreTrainedConfig, rows: Callable[[], Corpus]
) -> tuple[PreTrainedConfig, VisionSpec | None]:
    """Returns the config that a run builds, and how it takes pictures if the run has any."""
    if not has_tower(model):
        return model, None
    try:
        with console.held_warnings():
            need = PictureNeed.of(config, rows())
    except UsageError:  # The rows may be on another machine.
        need = PictureNeed(is_possible=config.dataset.image_key is not False)
    if not (need.reason or need.is_possible):
        return model, None
    trust, revision = config.model.trust_remote_code, config.model.revision
    source = open_model(folder, trust_remote_code=trust, revision=revision, needs_weights=False)
    source = with_vision(config, source, need)
    return source.config, source.vision


def _lengths(config: Config, rows: Callable[[], Corpus]) -> Lengths:
    """Measures the rows that the run can reach, or says why their lengths are assumed."""
    try:
        with console.held_warnings():  # `rlexp data` gives those about rows.
            _, dataset = plan_rows(config, rows(), reachable_rows(config))
        return Lengths.of(config, dataset)
    except UsageError as error:
        console.warn(
            "The rows' lengths are assumed, and --tokens sets them. A run would stop here with: "
            + str(error).partition("\n")[0]
        )
        return Lengths.assumed(config)


def _show_lengths(config: Config, lengths: Lengths, given: int | None) -> None:
    line = f"That is for sequences of up to {lengths.prompt:,} + {lengths.reply:,} tokens"
    if (held_out := lengths.held_out) and held_out.longest > lengths.longest:
        line += f", or {held_out.prompt:,} + {held_out.reply:,} in an evaluation"
    console.say(f"{line}.")
    count, needed = environment_processes(config, lengths)
    if count:
        console.say(f"The environment has up to {count:,} processes, which take {size(needed)}.")
    if config.environment.agent and not given:
        console.warn(
            "The agent's contexts may be longer than the rows, up to train.max_length or the "
            "model's own limit. --tokens gives the length of its longest prompt."
        )
    if config.environment.has_class and not given:
        console.warn(
            f"The environment's reset may add up to {config.environment.max_output:,} tokens to a "
            "prompt, and none are counted. --tokens gives a prompt's length with them."
        )


def _show_needs(placement: Placement, gpus_per_node: int) -> None:
    if placement.device == "cpu":
        console.say(f"Needs {placement.describe_needs()}.")
    elif max(placement.blocks) > gpus_per_node:
        console.warn(
            f"{max(placement.blocks)} ranks must share a node, and one has {gpus_per_node}."
        )
    else:
        nodes = next(n for n in itertools.count(1) if fits(placement.blocks, [gpus_per_node] * n))
        plural = "s" * (nodes > 1)
        console.say(f"Needs {placement.describe_needs()}: {nodes} node{plural} of {gpus_per_node}.")


def _show_remedies(search: FitSearch, device: str) -> None:
    if not (remedies := search.remedies()):
        console.say("No settings that were tried fit. Use a smaller model or shorter sequences.")
    for kind, remedy in remedies.items():
        gpu = f"{size(remedy.estimate.peak)} on a GPU, " if device == "cuda" else ""
        console.say(f"\nIt fits with {kind} ({gpu}{size(remedy.estimate.host)} on the host). Add:")
        console.say(f"  {' '.join(remedy.overrides)}")


def _span(numbers: Sequence[int]) -> str:
    if len(numbers) > 1 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{numbers[0]}-{numbers[-1]}"
    shown = numbers if len(numbers) < 4 else (*numbers[:2], "...", numbers[-1])
    return ", ".join(map(str, shown))
