"""Counts what tensor and pipeline parallelism leave on each rank, from a model's config alone."""

from dataclasses import dataclass, replace
from functools import lru_cache

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from rlexp.config.schema import ParallelismConfig
from rlexp.generation.vllm.limits import kv_values_per_token, layer_configs
from rlexp.kernels.nf4 import value_count
from rlexp.modeling.loading import ModelSpec, skeleton, with_codes
from rlexp.modeling.probe import Architecture
from rlexp.modeling.recurrent.layers import state_values
from rlexp.modeling.vision.tower import tower_parameters
from rlexp.parallel.cuts import HeadShare, share
from rlexp.parallel.experts import is_experts
from rlexp.parallel.groups import FakeGroup
from rlexp.parallel.mesh import Mesh
from rlexp.parallel.parallelize import cut_weights
from rlexp.parallel.stages import Stage, layers_of
from rlexp.parallel.tensor import head_share
from rlexp.plan.memory.activations import bytes_per_token
from rlexp.training.muon import hidden_matrices

# What a dense layer keeps for each token and hidden unit, on every rank and cut among the ranks.
_WHOLE_VALUES, _CUT_VALUES = 8, 16


@dataclass(frozen=True)
class TowerShape:
    """The vision tower of a run with pictures. Every rank holds it whole."""

    trained: int = 0  # parameters
    frozen_bytes: int = 0
    layers: int = 1
    values: int = 0  # that all its layers keep for the backward pass, for each feature of a picture

    @property
    def weight_bytes(self) -> int:
        return 4 * self.trained + self.frozen_bytes


@dataclass(frozen=True)
class RankShape:
    stage: int
    tp_rank: int
    layers: range
    heads: HeadShare | None
    trained: int  # parameters
    matrices: int  # of those, the ones that Muon would take
    frozen: int
    frozen_bytes: int
    packed: int  # of the frozen ones, in NF4
    largest_packed: int
    in_layers: int  # of the parameters, trained or not
    largest: int  # parameters of one tensor
    activations: tuple[int, ...]  # the bytes that each of its layers keeps of a token
    is_counted: bool  # If not, those are a dense model's.
    hidden: int
    keys_and_values: int  # values for each token in one layer, as a mean over the layers
    recurrent: int  # values for each sequence in all its layers
    experts: int  # of the parameters in its layers
    vocabulary: int
    softcaps: bool  # whether attention scores are soft-capped
    tower: TowerShape  # which the other fields leave out

    @property
    def parameters(self) -> int:
        return self.trained + self.frozen

    @property
    def query_heads(self) -> int:
        return len(self.heads.query.held) if self.heads else 0


def rank_shapes(
    spec: ModelSpec, model: PreTrainedConfig, tp_size: int, pp_size: int
) -> list[RankShape]:
    """Returns a shape for each stage and tensor-parallel rank, with tp innermost."""
    architecture = Architecture.of(model, trust_remote_code=spec.trust_remote_code)
    spec = replace(spec, exact=False, dtype="float32") if spec.exact else spec
    return _rank_shapes(architecture, replace(spec, name=""), tp_size, pp_size)


@lru_cache(maxsize=64)  # A search or a sweep asks for the same cut many times.
def _rank_shapes(
    architecture: Architecture, spec: ModelSpec, tp_size: int, pp_size: int
) -> list[RankShape]:
    model, layout = architecture.config, ParallelismConfig.of(tp=tp_size)
    cuts, kept, counted = [], [], dict[tuple[object, ...], list[int] | None]()
    for rank in range(tp_size):
        mesh = Mesh.of(FakeGroup(rank, tp_size), layout, "meta")
        module = with_codes(skeleton(spec, model), spec)
        cut_weights(module, mesh, spec.torch_dtype, spec.whole)
        cuts.append(module)
        if (sizes := tuple(part.shape for part in _in_layers(module))) not in counted:
            counted[sizes] = bytes_per_token(spec, model, rank, tp_size)
        kept.append(counted[sizes])
    shapes = []
    for stage in range(pp_size):
        Stage(module := with_codes(skeleton(spec, model), spec), FakeGroup(stage, pp_size))
        inner = set(_in_layers(module))
        apart = tower_parameters(module) if spec.vision else ()
        is_inner = {name: p in inner for name, p in module.named_parameters() if p not in apart}
        for rank, cut in enumerate(cuts):
            held = {name: cut.get_parameter(name) for name in is_inner}
            layered = {name: part for name, part in held.items() if is_inner[name]}
            place = (stage, pp_size), (rank, tp_size)
            shapes.append(_shape(spec, cut, held, layered, kept[rank], *place))
    return shapes


