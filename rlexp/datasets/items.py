"""A parsed row. It is still text, with no chat template applied."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rlexp.datasets.messages import Conversation, Message
from rlexp.datasets.picture_marks import carried, readable
from rlexp.datasets.rows import Row
from rlexp.datasets.tools import Tool
from rlexp.files.pictures import Picture


@dataclass(frozen=True, slots=True)
class Prompt:
    messages: Conversation
    conversational: bool = False  # whether the row itself held messages
    verbatim: bool = False  # the start of a text, which no chat template may wrap
    tools: Sequence[Tool] = ()
    template_kwargs: Mapping[str, Any] | None = None  # the row's own override the dataset's
    plain: bool = False  # whether its dataset does without the chat template
    has_environment: bool = False  # If so, its tools can be run, and the model must be shown them.
    pictures: tuple[Picture, ...] = ()  # that marks stand for, here or in the row's later turns
    # Its texts as the row states them, without dataset.template or dataset.system_prompt.
    stated: tuple[str, ...] = field(default=(), compare=False)

    @property
    def question(self) -> str:
        return readable(self.messages[-1]["content"])

    def showing(self, texts: Iterable[str]) -> "Prompt":
        """Returns it with the pictures that came with later texts, such as a tool's."""
        return replace(self, pictures=self.pictures + carried(texts))

    @property
    def transcript(self) -> str:
        """The messages as plain text, with their roles if there are several."""
        if len(self.messages) == 1:
            return self.question
        return readable("\n\n".join(f"{m['role']}: {m['content']}" for m in self.messages))


@dataclass(frozen=True, slots=True)
class Item:
    row: Row
    prompt: Prompt
    answer: str | None = None  # a problem's
    replies: tuple[str, ...] = ()  # a pair's: chosen, rejected. Or a single one.
    turns: Conversation | None = None  # a demonstration's, from the first assistant turn on
    other_answers: tuple[str, ...] = ()  # further accepted answers
    reply_messages: tuple[Message, ...] = ()  # the replies, if either has more than content
    unused: tuple[str, ...] = ()  # columns that the model will not see
    source: str = ""  # its name in dataset.mix
    is_read_whole: bool = False  # by an environment's class, so any column may set the task
    labels: tuple[str, ...] = ()  # of the replies, each good or bad

    @property
    def answers(self) -> tuple[str, ...]:
        return (self.answer or "", *self.other_answers)
