"""Opens a run's models as far as tokenising for them takes, which needs no weights."""

from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from transformers import PreTrainedConfig

from rlexp import console
from rlexp.chat.encoding import Reader
from rlexp.chat.format import ChatFormat
from rlexp.chat.pictures import PictureFormat
from rlexp.config.mix import sources_of
from rlexp.config.schema import Config
from rlexp.datasets.items import Prompt
from rlexp.errors import UsageError
from rlexp.files.text import read_text
from rlexp.modeling.source import ModelSource, context_length, open_model
from rlexp.plan.resume import is_saved_run
from rlexp.plan.vision import NO_PICTURES, PictureNeed, check_same_picture_tokens, with_vision


@dataclass(frozen=True)
class OpenedModel:
    """A model's config and tokenizer, with the reader that turns rows into its tokens."""

    source: ModelSource
    reader: Reader


def open_models(
    config: Config,
    now: datetime,
    source: ModelSource | None = None,
    *,
    with_reference: bool = True,
    needs_weights: bool = True,
    pictures: PictureNeed = NO_PICTURES,
) -> tuple[OpenedModel, OpenedModel | None]:
    """Opens the policy, and the reference if there is one. That may be the policy itself.

    `now` is the time that chat templates see, and `source` replaces `model.name`.
    """
    policy = _open_policy(config, now, source, needs_weights, pictures)
    if not (with_reference and (wanted := config.algorithm.needs.reference)):
        return policy, None
    if wanted.name is None:
        return policy, policy
    pictures = pictures if policy.source.vision else NO_PICTURES
    reference = _open_reference(config, wanted.name, now, needs_weights, pictures, policy.source)
    if policy.source.vision and not reference.source.vision:  # Then neither may get any.
        return open_models(config, now, source, needs_weights=needs_weights)
    if not wanted.per_token:
        return policy, reference
    _check_reads_policy_tokens(config, policy, reference)
    limit = min(policy.reader.max_length, reference.reader.max_length)
    return replace(policy, reader=replace(policy.reader, max_length=limit)), reference


def _open_policy(
    config: Config,
    now: datetime,
    source: ModelSource | None,
    needs_weights: bool,
    pictures: PictureNeed,
) -> OpenedModel:
    model = config.model
    if source and model.revision:
        raise UsageError(f"model.revision is for a model on the hub, and {model.name} is a run.")
    if source and model.tokenizer:
        raise UsageError(f"model.tokenizer does not apply to {model.name}, a run with its own.")
    source = source or open_model(
        model.name,
        trust_remote_code=model.trust_remote_code,
        needs_weights=needs_weights,
        revision=model.revision,
        tokenizer_folder=model.tokenizer,
    )
    source = with_vision(config, source, pictures)
    if model.chat_template:  # Checkpoints and exports then have it, with the rest of the tokenizer.
        source.tokenizer.chat_template = _read_template(Path(model.chat_template).expanduser())
    check_length_settings(config, source.name, source.config)
    max_length = config.train.max_length or source.context_length
    return OpenedModel(source, Reader(_chat(source, config, now, model.chat_template), max_length))


def reference_role(config: Config) -> str:
    """Returns what the algorithm calls its frozen model, which is also its setting's name."""
    return wanted.role if (wanted := config.algorithm.needs.reference) else "reference"


def _open_reference(
    config: Config,
    name: str,
    now: datetime,
    needs_weights: bool,
    pictures: PictureNeed,
    policy: ModelSource,
) -> OpenedModel:
    if is_saved_run(name):
        raise UsageError(
            f"algorithm.{reference_role(config)}={name} is a run or a checkpoint. `rlexp export` "
            "it, and give the export."
        )
    trust = config.model.trust_remote_code
    source = open_model(name, trust_remote_code=trust, needs_weights=needs_weights)
    source = with_vision(config, source, pictures, policy)
    return OpenedModel(source, Reader(_chat(source, config, now), source.context_length))


def _check_reads_policy_tokens(config: Config, policy: OpenedModel, reference: OpenedModel) -> None:
    """Checks a model that scores each token which the policy samples."""
    source, role = reference.source, reference_role(config)
    _check_same_tokens(policy, source, role)
    check_length_settings(config, source.name, source.config)
    check_same_picture_tokens(policy.source, source, role)
    hello = Prompt([{"role": "user", "content": "Hello"}])
    if reference.reader.chat.prompt_ids(hello) != policy.reader.chat.prompt_ids(hello):
        console.warn(
            f"The {role} {source.name} has another chat template than the policy, and scores "
            "prompts as the policy's writes them."
        )


def _check_same_tokens(policy: OpenedModel, reference: ModelSource, role: str) -> None:
    # It may have more tokens, since it is scored over the policy's alone.
    if not policy.source.tokenizer.get_vocab().items() <= reference.tokenizer.get_vocab().items():
        raise UsageError(
            f"algorithm.{role}={reference.name} has another tokenizer than the policy, "
            f"{policy.source.name}. The two are compared token by token, which has no meaning "
            f"across tokenizers. Choose a {role} with the same tokenizer; DPO and KTO take any."
        )
    sampled = min(policy.reader.chat.vocab_size, policy.source.embedding_rows or 0)
    if (rows := reference.embedding_rows) and rows < sampled:
        token = reference.tokenizer.convert_ids_to_tokens(rows)
        raise UsageError(
            f"The policy can sample the token {token!r}, whose id is past the {rows} rows of the "
            f"embedding of algorithm.{role}={reference.name}. Resize that as the policy's."
        )


def check_length_settings(config: Config, name: str, model: PreTrainedConfig) -> None:
    check_context(name, model, "train.max_length", config.train.max_length or 0)
    if config.algorithm.needs.generator:
        new = config.sampling.max_new_tokens
        check_context(name, model, "sampling.max_new_tokens", new, spare=1)


def check_context(
    name: str, model: PreTrainedConfig, key: str, length: int, spare: int = 0
) -> None:
    if length + spare > (context := context_length(model)):
        raise UsageError(
            f"{key}={length} is past what {name} can read: its context is "
            f"{context} tokens. Set {key} to at most {context - spare}."
        )


def _read_template(file: Path) -> str:
    if not file.is_file():
        raise UsageError(f"model.chat_template: there is no file {file!s:.200}.")
    text = read_text(file)
    if file.suffix.lower() == ".json" or "messages" not in text:
        raise UsageError(
            f"model.chat_template: {file} is not a chat template. That is a Jinja file which goes "
            "over `messages`, such as a model's chat_template.jinja."
        )
    return text


def _chat(
    source: ModelSource, config: Config, now: datetime, file: str | None = None
) -> ChatFormat:
    # In a mix, each source's own arguments come with its prompts.
    shared = None if config.dataset.mix else config.dataset.chat_template_kwargs
    return ChatFormat(
        source.tokenizer,
        source.end_ids,
        use_template=any(each.dataset.chat_template for each in sources_of(config.dataset)),
        template_kwargs=(config.model.chat_template_kwargs or {}) | (shared or {}),
        now=now,
        embedding_rows=source.embedding_rows,
        template_file=file,
        pictures=PictureFormat(source.vision.processor) if source.vision else source.blindness,
    )
