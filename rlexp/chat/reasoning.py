"""A reply's reasoning, which a row may hold in a field of its own or between <think> tags."""

import re

from rlexp.datasets.messages import REASONING_KEYS, Message

OPEN, CLOSE = "<think>", "</think>"


def field_of(message: Message) -> str:
    texts = (message.get(key) for key in REASONING_KEYS)
    return next((text for text in texts if isinstance(text, str) and text.strip()), "")


def split_inline(content: str) -> tuple[str, str]:
    """Returns the thought with its tags and the space after them, and then the answer.

    The opening tag may be missing, since many generation prompts write it.
    """
    thought, close, rest = content.partition(CLOSE)
    if not close or OPEN in thought.lstrip().removeprefix(OPEN):
        return "", content
    return content[: len(content) - len(rest.lstrip())], rest.lstrip()


def without_tags(thought: str) -> str:
    return re.sub(rf"\A\s*{OPEN}|{CLOSE}\s*\Z", "", thought).strip()


def has_inline_thought(message: Message) -> bool:
    is_reply = message["role"] == "assistant" and not field_of(message)
    return is_reply and bool(split_inline(message["content"])[0])


def has_empty_thought(message: Message) -> bool:
    return has_inline_thought(message) and not without_tags(split_inline(message["content"])[0])


def bare(message: Message) -> Message:
    """Returns the message with no reasoning in either place."""
    kept = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    return kept if field_of(message) else kept | {"content": split_inline(kept["content"])[1]}


def in_field(message: Message) -> Message:
    thought = field_of(message) or without_tags(split_inline(message["content"])[0])
    return bare(message) | {REASONING_KEYS[0]: thought}


def is_well_tagged(turn: str, generation_prompt: str) -> bool:
    """Says whether a rendered turn has at most one thought, which it opens if the prompt would."""
    return turn.count(CLOSE) <= 1 and (OPEN in generation_prompt) <= turn.count(OPEN) <= 1


def with_thought(message: Message, prompt: str, before: str, text: str) -> tuple[str, str]:
    """Adds the thought that a template left out, as DeepSeek-R1's does even from the last turn.

    `prompt` is the generation prompt, and `before` and `text` are the turn with no reasoning.
    Returns the last two as they are with it.
    """
    text = re.sub(rf"\A\s*({OPEN})?\s*{CLOSE}", "", text)
    if reasoning := field_of(message).strip():
        compact = prompt.endswith((OPEN, CLOSE))
        thought = reasoning + CLOSE if compact else f"\n{reasoning}\n{CLOSE}\n\n"
    else:
        thought = split_inline(message["content"])[0].lstrip().removeprefix(OPEN)
    if prompt.rstrip().endswith(OPEN):
        return prompt, (thought if prompt.endswith(OPEN) else thought.lstrip()) + text
    return re.sub(rf"({OPEN}\s*)?{CLOSE}\s*\Z", "", before), OPEN + thought + text
