"""Takes pictures through a chat template, and from there to token ids.

The template gets each as a typed part, and writes the processor's token for it. That is swapped
back for the picture's mark, so a rendered text is as short as without pictures and still tells
them apart. Marks are expanded only as a text is tokenised.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from rlexp.batching.picture_ids import with_picture_ids
from rlexp.datasets.messages import Conversation
from rlexp.datasets.picture_marks import marks_in, pieces, readable, with_parts
from rlexp.errors import UsageError
from rlexp.files.pictures import Picture, PictureError
from rlexp.types import Tokens

if TYPE_CHECKING:
    from rlexp.modeling.vision.processor import Expansion, Processor


class PictureFormat:
    def __init__(self, processor: "Processor") -> None:
        self.processor = processor
        # The pictures of the prompts that are being tokenised, by code.
        self._known = WeakValueDictionary[int, Picture]()

    def __reduce__(self) -> tuple[Any, ...]:
        return PictureFormat, (self.processor,)

    def note(self, pictures: Sequence[Picture]) -> None:
        """Lets marks of these pictures be tokenised, for as long as the caller holds them."""
        self._known.update({picture.code: picture for picture in pictures})

    def render(
        self,
        spelled: Conversation,
        pictures: Sequence[Picture],
        apply: Callable[[Conversation], str],
    ) -> str:
        """Renders messages whose texts, or whose parts' texts, have marks."""
        marks = [found for each in spelled for found in marks_in(_text_of(each))]
        first, *rest = apply(with_image_parts(spelled, pictures)).split(self.processor.token)
        if len(rest) != len(marks):
            raise UsageError(
                f"the chat template writes {self.processor.token} {len(rest)} times for "
                f"{len(marks)} pictures. Either it leaves some out, as it may in a system "
                "message, or a text holds that token."
            )
        return first + "".join(map(str.__add__, marks, rest))

    def encode(self, text: str, tokenise: Callable[[str], Tokens]) -> Tokens:
        """Tokenises a text as the processor does, and gives each picture ids of its own."""
        parts = list(pieces(text, self._known))
        if self.processor.token in readable(text, ""):
            raise UsageError(self._stray(self.processor.token))
        expansions = {p: self.expansion(p) for p in parts if isinstance(p, Picture)}
        ids = tokenise("".join(p if isinstance(p, str) else expansions[p].text for p in parts))
        counts = [(p, expansions[p].features) for p in parts if isinstance(p, Picture)]
        if ids.count(self.processor.placeholder) != sum(count for _, count in counts):
            raise UsageError(self._stray("placeholder"))
        return with_picture_ids(ids, self.processor.placeholder, counts)

    def expansion(self, picture: Picture) -> "Expansion":
        """Returns a picture's tokens. It refuses one that is damaged or that the processor does."""
        try:
            return self.processor.expansion(picture.size)
        except PictureError as error:
            raise UsageError(f"a picture {error}.") from None

    @staticmethod
    def _stray(token: str) -> str:
        return (
            f"a text holds the model's {token} for a picture, and no picture goes with it. For a "
            "run without pictures, set dataset.image_key=false."
        )


def with_image_parts(spelled: Conversation, pictures: Sequence[Picture]) -> Conversation:
    """Gives each mark the part that a chat template takes for a picture."""
    plain = [each | {"content": _text_of(each)} for each in spelled]
    pairs = zip(spelled, with_parts(plain, pictures, lambda _: {"type": "image"}), strict=True)
    return [new if isinstance(new["content"], list) else old for old, new in pairs]


def with_counted_runs(ids: Tokens, texts: Sequence[str]) -> tuple[str, ...]:
    """Changes tokens' texts, so that a run of features reads as its first one and their count."""
    found = list[str]()
    for is_picture, run in itertools.groupby(ids, lambda each: each < 0):
        own = texts[len(found) : len(found) + len(list(run))]
        found += [f"{own[0]} x {len(own)}", *[""] * (len(own) - 1)] if is_picture else own
    return tuple(found)


def _text_of(message: dict[str, Any]) -> str:
    content = message["content"] or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)
