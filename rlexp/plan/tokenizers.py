"""Opens a run's models as far as tokenising for them takes, which needs no weights."""

from datetime import datetime
from pathlib import Path

from transformers import PreTrainedConfig

from rlexp.chat.encoding import Reader
from rlexp.chat.format import ChatFormat
from rlexp.config.mix import sources_of
from rlexp.config.schema import Config
from rlexp.errors import UsageError
from rlexp.files.text import read_text
from rlexp.modeling.source import ModelSource, context_length, open_model
from rlexp.plan.resume import is_saved_run


def open_policy(
    config: Config,
    now: datetime | None = None,
    source: ModelSource | None = None,
    *,
    needs_weights: bool = True,
) -> tuple[ModelSource, Reader]:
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
    if model.chat_template:  # Checkpoints and exports then have it, with the rest of the tokenizer.
        source.tokenizer.chat_template = _read_template(Path(model.chat_template).expanduser())
    check_length_settings(config, source.name, source.config)
    max_length = config.train.max_length or source.context_length
    return source, Reader(_chat(source, config, now, model.chat_template), max_length)


def reference_role(config: Config) -> str:
    """Returns what the algorithm calls its frozen model, which is also its setting's name."""
    return wanted.role if (wanted := config.algorithm.needs.reference) else "reference"


def open_reference(config: Config, name: str, *, needs_weights: bool = True) -> ModelSource:
    if is_saved_run(name):
        raise UsageError(
            f"algorithm.{reference_role(config)}={name} is a run or a checkpoint. `rlexp export` "
            "it, and give the export."
        )
    trust = config.model.trust_remote_code
    return open_model(name, trust_remote_code=trust, needs_weights=needs_weights)


def reference_reader(config: Config, source: ModelSource, now: datetime | None) -> Reader:
    return Reader(_chat(source, config, now), source.context_length)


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
    source: ModelSource, config: Config, now: datetime | None, file: str | None = None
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
    )
