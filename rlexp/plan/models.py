"""Checks that a run's models can take its layout, and decides how to load them."""

from dataclasses import dataclass, replace
from functools import lru_cache

from transformers import PreTrainedConfig

from rlexp import console
from rlexp.config.schema import Config, ParallelismConfig
from rlexp.errors import UsageError
from rlexp.generation.vllm.limits import layer_configs
from rlexp.modeling.four_bit import FourBitSpec
from rlexp.modeling.loading import ModelSpec, skeleton
from rlexp.modeling.probe import PACKED, Architecture, find_fault, follows_routes, whole_kinds
from rlexp.modeling.quantised import stored_nf4_skips
from rlexp.modeling.routing import Routers
from rlexp.modeling.vision.tower import VisionSpec
from rlexp.plan.adapters import plan_adapter
from rlexp.plan.tokenizers import OpenedModel, reference_role


@dataclass(frozen=True)
class Model(OpenedModel):
    spec: ModelSpec  # how the ranks load it


class LayoutError(UsageError):
    """A model cannot take one of a layout's sizes. Its text goes on from the model's name."""

    def __init__(self, key: str, size: int, fault: str) -> None:
        super().__init__(f"cannot run at parallelism.{key}={size}: {fault}.")
        self.fault = fault


def policy_spec(
    config: Config,
    name: str,
    model: PreTrainedConfig,
    dtype: str,
    vision: VisionSpec | None = None,
    *,
    has_trained_weights: bool = False,
) -> ModelSpec:
    """Probes the policy under the run's layout, and decides how the ranks load it.

    It `has_trained_weights` if those of a checkpoint are to take the place of its own.
    """
    title, layout = f"{name} ({model.model_type})", config.parallelism
    spec = ModelSpec(
        name,
        packed=True,
        dtype=dtype,
        tie_word_embeddings=config.model.tie_word_embeddings,
        trust_remote_code=config.model.trust_remote_code,
        exact=config.numerics == "exact",
        revision=config.model.revision,
        tokenizer_folder=config.model.tokenizer,
        vision=vision,
    )
    try:
        spec = fitted(spec, model, layout)
    except LayoutError as refusal:
        advice = "Data parallelism takes any model: set parallelism.world_size in its place."
        raise UsageError(f"{title} {refusal} {advice}") from None
    if spec.exact:
        _check_exact(title, model, spec, layout)
    elif not spec.packed:
        console.warn(
            f"{title} runs one sequence at a time, which is slower, since rlexp cannot pack its "
            "sequences together. What it learns is not affected."
        )
    spec = _with_routing(spec, config, model, title)
    spec = replace(spec, adapter=plan_adapter(config, spec, model))
    is_frozen = spec.adapter or (config.only_evaluates and not has_trained_weights)
    return in_four_bits(config, spec, model) if is_frozen else spec


def in_four_bits(config: Config, spec: ModelSpec, model: PreTrainedConfig) -> ModelSpec:
    """Holds a frozen model in NF4 if `model.quantize` asks for that, or if it is stored so."""
    if not (config.model.quantize or stored_nf4_skips(model) is not None):
        return spec
    module, experts = skeleton(replace(spec, adapter=None), model), bool(config.model.quantize)
    return replace(
        spec, four_bit=FourBitSpec.of(module, experts=experts, trusted=spec.trust_remote_code)
    )


def plan_reference(config: Config, policy: Model, opened: OpenedModel | None) -> Model | None:
    """Decides how the reference is loaded. One that is the policy's own start is that model."""
    if opened is None:
        return None
    if opened.source is policy.source:
        if policy.spec.four_bit or not config.model.quantize:
            return policy
        console.warn(
            "model.quantize=nf4 applies only to the reference here, which so differs from the "
            "policy from the first step. With adapter=lora, the two share one 4-bit base."
        )
        return replace(policy, spec=in_four_bits(config, policy.spec, policy.source.config))
    source = opened.source
    like = replace(policy.spec, name=source.name, vision=source.vision)
    spec = reference_spec(config, like, source.config)
    if spec.exact:
        layout = config.parallelism if spec.sharded else ParallelismConfig.of()
        _check_exact(f"the {reference_role(config)} {source.name}", source.config, spec, layout)
    return Model(source, opened.reader, spec)


