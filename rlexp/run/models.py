"""Checks that a run's models can take its layout and lengths, and decides how to load them."""

from dataclasses import dataclass, replace

from rlexp.config.schema import Config, DpoConfig, GrpoConfig
from rlexp.data.chat import ChatFormat
from rlexp.data.encoding import Reader
from rlexp.errors import UsageError
from rlexp.modeling.loading import ModelSpec
from rlexp.modeling.probe import find_fault
from rlexp.modeling.source import ModelSource, open_model


@dataclass(frozen=True)
class Model:
    source: ModelSource
    spec: ModelSpec
    reader: Reader


def check_policy(config: Config, dtype: str, notes: list[str]) -> Model:
    source = open_model(config.model.name, trust_remote_code=config.model.trust_remote_code)
    max_length = config.train.max_length or source.context_length
    _check_context(source, "train.max_length", max_length)
    if isinstance(config.algorithm, GrpoConfig):
        _check_context(source, "sampling.max_new_tokens", config.sampling.max_new_tokens, spare=1)

    tp_size = config.parallelism.tp_size
    fault = _layout_fault(source, config, tp_size)
    if fault and tp_size > 1:
        raise UsageError(f"{_title(source)} cannot run at parallelism.tp_size={tp_size}: {fault}")
    if fault:
        notes.append(f"{_title(source)} runs one sequence at a time, with its own cache: {fault}")

    tying = config.model.tie_word_embeddings
    if tying and not getattr(source.config, "tie_word_embeddings", False):
        notes.append(
            "model.tie_word_embeddings=true throws this model's trained head away. Expect reward "
            "to collapse while token_mult_prob_error stays at 1."
        )
    spec = ModelSpec(
        source.name,
        packed=not fault,
        dtype=dtype,
        tie_word_embeddings=tying,
        trust_remote_code=config.model.trust_remote_code,
    )
    return Model(source, spec, Reader(_chat(source, config), max_length))


def check_reference(config: Config, policy: Model, notes: list[str]) -> Model | None:
    algorithm = config.algorithm
    penalised = isinstance(algorithm, GrpoConfig) and algorithm.kl_coef > 0
    if not (isinstance(algorithm, DpoConfig) or penalised):
        return None
    name = getattr(algorithm, "reference", None)
    if name is None:
        return policy
    source = open_model(name, trust_remote_code=config.model.trust_remote_code)
    if penalised:
        _check_same_tokens(policy, source)

    tp_size = config.parallelism.tp_size
    fault = _layout_fault(source, config, tp_size)
    spec = replace(policy.spec, name=source.name, packed=not fault, tie_word_embeddings=None)
    if fault and tp_size > 1:
        notes.append(f"Each rank holds all of the reference {_title(source)}: {fault}")
        spec = replace(spec, sharded=False, packed=not _layout_fault(source, config, 1))
    return Model(source, spec, Reader(_chat(source, config), source.context_length))


def _check_same_tokens(policy: Model, reference: ModelSource) -> None:
    if reference.tokenizer.get_vocab() != policy.source.tokenizer.get_vocab():
        raise UsageError(
            f"algorithm.reference={reference.name} has another tokenizer than the policy. "
            "GRPO's KL penalty compares the two token by token, which has no meaning across "
            "tokenizers. Choose a reference with the same tokenizer; DPO accepts any."
        )
    _check_context(reference, "train.max_length", policy.reader.max_length)


def _check_context(source: ModelSource, key: str, length: int, spare: int = 0) -> None:
    if length + spare > source.context_length:
        raise UsageError(
            f"{key}={length} is past what {source.name} can read: its context is "
            f"{source.context_length} tokens. Set {key} to at most {source.context_length - spare}."
        )


def _layout_fault(source: ModelSource, config: Config, tp_size: int) -> str | None:
    heads = getattr(source.config.get_text_config(), "num_attention_heads", None)
    if heads and tp_size > heads:
        return (
            f"each rank needs one of its {heads} attention heads, so tp_size can be 1 to {heads}."
        )
    fault = find_fault(source.config, tp_size, trust_remote_code=config.model.trust_remote_code)
    return fault and f"{fault}.{' It runs at tp_size 1.' * (tp_size > 1)}"


def _chat(source: ModelSource, config: Config) -> ChatFormat:
    return ChatFormat(
        source.tokenizer,
        source.end_ids,
        use_template=config.dataset.chat_template,
        template_kwargs=config.dataset.chat_template_kwargs,
    )


def _title(source: ModelSource) -> str:
    return f"{source.name} ({source.config.model_type})"
