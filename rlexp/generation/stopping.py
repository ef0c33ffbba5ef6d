"""Decides whether a completion has come to its end."""

from collections.abc import Callable, Sequence
from typing import Any

from rlexp.types import Sampling


def has_ended(ids: Sequence[int], sampling: Sampling, tokenizer: Callable[[], Any] | None) -> bool:
    """Says whether the newest token is a stop token or completes a stop string.

    The token that completes a stop string is kept whole, as it is what the model sampled.
    """
    if ids[-1] in sampling.stop_ids or not sampling.stop_strings:
        return ids[-1] in sampling.stop_ids
    assert tokenizer is not None, "Stop strings need a tokenizer."
    # A token has at least one byte. One more goes before, since a decoder may trim a first space.
    last = ids[-1 - max(len(text.encode()) for text in sampling.stop_strings) :]
    text = tokenizer().decode(list(last), clean_up_tokenization_spaces=False)
    return any(stop in text for stop in sampling.stop_strings)
