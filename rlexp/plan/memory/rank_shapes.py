"""Counts what tensor and pipeline parallelism leave on each rank, from a model's config alone."""

from dataclasses import dataclass, field, replace
from functools import lru_cache

from torch import nn
from transformers import PreTrainedConfig

from rlexp.generation.vllm.limits import kv_bytes_per_token, layer_configs
from rlexp.modeling.loading import ModelSpec, layers_of, skeleton
from rlexp.parallel.cuts import HeadShare, share
from rlexp.parallel.groups import FakeGroup
from rlexp.parallel.stages import apply_pp
from rlexp.parallel.tensor import apply_tp, head_share
from rlexp.plan.memory.activations import bytes_per_token

# What a dense layer keeps for each token and hidden unit, on every rank and cut among the ranks.
_WHOLE_VALUES, _CUT_VALUES = 8, 16


@dataclass(frozen=True)
class RankShape:
    stage: int
    tp_rank: int
    layers: range
    heads: HeadShare | None
    trained: int  # parameters
    frozen: int
    frozen_bytes: int
    in_layers: int  # of the parameters, trained or not
    largest: int  # parameters of one tensor
    activations: tuple[int, ...]  # the bytes that each of its layers keeps of a token
    is_counted: bool  # If not, those are a dense model's.
    hidden: int
    keys_and_values: int  # values for each token in one layer
    vocabulary: int
    softcaps: bool  # whether attention scores are soft-capped

    @property
    def parameters(self) -> int:
        return self.trained + self.frozen

    @property
    def query_heads(self) -> int:
        return len(self.heads.query.held) if self.heads else 0


@dataclass(frozen=True)
class _Subject:
    """A model to count. It compares by all that its shapes depend on."""

    settings: str  # the config as JSON
    numerics: str  # the spec as text, since an adapter cannot be hashed
    spec: ModelSpec = field(compare=False)
    model: PreTrainedConfig = field(compare=False)


class ShapeCounter:
    """Counts each cut of a model once, however often a search or a sweep asks for it."""

    def __init__(self) -> None:
        self._seen: list[_Subject] = []

    def __call__(
        self, spec: ModelSpec, model: PreTrainedConfig, tp_size: int, pp_size: int
    ) -> list[RankShape]:
        """Returns a shape for each stage and tensor-parallel rank, with tp innermost."""
        known = (each for each in self._seen if each.model is model and each.spec == spec)
        if not (subject := next(known, None)):
            numerics = repr(replace(spec, name="", exact=False))
            self._seen.append(subject := _Subject(model.to_json_string(), numerics, spec, model))
        return _rank_shapes(subject, tp_size, pp_size)


@lru_cache(maxsize=64)
def _rank_shapes(subject: _Subject, tp_size: int, pp_size: int) -> list[RankShape]:
    spec, model = subject.spec, subject.model
    cuts, kept, counted = [], [], dict[tuple[object, ...], list[int] | None]()
    for rank in range(tp_size):
        apply_tp(module := skeleton(spec, model), FakeGroup(rank, tp_size))
        cuts.append(dict(module.named_parameters(remove_duplicate=False)))
        if (sizes := tuple(part.shape for part in _in_layers(module))) not in counted:
            counted[sizes] = bytes_per_token(spec, model, rank, tp_size)
        kept.append(counted[sizes])
    shapes = []
    for stage in range(pp_size):
        apply_pp(module := skeleton(spec, model), FakeGroup(stage, pp_size))
        inner = set(_in_layers(module))
        is_inner = {name: parameter in inner for name, parameter in module.named_parameters()}
        for rank, cut in enumerate(cuts):
            held = {name: cut[name] for name in is_inner}
            layered = {name: part for name, part in held.items() if is_inner[name]}
            place = (stage, pp_size), (rank, tp_size)
            shapes.append(_shape(spec, model, held, layered, kept[rank], *place))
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
    model: PreTrainedConfig,
    held: dict[str, nn.Parameter],
    layered: dict[str, nn.Parameter],
    counted: list[int] | None,
    stage: tuple[int, int],
    tp: tuple[int, int],
) -> RankShape:
    text = layer_configs(model)[0]
    depth, hidden = getattr(text, "num_hidden_layers", 1), getattr(text, "hidden_size", 1)
    layers = share(depth, *stage)
    heads = head_share(text, *tp) if getattr(text, "num_attention_heads", None) else None
    frozen = [part for part in held.values() if not part.requires_grad]
    kept = counted or _typical(spec, model, tp[1])
    return RankShape(
        stage[0],
        tp[0],
        layers,
        heads,
        trained=sum(part.numel() for part in held.values() if part.requires_grad),
        frozen=sum(part.numel() for part in frozen),
        frozen_bytes=sum(part.nbytes for part in frozen),
        in_layers=sum(part.numel() for part in layered.values()),
        largest=max(part.numel() for part in held.values()),
        is_counted=bool(counted),
        hidden=hidden,
        activations=tuple(kept[layers.start : layers.stop] or kept),
        keys_and_values=kv_bytes_per_token(model, tp[1]) // depth if heads else 0,
        vocabulary=len(share(text.vocab_size, *tp)),
        softcaps=bool(getattr(text, "attn_logit_softcapping", None)),
    )
