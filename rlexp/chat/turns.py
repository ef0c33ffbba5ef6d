"""A reply as a model must write it, and the format of a model that has no chat template."""

from dataclasses import dataclass

from rlexp.chat.message_keys import key_notes
from rlexp.chat.reasoning import field_of
from rlexp.datasets.items import Prompt
from rlexp.datasets.messages import Message
from rlexp.errors import UsageError

Notes = frozenset[str]  # warnings about how a row is put to the model, each a whole sentence


@dataclass(frozen=True)
class Turn:
    before: str  # all that the model reads
    text: str  # what it writes then, up to its end token
    end: int | None
    notes: Notes = frozenset()


@dataclass(frozen=True)
class PlainFormat:
    """Messages are parted by blank lines, and each reply ends with the end-of-text token."""

    name: str  # the model's
    end: int | None
    end_text: str
    by_choice: bool  # whether the model has a template

    def prompt(self, prompt: Prompt) -> tuple[str, Notes]:
        # A prompt stored as a string runs straight into its reply, as in TRL.
        after = {
            "user": "\n\n" if prompt.conversational else "",
            "assistant": f"{self.end_text}\n\n",
        }
        text = "".join(m["content"] + after.get(m["role"], "\n\n") for m in prompt.messages)
        notes = set()
        if prompt.conversational and not (self.by_choice or prompt.plain):
            notes.add(
                f"{self.name} has no chat template, so it is taught conversations as plain text: "
                f"no roles, a blank line after each message, and {self.end_text} after each reply. "
                "model.chat_template=FILE gives it a template."
            )
        if prompt.tools:
            notes.add("Plain text has no place for the tools, so they are unused.")
        if prompt.template_kwargs:
            notes.add("With no chat template, chat_template_kwargs are unused.")
        return text, frozenset(notes).union(*map(self._check, prompt.messages))

    def turn(self, prompt: Prompt, reply: Message) -> Turn:
        before, notes = self.prompt(prompt)
        return Turn(before, reply["content"], self.end, notes | self._check(reply))

    def _check(self, message: Message) -> Notes:
        if message.get("tool_calls"):
            raise UsageError(
                "plain text cannot hold a tool call. Use a chat template that writes calls: "
                "model.chat_template=FILE, with dataset.chat_template=true."
            )
        unused = ["Plain text has no place for a reply's reasoning, so it is unused."]
        return key_notes([message]).union(unused if field_of(message) else ())
