"""Calls a tokenizer's chat template, and spells the messages as that template wants them."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from jinja2 import TemplateError

from rlexp.chat.dialect import find_dialect
from rlexp.chat.marks import marked_tool
from rlexp.chat.pictures import PictureFormat
from rlexp.datasets.items import Prompt
from rlexp.datasets.messages import Conversation
from rlexp.datasets.tools import Tool
from rlexp.errors import UsageError

_FAULTS = (TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError)


class Renderer:
    def __init__(
        self,
        tokenizer: Any,
        kwargs: Mapping[str, Any],
        title: str,
        pictures: PictureFormat | None = None,
    ) -> None:
        self._tokenizer, self.kwargs, self.title = tokenizer, kwargs, title
        self._pictures = pictures
        source = kwargs.get("chat_template") or tokenizer.chat_template
        named = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {}
        self.source = "".join(named.values()) or source
        self.dialect = find_dialect(self._try, partial(self._try, tools=[marked_tool()]))

    def arguments(self, prompt: Prompt) -> dict[str, Any]:
        """Returns what `apply_chat_template` takes beside the messages."""
        tools = {"tools": list(prompt.tools)} if prompt.tools else {}
        return {**self.kwargs, **(prompt.template_kwargs or {}), **tools}

    def render(self, prompt: Prompt, *replies: dict[str, Any]) -> str:
        """Renders a prompt and its replies. With no reply, it ends in the generation prompt."""
        spelled = self.dialect.spell([*prompt.messages, *replies])
        apply = partial(self._apply, reply_follows=not replies, arguments=self.arguments(prompt))
        if self._pictures and prompt.pictures:
            return self._pictures.render(spelled, prompt.pictures, apply)
        return apply(spelled)

    def attempt(self, messages: Conversation, tools: Sequence[Tool] = ()) -> str:
        """Renders whole turns, or returns "" if the template refuses them."""
        return self._try(self.dialect.spell(messages), tools)

    def _try(self, spelled: Conversation, tools: Sequence[Tool] = ()) -> str:
        try:
            return self._apply(spelled, False, self.arguments(Prompt([], tools=tools)))
        except UsageError:
            return ""

    def _apply(self, spelled: Conversation, reply_follows: bool, arguments: dict[str, Any]) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                spelled, tokenize=False, add_generation_prompt=reply_follows, **arguments
            )
        except _FAULTS as error:
            roles = ", ".join(message["role"] for message in spelled)
            raise UsageError(f"{self.title} refuses a conversation of {roles}: {error}") from None
