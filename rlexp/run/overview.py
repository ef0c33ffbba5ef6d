"""Prints a layout: at the start of a run, or for `rlexp plan`."""

import itertools
from collections.abc import Sequence

from transformers import PreTrainedConfig

from rlexp import console
from rlexp.checkpoints.folder import MODEL
from rlexp.config.schema import Config
from rlexp.modeling.loading import ModelSpec
from rlexp.modeling.source import read_config, silence_libraries
from rlexp.run.evaluation import saved_checkpoint
from rlexp.run.generator import generator_layout
from rlexp.run.hardware import compute_dtype, fits, place
from rlexp.run.models import policy_spec
from rlexp.run.sizing import holdings
from rlexp.runtime.launch import Team
from rlexp.runtime.placement import Placement


def show_plan(config: Config, gpus_per_node: int) -> None:
    """Prints a layout for hardware that need not be here, so `cluster.device=auto` means GPUs."""
    silence_libraries()
    notes: list[str] = []
    name, device = config.model.name, "cpu" if config.cluster.device == "cpu" else "cuda"
    saved, trust = saved_checkpoint(name, notes, check=()), config.model.trust_remote_code
    folder = str(saved.path / MODEL) if saved else name
    model = read_config(folder, trust_remote_code=trust, revision=config.model.revision)
    spec = policy_spec(config, name, model, compute_dtype(config, device), notes)
    placement = place(config, device, generator_layout(config, model, notes), cores=1)
    console.say(f"{config.algorithm.name.upper()} on {name}, in {spec.dtype}")
    show_layout(config, model, spec, placement)
    if device == "cpu":
        console.say(f"Needs {placement.describe_needs()}.")
    elif max(placement.blocks) > gpus_per_node:
        notes.append(
            f"{max(placement.blocks)} ranks must share a node, and one has {gpus_per_node}."
        )
    else:
        nodes = next(n for n in itertools.count(1) if fits(placement.blocks, [gpus_per_node] * n))
        plural = "s" * (nodes > 1)
        console.say(f"Needs {placement.describe_needs()}: {nodes} node{plural} of {gpus_per_node}.")
    for note in notes:
        console.warn(note)


def show_layout(
    config: Config, model: PreTrainedConfig, spec: ModelSpec, placement: Placement
) -> None:
    layout = config.parallelism
    console.say(
        f"Layout: dp {layout.dp_size} x cp {layout.cp_size} x pp {layout.pp_size} x "
        f"tp {layout.tp_size} = {layout.ranks} {placement.device} rank{'s' * (layout.ranks > 1)}"
    )
    rows = [["  ranks", "layers", "heads", "kv heads", "weights and optimizer", "estimated peak"]]
    for each in holdings(config, model, spec, placement):
        heads = (each.heads.query.held, each.heads.key_value.held) if each.heads else ((), ())
        spans = map(_span, (each.layers, *heads))
        rows.append([f"  {_span(each.ranks)}", *spans, _size(each.state), _size(each.peak)])
    console.table(rows)
    if layout.cpu_offload:
        console.say("Weights and optimizer are in host memory, at 16 bytes per parameter.")
    if own := placement.generator:
        where = "the trainer's devices" if own.colocated else "devices of its own"
        console.say(
            f"Generator: {config.backend.name}, {own.replicas} replica{'s' * (own.replicas > 1)} "
            f"at tp {own.tp_size}, on {where}. Its memory is not in the estimate."
        )


def show_nodes(team: Team) -> None:
    for role, actors in (("trainer", team.trainer), ("generator", team.generator)):
        for node, run in itertools.groupby(enumerate(actors.ranks), lambda pair: pair[1].node):
            console.say(f"Node {node}: {role} ranks {_span([index for index, _ in run])}")


def _span(numbers: Sequence[int]) -> str:
    if len(numbers) > 1 and numbers[1] == numbers[0] + 1:
        return f"{numbers[0]}-{numbers[-1]}"
    shown = numbers if len(numbers) < 4 else (*numbers[:2], "...", numbers[-1])
    return ", ".join(map(str, shown))


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB"
