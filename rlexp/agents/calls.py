"""Answers an agent's requests: from messages to token ids, to the generator, and back.

A request that repeats an earlier call's messages and its reply goes on from that call's ids. Only
the messages after the reply are tokenised. The randomness comes from what is asked, so a request
that is sent twice in an episode is sampled once.
"""

import hashlib
import inspect
import itertools
import json
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rlexp import console
from rlexp.agents.messages import Gist, normalised
from rlexp.chat.encoding import Reader
from rlexp.chat.format import Reading
from rlexp.chat.text_tools import TEXT_TOOLS
from rlexp.datasets.items import Prompt
from rlexp.datasets.messages import Message
from rlexp.endpoint.requests import (
    ChatRequest,
    Choice,
    Exchange,
    RequestError,
    identifier,
    unsupported,
)
from rlexp.episodes.sampler import Sampler, result_of
from rlexp.errors import UsageError, first_line
from rlexp.generation.session import Completion
from rlexp.types import Key, Sampling, Tokens

MOST_REPEATS = 100  # requests of one episode that were asked before
_REMEMBERED = 256  # calls, where there is no limit on them
_CHARACTERS_PER_TOKEN = 100  # A text with more than that for each token is not even tokenised.
_REPEATED = (
    "An agent sent the same request twice. It gets the same reply, which is trained on once. For "
    "several replies to one prompt, pass n, or another seed with each request."
)


@dataclass(frozen=True)
class Question:
    """A request as the model gets it."""

    request: ChatRequest
    prompt: Prompt
    gists: list[Gist]
    ids: Tokens
    opening: Tokens  # the start of a tool call that was required. It follows `ids`.
    sampling: Sampling

    @property
    def prompt_ids(self) -> Tokens:
        return self.ids + self.opening


@dataclass(frozen=True, eq=False)
class Call:
    question: Question
    key: Key
    completion: Completion
    reading: Reading
    choice: Choice
    bad_calls: int  # tool calls that could not be read

    @property
    def prompt_ids(self) -> Tokens:
        return self.question.prompt_ids

    @property
    def ids(self) -> Tokens:
        return self.prompt_ids + tuple(self.completion.ids.tolist())

    @property
    def ran_out(self) -> bool:
        """Whether it was cut off by a limit other than the agent's own."""
        asked = self.question.request.max_tokens
        return self.completion.truncated and asked != len(self.completion.ids)

    def is_continued_by(self, prompt: Prompt, gists: Sequence[Gist]) -> bool:
        asked, count = self.question.prompt, len(self.question.gists)
        if len(gists) <= count or not self.is_reply(gists[count]):
            return False
        is_alike = (asked.tools, asked.template_kwargs) == (prompt.tools, prompt.template_kwargs)
        return is_alike and gists[:count] == self.question.gists

    def is_reply(self, gist: Gist) -> bool:
        """A client may have put back the stop string at which the reply was cut."""
        texts = (gist.text.removesuffix(stop.strip()) for stop in ("", *self.question.request.stop))
        return any(replace(gist, text=text.strip()) == self._gist for text in texts)

    @cached_property
    def _gist(self) -> Gist:
        return Gist.of(self.choice.message)


@dataclass(frozen=True)
class Rules:
    """How requests are answered."""

    reader: Reader
    style: Prompt  # for its template's settings, and not its messages
    sampling: Callable[[ChatRequest], Sampling]
    most_calls: int | None  # None where the model is served, and there is no episode
    warnings: console.Warnings


