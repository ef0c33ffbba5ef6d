"""What a chat template does with conversations of one shape, found by rendering one with marks.

A template that cannot write some part of a message seldom says so. It just leaves the part out.
"""

import os
import re
from dataclasses import dataclass, replace
from typing import Literal

from rlexp.chat import reasoning
from rlexp.chat.marks import TOOL, Marked, after, marked, marked_tool, shows
from rlexp.chat.renderer import Renderer
from rlexp.chat.turns import Notes
from rlexp.datasets.items import Prompt
from rlexp.datasets.messages import Message
from rlexp.errors import UsageError

_ANOTHER = "model.chat_template=FILE gives the model another template."
SWITCHES = ("enable_thinking", "thinking")
_OWN_ARGUMENTS = ("chat_template", "tools", "strftime_now")  # apply_chat_template reads these.
_UNFINISHED_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")


@dataclass(frozen=True)
class ReplyShape:
    r"""For example, Nemotron's generation prompt ends in `assistant\n<think>\n`, and it writes a
    reply with no reasoning as `assistant\n<think></think>Yes`. The header then ends in `<think>`,
    and the unmatched rest is the line break.
    """

    stand_in: Prompt  # the prompt, marked
    anchor: str  # its last mark
    header: str  # from there on, what the generation prompt and the rendered reply share
    unmatched: str  # the rest of the generation prompt
    thought: Literal["as_written", "in_field", "in_tags", "unused"]  # how reasoning gets in
    notes: Notes


def prompt_notes(renderer: Renderer, prompt: Prompt) -> Notes:
    """Refuses a prompt that the template would lose a message of, and notes lesser losses."""
    stand_in, parts = _stand_in(prompt)
    text, title, notes = renderer.render(stand_in), _capitalised(renderer), set()
    for written, part in zip(prompt.messages, parts, strict=True):
        _check_calls(renderer, text, part)
        if shows(text, part.content) or not written["content"].strip():
            continue
        if not part.calls:
            raise UsageError(f"{renderer.title} leaves out a {written['role']} message. {_ANOTHER}")
        notes.add(f"{title} leaves out the words beside an earlier tool call.")
    if prompt.tools and not shows(text, TOOL):
        notes.add(f"{title} has no place for the tools, so they are unused. {_ANOTHER}")
    if renderer.dialect.folds(prompt.messages):
        notes.add(f"{title} has no system role, so the system message opens the user's message.")
    for name in (prompt.template_kwargs or {}).keys() - _OWN_ARGUMENTS:
        if not re.search(rf"\b{re.escape(str(name))}\b", renderer.source):
            notes.add(f"{title} does not read the argument {name}, so it is unused.")
    return frozenset(notes)


def doubles_earlier_thoughts(renderer: Renderer, prompt: Prompt) -> bool:
    stand_in, parts = _stand_in(prompt)
    marks = "".join(part.content + part.calls[:1] for part in parts)
    _, *turns = re.split(f"[{marks}]", renderer.render(stand_in))
    return not all(reasoning.is_well_tagged(turn, "") for turn in turns)


def reply_shape(renderer: Renderer, prompt: Prompt, reply: Message) -> ReplyShape:
    """Refuses a reply that the template would lose words or calls of."""
    stand_in, (*earlier, own) = _stand_in(prompt, reply)
    before, whole = renderer.render(stand_in), renderer.render(stand_in, own.message)
    _check_calls(renderer, whole, own)
    if not shows(whole, own.content):
        lost = "the words beside a tool call" if own.calls else "the reply"
        raise UsageError(f"{renderer.title} leaves out {lost}. {_ANOTHER}")
    marks = "".join(part.content + part.calls for part in earlier)
    anchor = next((m for m in reversed(marks) if shows(before, m) and shows(whole, m)), "")

    def tail(text: str) -> str:
        return (after(text, anchor) or "") if anchor else text

    def keeps_thought(message: Message) -> bool:
        turn = tail(renderer.render(stand_in, message))
        return shows(turn, own.reasoning) and reasoning.is_well_tagged(turn, tail(before))

    shape = ReplyShape(stand_in, anchor, "", "", "as_written", frozenset())
    message, title = own.message, _capitalised(renderer)
    if own.reasoning and not keeps_thought(message):
        if keeps_thought(reasoning.in_field(message)):
            message, shape = reasoning.in_field(message), replace(shape, thought="in_field")
            note = f"{title} takes reasoning as a field, so <think> text is moved there."
        elif reasoning.CLOSE in renderer.source or reasoning.OPEN in renderer.source:
            message, shape = reasoning.bare(message), replace(shape, thought="in_tags")
            note = f"{title} leaves out a reply's reasoning, so it is put in between <think> tags."
        else:
            shape = replace(shape, thought="unused")
            note = (
                f"{title} has no place for these replies' reasoning, so it is unused. To train on "
                "it, write it into the content."
            )
        shape = replace(shape, notes=frozenset([note]))
    turn = tail(renderer.render(stand_in, message))
    header = os.path.commonprefix([tail(before), turn])
    if header != tail(before):
        header = _UNFINISHED_TAG.sub("", header)
    return replace(shape, header=header, unmatched=tail(before)[len(header) :])


def mismatch_note(renderer: Renderer, shape: ReplyShape, unmatched: str) -> str:
    """Says that replies are trained after another start than they will have in use."""
    note = (
        f"The generation prompt ends in {unmatched!r}, which these replies do not start with. They "
        "are trained without it, and so will have another start in use."
    )
    given = renderer.arguments(shape.stand_in)
    before = renderer.render(shape.stand_in)
    for name in (name for name in SWITCHES if re.search(rf"\b{name}\b", renderer.source)):
        for value in (True, False):
            switched = replace(shape.stand_in, template_kwargs=given | {name: value})
            if renderer.render(switched) != before:
                setting = f"+dataset.chat_template_kwargs.{name}={str(value).lower()}"
                return f"{note} {setting} gives the other generation prompt."
    return note


def _stand_in(prompt: Prompt, *replies: Message) -> tuple[Prompt, list[Marked]]:
    parts = marked([*prompt.messages, *replies])
    messages = [part.message for part in parts[: len(prompt.messages)]]
    return replace(prompt, messages=messages, tools=[marked_tool()] if prompt.tools else ()), parts


def _check_calls(renderer: Renderer, text: str, part: Marked) -> None:
    if not shows(text, part.calls):
        lost = (
            "more than one tool call in a turn" if shows(text, part.calls[:2]) else "this tool call"
        )
        raise UsageError(f"{renderer.title} cannot write {lost}. {_ANOTHER}")


def _capitalised(renderer: Renderer) -> str:
    return f"T{renderer.title[1:]}"
