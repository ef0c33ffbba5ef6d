"""Decides whether a run shows its models pictures, and checks that they can take them."""

from dataclasses import dataclass, replace

from rlexp.checkpoints.folder import WITH_TOWER, Checkpoint
from rlexp.config.mix import sources_of
from rlexp.config.schema import Config
from rlexp.datasets.corpus import Corpus
from rlexp.errors import UsageError
from rlexp.modeling.probe import Architecture, find_vision
from rlexp.modeling.source import ModelSource, auto_class, has_tower, with_tower
from rlexp.modeling.vision.processor import Processor

_SIZES = (64, 64), (640, 480), (300, 900)  # at which two models must give a picture the same tokens


@dataclass(frozen=True)
class PictureNeed:
    reason: str = ""  # why the models must take pictures, if they must
    is_possible: bool = False  # whether a tool, an agent or a client may bring some
    saved_for_text: bool = False  # whether the run starts from a checkpoint that had none

    @classmethod
    def of(
        cls,
        config: Config,
        corpus: Corpus,
        saved: Checkpoint | None = None,
        *,
        serves: bool = False,
    ) -> "PictureNeed":
        """`saved` is the checkpoint whose weights are loaded, whose model must be built alike."""
        row = next((item.row for item in corpus.items if item.prompt.pictures), None)
        reason = f"{row.place} has a picture" if row else ""
        if saved and WITH_TOWER in saved.manifest.identity:
            return cls(reason or f"{saved.path} was trained with pictures")
        is_off = all(each.dataset.image_key is False for each in sources_of(config.dataset))
        return cls(reason, (serves or config.environment.is_used) and not is_off, bool(saved))


NO_PICTURES = PictureNeed()


def with_vision(
    config: Config, source: ModelSource, need: PictureNeed, policy: ModelSource | None = None
) -> ModelSource:
    """Returns a model as it is loaded for pictures, or else with the reason why it is not.

    `policy` is given for a reference or a teacher.
    """
    try:
        if not has_tower(source.config):
            raise UsageError("it reads only text")
        if not (need.reason or need.is_possible):
            raise UsageError("this run is for text alone")
        return _seeing(config, source, need, policy)
    except UsageError as refusal:
        if need.reason:
            raise UsageError(
                f"{need.reason}, and {source.name} ({source.config.model_type}) cannot be shown "
                f"one: {refusal}."
            ) from None
        if not (policy or config.model.freeze_vision):
            raise UsageError(
                f"model.freeze_vision=false has nothing to train in {source.name}: {refusal}."
            ) from None
        return replace(source, blindness=str(refusal))


def check_same_picture_tokens(policy: ModelSource, other: ModelSource, role: str) -> None:
    """Checks a model that scores the policy's own ids, pictures and all."""
    if not (policy.vision and other.vision):
        return
    ours, theirs = policy.vision.processor, other.vision.processor
    if any(ours.expansion(size) != theirs.expansion(size) for size in _SIZES):
        raise UsageError(
            f"algorithm.{role}={other.name} gives a picture other tokens than the policy does. The "
            f"two are compared token by token, so choose a {role} with the same processor."
        )


def _seeing(
    config: Config, source: ModelSource, need: PictureNeed, policy: ModelSource | None
) -> ModelSource:
    whole, trust = with_tower(source.config), config.model.trust_remote_code
    if not policy and need.saved_for_text and auto_class(whole) is not auto_class(source.config):
        raise UsageError("the checkpoint has only its text model. Its export has the tower too")
    is_akin = not policy or policy.config.model_type == source.config.model_type
    options = (config.model.processor_kwargs or {}) if is_akin else {}
    processor = Processor.open(source.name, source.revision, trust, options)
    vision = find_vision(Architecture.of(whole, trust_remote_code=trust), processor)
    vision = replace(vision, trains=not (policy or config.model.freeze_vision))
    if processor.own.chat_template and not source.tokenizer_folder:
        source.tokenizer.chat_template = processor.own.chat_template  # The other may show none.
    return replace(source, config=whole, vision=vision)
