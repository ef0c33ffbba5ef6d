"""A model's own processor, which turns a picture into pixels and into the tokens that hold it."""

import inspect
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import PIL.Image
from torch import Tensor
from transformers import PROCESSOR_MAPPING, AutoConfig, AutoProcessor

from rlexp.batching.picture_ids import MAX_FEATURES
from rlexp.errors import UsageError, did_you_mean, first_line
from rlexp.types import Tokens

_USUAL_SIZE = 512, 512
_OTHER_PLACEHOLDERS = ("video_token_id", "audio_token_id")
# None of these changes how many tokens a picture gets, and they take most of the time.
_ONLY_SIZES = {"do_rescale": False, "do_normalize": False, "resample": PIL.Image.Resampling.NEAREST}


@dataclass(frozen=True)
class Expansion:
    """What takes the place of the processor's token in a text."""

    text: str
    features: int  # how many of its tokens are placeholders


@dataclass(frozen=True)
class Processor:
    """It names the files, and each process loads them once."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    options: str = "{}"  # model.processor_kwargs, as JSON
    stamp: int = 0  # of its folder's files, so that what is cached by it does not outlive them

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @classmethod
    def open(
        cls, name: str, revision: str | None, trust_remote_code: bool, options: Mapping[str, Any]
    ) -> "Processor":
        """Loads it, or says why that fails in a phrase about the model."""
        stamp = max((file.stat().st_mtime_ns for file in Path(name).glob("*.json")), default=0)
        processor = cls(name, revision, trust_remote_code, json.dumps(options), stamp)
        _load(processor)
        try:
            processor.expansion(_USUAL_SIZE)
        except UsageError as error:
            advice = " Check model.processor_kwargs" * bool(options)
            raise UsageError(f"{error}{advice}".rstrip(".")) from None
        return processor

    @property
    def kwargs(self) -> dict[str, Any]:
        return json.loads(self.options)

    @property
    def own(self) -> Any:
        """transformers' processor."""
        return _load(self)

    @cached_property
    def config(self) -> Any:
        source = {"revision": self.revision, "trust_remote_code": self.trust_remote_code}
        return AutoConfig.from_pretrained(self.name, **source)

    @property
    def token(self) -> str:
        """What a chat template writes for a picture, and the processor expands."""
        return str(self.own.image_token)

    @property
    def placeholder(self) -> int:
        """The id in whose place the model puts a feature."""
        return self.config.image_token_id

    @cached_property
    def reserved(self) -> Tokens:
        """The ids that call for a picture, a video or a sound, and so cannot be a reply's."""
        own = self.own.tokenizer.convert_tokens_to_ids(self.token)
        others = (getattr(self.config, key, None) for key in _OTHER_PLACEHOLDERS)
        return tuple(sorted({self.placeholder, own, *filter(None, others)}))

    @cached_property
    def values_per_feature(self) -> float:
        """How many values of pixels the tower reads for each feature that it gives."""
        inputs = self(self.token, [PIL.Image.new("RGB", _USUAL_SIZE)], **_ONLY_SIZES)
        return inputs["pixel_values"].numel() / int((inputs["input_ids"] == self.placeholder).sum())

    def __call__(
        self, text: str, images: Sequence[PIL.Image.Image], **more: Any
    ) -> dict[str, Tensor]:
        """Returns the model's inputs for one sequence, in which `token` stands for each image."""
        options = self.kwargs | more
        return dict(
            self.own(
                text=[text],
                images=[list(images)],
                add_special_tokens=False,
                return_tensors="pt",
                **options,
            )
        )

    @lru_cache(maxsize=2**16)  # noqa: B019 - It holds only a few names.
    def expansion(self, size: tuple[int, int]) -> Expansion:
        """Asks the processor for the tokens of a picture of this width and height."""
        blank = PIL.Image.new("RGB", size)
        try:
            ids = self(self.token, [blank], **_ONLY_SIZES)["input_ids"][0]
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            raise UsageError(
                f"the model's processor refuses a picture of {size[0]:,} x {size[1]:,} pixels "
                f"({first_line(error)})."
            ) from None
        if (features := int((ids == self.placeholder).sum())) > MAX_FEATURES:
            raise UsageError(
                f"a picture has {features:,} tokens, and the limit is {MAX_FEATURES:,}. "
                "model.processor_kwargs can make it smaller."
            )
        text = self.own.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return Expansion(sys.intern(text), features)


@lru_cache(maxsize=8)
def _load(processor: Processor) -> Any:
    options = processor.kwargs
    source = {"revision": processor.revision, "trust_remote_code": processor.trust_remote_code}
    try:
        try:
            own = AutoProcessor.from_pretrained(processor.name, **source, **options)
        except ImportError:
            kind = _without_video(PROCESSOR_MAPPING[type(processor.config)])
            own = kind.from_pretrained(processor.name, **source, **options)
    except (ImportError, OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        needs = "torchvision" in f"{error} {error.__cause__}".lower()
        raise UsageError(
            "its processor needs torchvision. In a clone of rlexp: pip install '.[vision]'"
            if needs
            else f"its processor does not load ({first_line(error)})"
        ) from None
    if not (hasattr(own, "image_processor") and getattr(own, "image_token", None)):
        raise UsageError("it has no processor that puts a picture in the place of a token")
    known = [*inspect.get_annotations(own.image_processor.valid_kwargs)]
    if key := next((key for key in options if key not in known), None):
        raise UsageError(
            f"its processor has no setting {key}, which is in model.processor_kwargs."
            f"{did_you_mean(key, known)} It has {', '.join(known)}"
        )
    return own


@cache
def _without_video(kind: Any) -> Any:
    """Returns a processor's class less its part for video, which alone may need torchvision."""
    parts = [name for name in kind.get_attributes() if name != "video_processor"]
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: parts)})
