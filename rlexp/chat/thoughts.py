"""Parts a sampled turn into its thought and its reply, by the markers of the chat template."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from rlexp.chat.dialect import ANSWER, QUESTION, calling
from rlexp.chat.marks import AGAIN, SAID
from rlexp.chat.reasoning import CLOSE, OPEN
from rlexp.chat.renderer import Renderer
from rlexp.chat.shapes import SWITCHES
from rlexp.datasets.items import Prompt
from rlexp.datasets.messages import REASONING_KEYS
from rlexp.errors import UsageError

_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|\u25c1/?\w+\u25b7")
# For templates that drop every thought which they are given, as DeepSeek-R1's does.
_USUAL = ((OPEN, CLOSE), ("<|channel>thought", "<channel|>"), ("[THINK]", "[/THINK]"))


@dataclass(frozen=True)
class ThoughtMarkers:
    """gpt-oss, for example, writes `<|channel|>analysis<|message|>` THOUGHT `<|end|>`, and then
    a header that ends in `<|channel|>final<|message|>` before its reply."""

    open: str
    close: str
    reply_open: str = ""  # where the reply has a header of its own

    @property
    def tags(self) -> list[str]:
        return _TAG.findall(self.open + self.close + self.reply_open)

    def split(self, before: str, text: str) -> tuple[str, str]:
        """Returns a turn's thought, and the rest of it. A thought that never ends leaves no rest.

        `before` is the end of the prompt, which may have opened the thought, or a part of its tag.
        """
        for marker in (self.open, self.reply_open):
            starts = (marker[:length] for length in range(len(marker), 0, -1))
            lead = next((each for each in starts if before.rstrip().endswith(each)), "")
            text = lead + text if (lead + text).startswith(marker) else text
        if not self.reply_open:  # Then only a thought ends so, even if the model did not open it.
            thought, close, rest = text.rpartition(self.close)
            rest, _, unfinished = rest.partition(self.open)
            said, opener, inner = thought.partition(self.open)
            thought = inner if opener else said
            return (thought + unfinished).strip(), (said if opener and close else "") + rest
        span = re.compile(f"{re.escape(self.open)}(.*?)(?:{re.escape(self.close)}|\\Z)", re.DOTALL)
        return "\n".join(span.findall(text)).strip(), span.sub("", text)

    def reply(self, rest: str, *, follows_other: bool) -> str:
        """Takes the header off what `split` left. Without one, only a turn's start is a reply."""
        if not self.reply_open:
            return rest
        _, header, reply = rest.rpartition(self.reply_open)
        return reply if header or not follows_other else ""


def find_thought_markers(renderer: Renderer, added: Collection[str]) -> ThoughtMarkers | None:
    """Renders a marked thought to find what stands around it. None means that it has no form."""
    asked = Prompt([QUESTION], template_kwargs=dict.fromkeys(SWITCHES, True))
    thought = dict.fromkeys(REASONING_KEYS, AGAIN)
    for turn in (ANSWER, calling(1)):  # Gemma 4 keeps a thought only before a call.
        with suppress(UsageError):
            before, found, after = renderer.render(asked, turn | thought).partition(AGAIN)
            between = after.partition(SAID)[0] if SAID in after else ""
            if found and (close := _TAG.search(after)) and (opener := _opener(before, between)):
                header = between[close.end() :]
                return ThoughtMarkers(opener, close[0], _opener(header, opener))
    known = (pair for pair in _USUAL if any(t in renderer.source or t in added for t in pair))
    return next((ThoughtMarkers(*pair) for pair in known), None)


def _opener(before: str, elsewhere: str) -> str:
    """Returns the shortest end of a text that starts with a tag, and is not found `elsewhere`."""
    ends = (before[tag.start() :].rstrip() for tag in reversed(list(_TAG.finditer(before))))
    return next((end for end in ends if end not in elsewhere), "")