def _in_layers(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for layer in layers_of(module) for parameter in layer.parameters()]


def _typical(spec: ModelSpec, model: PreTrainedConfig, tp_size: int) -> list[int]:
    """Stands in with a dense model's figure, where the real pass cannot be counted."""
    text = layer_configs(model)[0]
    values = (_WHOLE_VALUES + _CUT_VALUES // tp_size) * getattr(text, "hidden_size", 1)
    return [values * spec.torch_dtype.itemsize] * getattr(text, "num_hidden_layers", 1)


def _shape(
    spec: ModelSpec,
    module: PreTrainedModel,
    held: dict[str, nn.Parameter],
    layered: dict[str, nn.Parameter],
    counted: list[int] | None,
    stage: tuple[int, int],
    tp: tuple[int, int],
) -> RankShape:
    text = layer_configs(model := module.config)[0]
    is_cut = any(hasattr(each, "head_share") for each in module.modules())
    attention = tp if is_cut else (0, 1)
    experts = {p for each in module.modules() if is_experts(each) for p in each.parameters()}
    depth, hidden = getattr(text, "num_hidden_layers", 1), getattr(text, "hidden_size", 1)
    layers = share(depth, *stage)
    heads = head_share(text, *attention) if getattr(text, "num_attention_heads", None) else None
    frozen = [part for part in held.values() if not part.requires_grad]
    packed = [value_count(part) for part in frozen if not part.is_floating_point()]
    hidden_ones = set(hidden_matrices(module))
    kept = counted or _typical(spec, model, tp[1])
    return RankShape(
        stage[0],
        tp[0],
        layers,
        heads,
        trained=sum(part.numel() for part in held.values() if part.requires_grad),
        matrices=sum(p.numel() for p in held.values() if p.requires_grad and p in hidden_ones),
        frozen=sum(map(value_count, frozen)),
        frozen_bytes=sum(part.nbytes for part in frozen),
        packed=sum(packed),
        largest_packed=max(packed, default=0),
        in_layers=sum(map(value_count, layered.values())),
        largest=max(map(value_count, held.values())),
        is_counted=bool(counted),
        hidden=hidden,
        activations=tuple(kept[layers.start : layers.stop] or kept),
        keys_and_values=kv_values_per_token(model, attention[1]) // depth if heads else 0,
        recurrent=state_values(module) * len(layers) // depth,
        experts=sum(value_count(part) for part in layered.values() if part in experts),
        vocabulary=len(module.get_output_embeddings().weight),
        softcaps=bool(getattr(text, "attn_logit_softcapping", None)),
        tower=_tower(spec, module),
    )


def _tower(spec: ModelSpec, module: PreTrainedModel) -> TowerShape:
    """A tower's pass depends on its data, so it counts as the two sides of each linear layer."""
    if not spec.vision:
        return TowerShape()
    own, config = tower_parameters(module), module.config.vision_config
    layers = [each for each in layers_of(module) if own.issuperset(each.parameters())]
    linears = [part for each in layers for part in each.modules() if isinstance(part, nn.Linear)]
    patch = 3 * getattr(config, "patch_size", 16) ** 2 * getattr(config, "temporal_patch_size", 1)
    patches = spec.vision.processor.values_per_feature / patch
    return TowerShape(
        trained=sum(each.numel() for each in own if each.requires_grad),
        frozen_bytes=sum(each.nbytes for each in own if not each.requires_grad),
        layers=max(len(layers), 1),
        values=int(patches * sum(each.in_features + each.out_features for each in linears)),
    )
