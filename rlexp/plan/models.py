"""Checks that a run's models can take its layout and lengths, and decides how to load them."""

from dataclasses import dataclass, replace
from datetime import datetime

from transformers import PreTrainedConfig

from rlexp.chat.encoding import Reader
from rlexp.config.schema import Config, ParallelismConfig
from rlexp.datasets.items import Prompt
from rlexp.errors import UsageError
from rlexp.modeling.loading import ModelSpec
from rlexp.modeling.probe import find_fault
from rlexp.modeling.source import ModelSource
from rlexp.plan.adapters import plan_adapter
from rlexp.plan.tokenizers import (
    check_length_settings,
    open_policy,
    open_reference,
    reference_reader,
    reference_role,
)


@dataclass(frozen=True)
class Model:
    source: ModelSource
    spec: ModelSpec
    reader: Reader


def check_policy(
    config: Config,
    dtype: str,
    notes: list[str],
    now: datetime | None = None,
    source: ModelSource | None = None,
) -> Model:
    """Opens the policy, and checks it against the layout.

    `now` is the time that the chat template sees, and `source` replaces `model.name`.
    """
    source, reader = open_policy(config, now, source)
    return Model(source, policy_spec(config, source.name, source.config, dtype, notes), reader)


def policy_spec(
    config: Config, name: str, model: PreTrainedConfig, dtype: str, notes: list[str]
) -> ModelSpec:
    title = f"{name} ({model.model_type})"
    if refusal := _refusal(model, config):
        raise UsageError(f"{title} {refusal} Data parallelism takes any model.")
    exact, fault = config.numerics == "exact", None
    if exact:
        _check_exact(title, model, config, config.parallelism)
    elif fault := _packing_fault(model, config):
        notes.append(f"{title} runs one sequence at a time, with its own cache: {fault}")
    spec = ModelSpec(
        name,
        packed=not fault,
        dtype=dtype,
        tie_word_embeddings=config.model.tie_word_embeddings,
        trust_remote_code=config.model.trust_remote_code,
        exact=exact,
        revision=config.model.revision,
        tokenizer_folder=config.model.tokenizer,
    )
    return replace(spec, adapter=plan_adapter(config, spec, model, notes))


def check_reference(
    config: Config, policy: Model, notes: list[str], now: datetime | None = None
) -> Model | None:
    if (wanted := config.algorithm.needs.reference) is None:
        return None
    if wanted.name is None:
        return policy
    source = open_reference(config, wanted.name)
    reader = reference_reader(config, source, now)
    if wanted.per_token:
        _check_same_tokens(policy, source, wanted.role)
        check_length_settings(config, source.name, source.config)
        if _writes_other_prompts(policy, reader):
            notes.append(
                f"The {wanted.role} {source.name} has another chat template than the policy, and "
                "scores prompts as the policy's writes them."
            )
    spec = reference_spec(config, replace(policy.spec, name=source.name), source.config, notes)
    if spec.exact:
        layout = config.parallelism if spec.sharded else ParallelismConfig.of()
        _check_exact(f"the {wanted.role} {source.name}", source.config, config, layout)
    return Model(source, spec, reader)


def within_reach(config: Config, policy: Model, reference: Model | None) -> Model:
    """Limits the policy's sequences to what a model that scores each of their tokens can read."""
    wanted = config.algorithm.needs.reference
    if not (reference and wanted and wanted.per_token and reference is not policy):
        return policy
    limit = min(policy.reader.max_length, reference.reader.max_length)
    return replace(policy, reader=replace(policy.reader, max_length=limit))


def reference_spec(
    config: Config, like: ModelSpec, model: PreTrainedConfig, notes: list[str]
) -> ModelSpec:
    """Decides how a reference that is another model is cut. `like` gives its name and numerics."""
    spec = replace(
        like, tie_word_embeddings=None, revision=None, adapter=None, tokenizer_folder=None
    )
    if not (refusal := _refusal(model, config)):
        return replace(spec, packed=not _packing_fault(model, config))
    notes.append(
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


def _writes_other_prompts(policy: Model, reference: Reader) -> bool:
    hello = Prompt([{"role": "user", "content": "Hello"}])
    return reference.chat.prompt_ids(hello) != policy.reader.chat.prompt_ids(hello)


def _check_same_tokens(policy: Model, reference: ModelSource, role: str) -> None:
    # It may have more tokens, since it is scored over the policy's alone.
    if not policy.source.tokenizer.get_vocab().items() <= reference.tokenizer.get_vocab().items():
        raise UsageError(
            f"algorithm.{role}={reference.name} has another tokenizer than the policy, "
            f"{policy.source.name}. The two are compared token by token, which has no meaning "
            f"across tokenizers. Choose a {role} with the same tokenizer; only DPO accepts any."
        )
    sampled = min(policy.reader.chat.vocab_size, policy.source.embedding_rows or 0)
    if (rows := reference.embedding_rows) and rows < sampled:
        token = reference.tokenizer.convert_ids_to_tokens(rows)
        raise UsageError(
            f"The policy can sample the token {token!r}, whose id is past the {rows} rows of the "
            f"embedding of algorithm.{role}={reference.name}. Resize that as the policy's."
        )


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