class Responder:
    """Answers the requests of one episode, several at a time."""

    def __init__(
        self, rules: Rules, sampler: Sampler, on_reply: Callable[[], object] = lambda: None
    ) -> None:
        self._rules, self._sampler, self._on_reply = rules, sampler, on_reply
        self._chat, self._format = rules.reader.chat, rules.reader.episodes
        self._calls: dict[Key, Future[Call]] = {}
        self._tasks: list[Future[None]] = []
        self._draws = itertools.count()
        self._repeats, self._sampling, self._last_reply = 0, 0, time.monotonic()
        self.finished: list[Call] = []  # in the order in which they ended
        self.ran_out = False  # whether a request was refused for lack of room

    @property
    def idle_since(self) -> float | None:
        """When the model last had work from the agent, or None if it has some now."""
        return None if self._sampling else self._last_reply

    def accept(self, exchanges: Iterable[Exchange]) -> None:
        self._tasks = [task for task in self._tasks if not task.done()]
        for exchange in exchanges:
            try:
                calls = self._start(self._question(exchange.request))
            except RequestError as error:
                exchange.reply.set_exception(error)
            else:
                self._tasks.append(self._sampler.spawn(_reply(exchange, calls)))

    async def finish(self) -> None:
        """Waits for the calls that the agent has left behind."""
        for task in self._tasks:
            await result_of(task)

    def _question(self, request: ChatRequest) -> Question:
        limit, prompt = self._rules.reader.max_length, self._prompt(request)
        if sum(len(each["content"]) for each in prompt.messages) > _CHARACTERS_PER_TOKEN * limit:
            raise self._overflow("far more")
        try:
            gists = list(map(Gist.of, prompt.messages))
            ids, opening = self._ids(request, prompt, gists), Tokens()
            if request.tool_choice == "required":
                opening = self._format.call_opening(prompt, request.required_tool)
        except (UsageError, RecursionError) as error:
            reason = str(error) if isinstance(error, UsageError) else first_line(error)
            raise RequestError(f"The messages cannot be rendered: {reason}", "messages") from None
        if not (length := len(ids) + len(opening)):
            raise RequestError("The messages are empty.", "messages")
        if length >= limit:
            raise self._overflow(f"{length:,}")
        sampling = self._rules.sampling(request)
        sampling = replace(
            sampling,
            max_new_tokens=min(sampling.max_new_tokens, limit - length),
            stop_strings=(*sampling.stop_strings, *request.stop),
        )
        return Question(request, prompt, gists, ids, opening, sampling)

    def _prompt(self, request: ChatRequest) -> Prompt:
        own = inspect.signature(self._chat.tokenizer.apply_chat_template).parameters
        if name := next((name for name in request.template_kwargs if name in own), None):
            unsupported(f"chat_template_kwargs.{name}", "only the template's variables can be set")
        style = self._rules.style
        kwargs = {**(style.template_kwargs or {}), **request.template_kwargs}
        messages = normalised(request.messages)
        prompt = Prompt(
            messages, True, tools=request.tools, template_kwargs=kwargs, plain=style.plain
        )
        return prompt.showing(each["content"] for each in request.messages)

    def _ids(self, request: ChatRequest, prompt: Prompt, gists: list[Gist]) -> Tokens:
        if earlier := [call for call in self.finished if call.is_continued_by(prompt, gists)]:
            last = max(earlier, key=lambda call: _likeness(call, request.messages))
            rest = prompt.messages[len(last.question.gists) + 1 :]
            return last.ids + self._format.observation(prompt, last.ids[-1], rest)
        ids, notes = self._format.conversation(prompt)
        if TEXT_TOOLS in notes:
            self._rules.warnings.once(TEXT_TOOLS)
        return ids

    def _overflow(self, tokens: str) -> RequestError:
        self.ran_out = True
        text = (
            f"This model's maximum context length is {self._rules.reader.max_length:,} tokens "
            f"(train.max_length, or the model's own), and the messages have {tokens}."
        )
        return RequestError(text, "messages", "context_length_exceeded")

    def _start(self, question: Question) -> list[Future[Call]]:
        """Returns a call for each choice, and starts those that are new."""
        keys = [self._key(question, index) for index in range(question.request.choices)]
        new = [key for key in keys if key not in self._calls]
        self._check_count(len(new))
        for key in new:
            self._calls[key] = self._sampler.spawn(self._call(question, key))
        self._sampling += len(new)
        return [self._calls[key] for key in keys]

    def _check_count(self, new: int) -> None:
        if (most := self._rules.most_calls) is None:
            return
        if len(self._calls) + new > most:
            self.ran_out = True
            text = f"An episode may have {most:,} replies from the model (environment.max_turns)."
            raise RequestError(text, code="too_many_calls")
        if not new:
            self._rules.warnings.once(_REPEATED)
            self._repeats += 1
            if self._repeats > MOST_REPEATS:
                text = f"An episode may repeat {MOST_REPEATS} requests. Each gets the same reply."
                raise RequestError(text, code="too_many_calls")

    def _key(self, question: Question, choice: int) -> Key:
        request, (*group, sample) = question.request, self._sampler.key
        is_drawn_anew = self._rules.most_calls is None and request.seed is None
        seed = [next(self._draws)] if is_drawn_anew else request.seed
        ways = request.tool_choice, request.parallel_calls, request.stop, seed, choice
        drawn = question.sampling.max_new_tokens, question.sampling.distribution.temperature
        cut = question.sampling.distribution.top_p, question.sampling.distribution.top_k
        ids = np.array(question.prompt_ids, np.int64)
        digest = hashlib.sha256(ids.astype("<i4").tobytes())  # A picture's id has 64 bits.
        digest.update(ids[ids < 0].astype("<i8").tobytes())
        digest.update(json.dumps([*ways, *drawn, *cut]).encode())
        return (*group, *np.frombuffer(digest.digest()[:16], "<u4").tolist(), sample)

    async def _call(self, question: Question, key: Key) -> Call:
        prompt = question.prompt_ids
        completion = await self._sampler.sample_anywhere(prompt, key, question.sampling)
        reading, bad_calls = self._read(question, completion)
        message = _as_sent(reading, name := identifier("", key))
        choice = Choice(name, message, completion.truncated, len(prompt), len(completion.ids))
        self.finished.append(call := Call(question, key, completion, reading, choice, bad_calls))
        if self._rules.most_calls is None and len(self.finished) > _REMEMBERED:
            del self._calls[self.finished.pop(0).key]
        self._sampling, self._last_reply = self._sampling - 1, time.monotonic()
        self._on_reply()
        return call

    def _read(self, question: Question, completion: Completion) -> tuple[Reading, int]:
        """Parts a turn, and counts its malformed calls. A turn that has any stays text."""
        request, prompt = question.request, question.prompt
        ids = question.opening + self._before_stop(tuple(completion.ids.tolist()), request.stop)
        bad_calls = 0
        if prompt.tools and request.tool_choice != "none" and not completion.truncated:
            reading = self._format.read(prompt, question.ids, ids)
            if not (bad_calls := sum(bool(call.fault) for call in reading.calls)):
                calls = reading.calls if request.parallel_calls else reading.calls[:1]
                return replace(reading, calls=calls), 0
        return self._chat.read(prompt, question.ids, ids), bad_calls

    def _before_stop(self, ids: Tokens, stops: Sequence[str]) -> Tokens:
        """Spells what came before a stop string. These ids are only read, and never fed."""
        text = self._chat.tokenizer.decode(ids, clean_up_tokenization_spaces=False) if stops else ""
        if not (places := [text.index(stop) for stop in stops if stop in text]):
            return ids
        return self._chat.encode_after("\n", text[: min(places)])


async def _reply(exchange: Exchange, calls: Sequence[Future[Call]]) -> None:
    exchange.reply.set_result([(await result_of(call)).choice for call in calls])


def _likeness(call: Call, messages: Sequence[Message]) -> tuple[object, ...]:
    """Prefers the latest turn, and among replies that say the same, the one that was sent back."""
    sent, own = messages[count := len(call.question.gists)], call.choice.message
    ids = [[each["id"] for each in message.get("tool_calls", ())] for message in (sent, own)]
    same = (sent.get(key) == own.get(key) for key in ("reasoning_content", "content"))
    return count, ids[0] == ids[1], *same, call.key


def _as_sent(reading: Reading, name: str) -> Message:
    message = reading.message
    for index, call in enumerate(message.get("tool_calls", ())):
        call["id"] = identifier("call_", name, index)
        function = call["function"]
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return message
