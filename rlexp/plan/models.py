"""Checks that a run's models can take its layout, and decides how to load them."""

from dataclasses import dataclass, replace

from transformers import PreTrainedConfig

from rlexp import console
from rlexp.config.schema import Config, ParallelismConfig
from rlexp.errors import UsageError
from rlexp.modeling.loading import ModelSpec
from rlexp.modeling.probe import find_fault
from rlexp.plan.adapters import plan_adapter
from rlexp.plan.tokenizers import OpenedModel, reference_role


@dataclass(frozen=True)
class Model(OpenedModel):
    spec: ModelSpec  # how the ranks load it


def policy_spec(config: Config, name: str, model: PreTrainedConfig, dtype: str) -> ModelSpec:
    """Probes the policy under the run's layout, and decides how the ranks load it."""
    title = f"{name} ({model.model_type})"
    if refusal := _refusal(model, config):
        advice = "Data parallelism takes any model: set parallelism.world_size in its place."
        raise UsageError(f"{title} {refusal} {advice}")
    exact = config.numerics == "exact"
    packed = exact or not _packing_fault(model, config)
    if exact:
        _check_exact(title, model, config, config.parallelism)
    elif not packed:
        console.warn(
            f"{title} runs one sequence at a time, which is slower, since rlexp cannot pack its "
            "sequences together. What it learns is not affected."
        )
    spec = ModelSpec(
        name,
        packed=packed,
        dtype=dtype,
        tie_word_embeddings=config.model.tie_word_embeddings,
        trust_remote_code=config.model.trust_remote_code,
        exact=exact,
        revision=config.model.revision,
        tokenizer_folder=config.model.tokenizer,
    )
    return replace(spec, adapter=plan_adapter(config, spec, model))


def plan_reference(config: Config, policy: Model, opened: OpenedModel | None) -> Model | None:
    """Decides how the reference is loaded. One that is the policy's own start is that model."""
    if opened is None:
        return None
    if opened.source is policy.source:
        return policy
    source = opened.source
    spec = reference_spec(config, replace(policy.spec, name=source.name), source.config)
    if spec.exact:
        layout = config.parallelism if spec.sharded else ParallelismConfig.of()
        _check_exact(f"the {reference_role(config)} {source.name}", source.config, config, layout)
    return Model(source, opened.reader, spec)


def reference_spec(config: Config, like: ModelSpec, model: PreTrainedConfig) -> ModelSpec:
    """Decides how a reference that is another model is cut. `like` gives its name and numerics."""
    spec = replace(
        like, tie_word_embeddings=None, revision=None, adapter=None, tokenizer_folder=None
    )
    if not (refusal := _refusal(model, config)):
        return replace(spec, packed=not _packing_fault(model, config))
    console.warn(
        f"The {reference_role(config)} {spec.name} is data-parallel over all ranks. It {refusal}"
    )
    return replace(spec, sharded=False, packed=not layout_fault(model, config))


def _check_exact(
    title: str, model: PreTrainedConfig, config: Config, layout: ParallelismConfig
) -> None:
    trust = config.model.trust_remote_code
    sizes = layout.tp_size, layout.pp_size
    if fault := find_fault(model, *sizes, trust_remote_code=trust, exact=True):
        raise UsageError(f"numerics=exact does not cover {title}: {fault}. Set numerics=fast.")


def _refusal(model: PreTrainedConfig, config: Config) -> str | None:
    layout = config.parallelism
    trials = {"tp_size": {"tp_size": layout.tp_size}, "pp_size": {"pp_size": layout.pp_size}}
    for key in ("tp_size", "pp_size", "cp_size"):
        size = getattr(layout, key)
        if size > 1 and (fault := layout_fault(model, config, **trials.get(key, {}))):
            return f"cannot run at parallelism.{key}={size}: {fault}"
    return None


def _packing_fault(model: PreTrainedConfig, config: Config) -> str | None:
    """Returns why a model cannot be packed, or None. One that can be cut has passed already."""
    return layout_fault(model, config) if config.parallelism.ranks_per_replica == 1 else None


def layout_fault(
    model: PreTrainedConfig, config: Config, *, tp_size: int = 1, pp_size: int = 1
) -> str | None:
    heads = getattr(model.get_text_config(), "num_attention_heads", None)
    layers = getattr(model.get_text_config(), "num_hidden_layers", None)
    if heads and tp_size > heads:
        return (
            f"each rank needs one of its {heads} attention heads, so tp_size can be 1 to {heads}."
        )
    if layers and pp_size > layers:
        return f"each stage needs one of its {layers} layers, so pp_size can be 1 to {layers}."
    fault = find_fault(model, tp_size, pp_size, trust_remote_code=config.model.trust_remote_code)
    return fault and f"{fault}."
