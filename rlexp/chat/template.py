"""What a model must write, under its chat template, for a message to be rendered."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

from rlexp.chat import reasoning
from rlexp.chat.dialect import ANSWER, QUESTION
from rlexp.chat.endings import EndingFinder
from rlexp.chat.marks import after, marked_tool, shape_of
from rlexp.chat.message_keys import key_notes
from rlexp.chat.renderer import Renderer
from rlexp.chat.shapes import (
    ReplyShape,
    doubles_earlier_thoughts,
    mismatch_note,
    prompt_notes,
    reply_shape,
)
from rlexp.chat.thoughts import find_thought_markers
from rlexp.chat.turns import Notes, Turn
from rlexp.datasets.items import Prompt
from rlexp.datasets.messages import Message
from rlexp.errors import UsageError


class ChatTemplate:
    def __init__(
        self,
        renderer: Renderer,
        added_tokens: Mapping[str, int],
        end_ids: Collection[int],
        end_of_text: int | None,
    ) -> None:
        self.renderer, self._end_of_text = renderer, end_of_text
        exchange = self.renderer.render(Prompt([QUESTION]), ANSWER)  # A broken template fails here.
        finder, attempt = EndingFinder(added_tokens, end_ids), self.renderer.attempt
        self.ending = finder.of_reply(attempt)
        self.call_ending = finder.of_call(partial(attempt, tools=[marked_tool()]), self.ending)
        self.stop_ids = {each.token for each in (self.ending, self.call_ending)}
        tags = {reasoning.OPEN, reasoning.CLOSE}  # A prompt may well ask for these.
        self._markers = {match[0] for match in finder.within(exchange)} - tags
        self.thoughts = find_thought_markers(renderer, added_tokens)
        self._notes: dict[object, Notes] = {}
        self._shapes: dict[object, ReplyShape] = {}
        self._doubles: dict[object, bool] = {}

    def prompt(self, prompt: Prompt) -> tuple[str, Notes]:
        prompt = self._with_single_tags(prompt)
        text = self.renderer.render(prompt)
        if (key := _key(prompt)) not in self._notes:
            self._notes[key] = prompt_notes(self.renderer, prompt)
        notes = self._notes[key] | key_notes(prompt.messages, self.renderer.source)
        asked = [m["content"] for m in prompt.messages if m["role"] in ("user", "system")]
        if found := sorted(m for m in self._markers if any(m in content for content in asked)):
            notes |= {
                f"A prompt holds the chat template's own {found[0]}, and is wrapped in the "
                "template again. For prompts that are templated already, set "
                "dataset.chat_template=false."
            }
        return text, notes

    def turn(self, prompt: Prompt, reply: Message) -> Turn:
        prompt = self._with_single_tags(prompt)
        asked, notes = self.prompt(prompt)
        notes |= key_notes([reply], self.renderer.source)
        if (key := _key(prompt, reply)) not in self._shapes:
            self._shapes[key] = reply_shape(self.renderer, prompt, reply)
        shape = self._shapes[key]
        forms = {"in_field": reasoning.in_field, "in_tags": reasoning.bare}
        spelled = forms.get(shape.thought, dict)(reply)
        if reasoning.has_empty_thought(reply):
            whole = self.renderer.render(prompt, spelled)
            if not whole.startswith(asked.removesuffix(shape.unmatched)):
                # The template writes it as it does a reply with no thought at all.
                return self.turn(prompt, reasoning.bare(reply))
        before, text = self._split(prompt, asked, spelled, shape)
        if shape.thought == "in_tags":
            before, text = reasoning.with_thought(reply, asked, before, text)
        self._check_words(reply["content"], text)
        if before != asked:
            notes |= {mismatch_note(self.renderer, shape, asked[len(before) :])}
        ending = self.call_ending if reply.get("tool_calls") else self.ending
        if ending.token is None and ending.lead:
            notes |= {
                f"The chat template ends a turn with {ending.lead!r}, which is no special token of "
                "the tokenizer. The end-of-text token is taught after it, so that the model stops."
            }
        end = self._end_of_text if ending.token is None else ending.token
        return Turn(before, ending.strip(text), end, notes | shape.notes)

    def _with_single_tags(self, prompt: Prompt) -> Prompt:
        """Moves earlier replies' thoughts to their field, if the template adds tags of its own."""
        if not any(map(reasoning.has_inline_thought, prompt.messages)):
            return prompt
        if (key := _key(prompt)) not in self._doubles:
            self._doubles[key] = doubles_earlier_thoughts(self.renderer, prompt)
        if not self._doubles[key]:
            return prompt
        moved = [
            reasoning.in_field(m) if reasoning.has_inline_thought(m) else m for m in prompt.messages
        ]
        return replace(prompt, messages=moved)

    def _split(
        self, prompt: Prompt, asked: str, reply: Message, shape: ReplyShape
    ) -> tuple[str, str]:
        """Returns what the model reads, and the rendered reply after that."""
        whole = self.renderer.render(prompt, reply)
        for before in (asked, asked.removesuffix(shape.unmatched)):
            if whole.startswith(before):
                return before, whole[len(before) :]
        # With the reply there, the template writes earlier messages otherwise. In use it is not
        # there yet, so the prompt stays, and the reply is found after a marked one.
        turn = after(self.renderer.render(shape.stand_in, reply), shape.anchor or "\0")
        if turn is None or not (turn.startswith(shape.header) and asked.endswith(shape.unmatched)):
            raise UsageError(f"{self.renderer.title} does not write the reply after its prompt.")
        return before, turn.removeprefix(shape.header)

    def _check_words(self, content: str, text: str) -> None:
        """Checks that the rendered text has all the words of a reply.

        A template may act on what a text says, which marks cannot show.
        """
        if content.strip() in text:
            return
        start = 0
        for word in re.findall(r"\w+", re.sub("</?think>", " ", content)):
            if (start := text.find(word, start)) < 0:
                raise UsageError(
                    f"{self.renderer.title} leaves out part of the reply, from near {word!r:.40}. "
                    "It may take a tag in the text for one of its own."
                )
            start += len(word)


def _key(prompt: Prompt, *replies: Message) -> object:
    return shape_of([*prompt.messages, *replies]), bool(prompt.tools), repr(prompt.template_kwargs)