def reference_spec(config: Config, like: ModelSpec, model: PreTrainedConfig) -> ModelSpec:
    """Decides how a reference that is another model is cut. `like` gives its name and numerics."""
    spec = ModelSpec(
        like.name,
        True,
        dtype=like.dtype,
        trust_remote_code=like.trust_remote_code,
        exact=like.exact,
        vision=like.vision,
    )
    spec = in_four_bits(config, spec, model)
    try:
        return fitted(spec, model, config.parallelism)
    except LayoutError as refusal:
        title = f"The {reference_role(config)} {spec.name}"
        console.warn(f"{title} is data-parallel over all ranks. It {refusal}")
    return replace(fitted(spec, model, ParallelismConfig.of()), sharded=False)


def fitted(spec: ModelSpec, model: PreTrainedConfig, layout: ParallelismConfig) -> ModelSpec:
    """Settles by the probe whether a model is packed, and which of its blocks stay whole."""
    _check_sizes(model, layout)
    probed, tp_size = _probed(spec, model), layout.tp_size
    if 0 < (count := _expert_count(probed)) < layout.ep_size:
        raise LayoutError("ep_size", layout.ep_size, f"it has {count} experts")
    # Most models pass at once, cut in every way that is known, and need no other trial.
    way = PACKED
    if (tp_size == 1 or find_fault(probed, way, tp_size)) and (fault := find_fault(probed, way)):
        for key in ("pp_size", "cp_size"):
            if (size := getattr(layout, key)) > 1:
                raise LayoutError(key, size, fault)
        way = replace(way, packed=False, attention="sdpa")
        way = replace(way, attention="eager") if find_fault(probed, way) else way
    if tp_size > 1:
        way = replace(way, whole=whole_kinds(probed, replace(way, exact=spec.exact), tp_size))
        if fault := find_fault(probed, way, tp_size):
            raise LayoutError("tp_size", tp_size, fault)
    if layout.pp_size > 1 and (fault := find_fault(probed, PACKED, pp_size=layout.pp_size)):
        raise LayoutError("pp_size", layout.pp_size, fault)
    for key in ("tp_size", "pp_size") if spec.vision else ():
        size, shown = getattr(layout, key), replace(way, vision=spec.vision)
        if size > 1 and (fault := find_fault(probed, shown, **{key: size})):
            raise LayoutError(key, size, f"with pictures, {fault}")
    return replace(spec, packed=way.packed or spec.exact, whole=way.whole, attention=way.attention)


def _check_sizes(model: PreTrainedConfig, layout: ParallelismConfig) -> None:
    text = layer_configs(model)[0]
    for key, holder, parts, count in (
        ("tp_size", "rank", "attention heads", getattr(text, "num_attention_heads", None)),
        ("pp_size", "stage", "layers", getattr(text, "num_hidden_layers", None)),
    ):
        if count and (size := getattr(layout, key)) > count:
            fault = f"each {holder} needs one of its {count} {parts}, so {key} can be 1 to {count}"
            raise LayoutError(key, size, fault)


def _with_routing(
    spec: ModelSpec, config: Config, model: PreTrainedConfig, title: str
) -> ModelSpec:
    """Settles replay and the balancing loss, and checks that there are experts for them."""
    text, size = model.get_text_config(), config.parallelism.ep_size
    coef = config.train.router_loss_coef
    if coef is None:
        is_stock = config.algorithm.needs.own_loss and getattr(text, "output_router_logits", False)
        coef = getattr(text, "router_aux_loss_coef", 0) if is_stock else 0
    count = _expert_count(_probed(spec, model))
    if not count and (size > 1 or coef):
        key = f"parallelism.ep_size={size}" if size > 1 else f"train.router_loss_coef={coef}"
        raise UsageError(f"{title} cannot run at {key}: it has no experts that rlexp can route to.")
    replays = bool(count and spec.packed and config.algorithm.needs.generator)
    replays &= config.train.replay_routes and not spec.exact  # Exact routers choose alike.
    if replays and not follows_routes(_probed(spec, model)):
        console.warn(f"{title} does not choose its experts by a top-k, so routes are not replayed.")
        replays = False
    return replace(spec, replays_routes=replays, router_loss_coef=coef)


@lru_cache(maxsize=64)
def _expert_count(model: Architecture) -> int:
    return Routers(model.blank()).experts


def _check_exact(
    title: str, model: PreTrainedConfig, spec: ModelSpec, layout: ParallelismConfig
) -> None:
    way = replace(PACKED, exact=True, whole=spec.whole)
    for each in dict.fromkeys([way, replace(way, vision=spec.vision)]):
        if fault := find_fault(_probed(spec, model), each, layout.tp_size, layout.pp_size):
            raise UsageError(f"numerics=exact does not cover {title}: {fault}. Set numerics=fast.")


def _probed(spec: ModelSpec, model: PreTrainedConfig) -> Architecture:
    return Architecture.of(model, trust_remote_code=spec.trust_remote_code)
