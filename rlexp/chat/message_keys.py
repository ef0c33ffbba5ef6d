"""Says what a message holds beside its content that a format has no use for."""

import re
from functools import lru_cache

from rlexp.datasets.messages import REASONING_KEYS, WEIGHT_KEYS, Conversation, asks_for_loss
from rlexp.errors import UsageError

MEDIA_KEYS = ("image", "images", "audio", "audios", "video", "videos")
_CHECKED_ELSEWHERE = {"role", "content", "tool_calls", *REASONING_KEYS, *WEIGHT_KEYS}
_BOOKKEEPING = {"id", "tool_call_id", "name", "eot"}


def key_notes(messages: Conversation, source: str = "") -> frozenset[str]:
    """Warns of the keys that the template `source` never reads, and refuses media."""
    notes = set()
    for message in (message for message in messages if len(message) > 2):
        keys = message.keys() - _CHECKED_ELSEWHERE - _BOOKKEEPING
        unread = sorted(key for key in keys if message[key] and not _reads(source, key))
        if media := [key for key in MEDIA_KEYS if message.get(key)]:
            raise UsageError(
                f"a message's {media[0]!r} holds images, sound or video. The model gets only its "
                "content, in which a picture can be a part."
            )
        if "function_calls" in unread:
            raise UsageError(
                "a reply has function_calls, which only OLMo's chat template writes. Give them as "
                "tool_calls, each with a name and arguments."
            )
        if unread:
            notes.add(f"The model does not see a message's {', '.join(map(repr, unread))}.")
        if message["role"] != "assistant" and asks_for_loss(message):
            notes.add(
                f"Only replies are trained on, so a {message['role']} turn's weight is unused."
            )
    return frozenset(notes)


@lru_cache(maxsize=1024)
def _reads(source: str, key: str) -> bool:
    name = re.escape(str(key))
    return bool(re.search(rf"""\w\.{name}\b|["']{name}["']""", source))
