"""Counts what tensor and pipeline parallelism leave on each rank, from a model's config alone."""

from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedConfig

from rlexp.generation.vllm.limits import kv_bytes_per_token, layer_configs
from rlexp.modeling.loading import ModelSpec, skeleton
from rlexp.parallel.groups import FakeGroup
from rlexp.parallel.shares import HeadShare, share
from rlexp.parallel.stages import apply_pp
from rlexp.parallel.tensor import apply_tp, head_share
from rlexp.transformers_internals import GradientCheckpointingLayer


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
    # These are values for each token in one layer.
    hidden: int
    normed: int  # that go through a norm
    inner: int  # that its matrices make or take, beside the residual stream
    keys_and_values: int
    vocabulary: int
    softcaps: bool  # whether attention scores are soft-capped

    @property
    def parameters(self) -> int:
        return self.trained + self.frozen

    @property
    def query_heads(self) -> int:
        return len(self.heads.query.held) if self.heads else 0


def rank_shapes(
    spec: ModelSpec, model: PreTrainedConfig, tp_size: int = 1, pp_size: int = 1
) -> list[RankShape]:
    """Returns one for each stage and tensor-parallel rank, with tp innermost."""
    cuts = []
    for rank in range(tp_size):
        apply_tp(module := skeleton(spec, model), FakeGroup(rank, tp_size))
        cuts.append(dict(module.named_parameters(remove_duplicate=False)))
    shapes = []
    for stage in range(pp_size):
        apply_pp(module := skeleton(spec, model), FakeGroup(stage, pp_size))
        stacked = [m for m in module.modules() if isinstance(m, GradientCheckpointingLayer)]
        inner = {parameter for layer in stacked for parameter in layer.parameters()}
        is_inner = {name: parameter in inner for name, parameter in module.named_parameters()}
        for rank, cut in enumerate(cuts):
            held = {name: cut[name] for name in is_inner}
            layered = {name: part for name, part in held.items() if is_inner[name]}
            place = (stage, pp_size), (rank, tp_size)
            shapes.append(_shape(model, held, layered, *place))
    return shapes


def _shape(
    model: PreTrainedConfig,
    held: dict[str, nn.Parameter],
    layered: dict[str, nn.Parameter],
    stage: tuple[int, int],
    tp: tuple[int, int],
) -> RankShape:
    text = layer_configs(model)[0]
    depth, hidden = getattr(text, "num_hidden_layers", 1), getattr(text, "hidden_size", 1)
    layers = share(depth, *stage)
    heads = head_share(text, *tp) if getattr(text, "num_attention_heads", None) else None
    frozen = [part for part in held.values() if not part.requires_grad]
    experts_used = getattr(text, "num_experts_per_tok", None) or 1
    inner = normed = 0
    for name, part in layered.items():
        if part.ndim == 3 and "experts" in name:
            inner += part[0].numel() * experts_used // hidden
        elif part.ndim > 1:
            inner += part.numel() // hidden
        elif "norm" in name.lower() or "ln_" in name:
            by_head = heads and len(part) < hidden and "q_norm" in name
            normed += len(part) * (len(heads.query.held) if heads and by_head else 1)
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
        hidden=hidden,
        normed=normed // len(layers),
        inner=inner // len(layers),
        keys_and_values=kv_bytes_per_token(model, tp[1]) // depth if heads else 0,
        vocabulary=len(share(text.vocab_size, *tp)),
        softcaps=bool(getattr(text, "attn_logit_softcapping", None)),
    )
