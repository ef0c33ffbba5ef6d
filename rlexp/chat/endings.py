"""Finds the token with which a model ends its turn, from what its chat template writes."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from rlexp.chat.dialect import ANSWER, QUESTION, Attempt, calling
from rlexp.chat.marks import AGAIN, ARGUMENT, ASKED, SAID, after


@dataclass(frozen=True)
class Ending:
    token: int | None  # None where the template ends a turn with no token of the tokenizer's
    written: str = ""  # what the template puts after a last turn, from that token on
    lead: str = ""  # what it puts between the reply's words and that token
    unwritten: bool = False  # whether the lead and the token come only with the next message

    def strip(self, rendered: str) -> str:
        """Returns a rendered reply up to its end token."""
        return rendered.removesuffix(self.written) + (self.lead if self.unwritten else "")


@dataclass(frozen=True)
class EndingFinder:
    tokens: Mapping[str, int]  # the tokenizer's added ones
    declared: Collection[int]  # the ends that the model's own files name

    def of_reply(self, attempt: Attempt) -> Ending:
        closing = after(attempt([QUESTION, ANSWER]), SAID) or ""
        onward = attempt([QUESTION, ANSWER, QUESTION | {"content": AGAIN}])
        between = after(onward, SAID) or ""
        if not closing.strip() and (opener := self._opener(closing, between)):
            return opener
        # Phi-3 writes one more end after the last turn, and gpt-oss writes a different one.
        found = self.within(os.path.commonprefix([closing, between])) or self.within(closing)
        if not found:
            return Ending(None, closing[len(closing.rstrip()) :], closing.rstrip())
        declared = [match for match in found if self.tokens[match[0]] in self.declared]
        # One of Llama 3's templates opens a new reply after every conversation.
        reopens = closing == after(attempt([QUESTION]), ASKED)
        end = declared[0] if declared else found[0 if reopens else -1]
        return Ending(self.tokens[end[0]], closing[end.start() :], closing[: end.start()])

    def of_call(self, attempt: Attempt, reply: Ending) -> Ending:
        """Finds how a turn that calls a tool ends.

        It tries two calls, since a token that ends the first of them does not end the turn.
        """
        text = attempt([QUESTION, calling(2)]) or attempt([QUESTION, calling(1)])
        if reply.token is None or not (closing := after(text, ARGUMENT)):
            return reply
        if reply.unwritten:
            result = {"role": "tool", "content": AGAIN, "tool_call_id": "123456789"}
            between = after(attempt([QUESTION, calling(1), result]), ARGUMENT) or ""
            return self._opener("", between.removeprefix(closing)) or reply
        if closing.endswith(reply.written):
            return reply
        last = [end for end in self.within(closing) if not closing[end.end() :].strip()]
        return Ending(self.tokens[last[0][0]], closing[last[0].start() :]) if last else reply

    def within(self, text: str) -> list[re.Match[str]]:
        present = [token for token in self.tokens if token in text and token.strip()]
        pattern = "|".join(map(re.escape, sorted(present, key=len, reverse=True)))
        return list(re.finditer(pattern, text)) if present else []

    def _opener(self, closing: str, between: str) -> Ending | None:
        """Finds an ending in the next speaker's marker, by writing which a GLM model stops."""
        for match in self.within(between)[:1]:
            if not (lead := between[: match.start()]).strip():
                return Ending(self.tokens[match[0]], closing, lead, unwritten=True)
        return None
