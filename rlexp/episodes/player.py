"""Plays episodes side by side. Each goes on as soon as its own turn or tool is done.

An episode is a Python generator, `Player._script`. It yields what it waits for, a turn to sample
or the future of a tool, and is sent the outcome.
"""

import itertools
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any, Protocol

from rlexp.chat.episode_format import EpisodeFormat, extended
from rlexp.chat.format import ChatFormat
from rlexp.chat.tool_calls import ToolCall
from rlexp.datasets.messages import Conversation
from rlexp.datasets.rows import Row
from rlexp.episodes.environment import Environment, Instance
from rlexp.episodes.episode import Episode, SampledTurn
from rlexp.process.background import LONGEST_WAIT, leave_if_closed
from rlexp.types import Tokens, TurnRequest

Script = Generator[TurnRequest | Future[Any], Any, None]

_PASSES = 8  # that the generator makes before it looks for new turns
_QUICK = 0.05  # Seconds to wait for calls that have just begun, so that their turns start together.
_PAUSE = 0.001


class TurnSampler(Protocol):
    def advance(
        self, turns: Sequence[TurnRequest], ended: Sequence[int], passes: int | None
    ) -> dict[int, SampledTurn]: ...


@dataclass(frozen=True)
class EnvironmentContext:
    """An environment, with the chat format and the limits under which the model meets it."""

    environment: Environment
    chat: ChatFormat
    format: EpisodeFormat
    max_turns: int | None
    max_length: int  # of a prompt with all that follows it


@dataclass(frozen=True)
class Player:
    max_tokens: int  # for all turns and observations of an episode together
    env: EnvironmentContext | None = None  # Without one, an episode is a single turn.

    def play(self, episodes: Sequence[Episode], rows: Sequence[Row], sampler: TurnSampler) -> None:
        """Fills the episodes in. `rows` has each one's row."""
        spec = self.env.environment.spec if self.env else None
        scripts = list(map(self._script, itertools.count(), episodes, rows))
        at_once = spec.workers if spec and spec.factory else len(scripts)
        _Scheduler(scripts, at_once).run(sampler, _PASSES if self.env else None)

    def _script(self, number: int, episode: Episode, row: Row) -> Script:
        env, room = self.env, self.max_tokens
        instance = Instance(env.environment, row) if env else None
        has_class = bool(env and env.environment.spec.factory)
        if env and instance and has_class:  # A group's episodes are reset alike.
            text = yield instance.reset(episode.key[:-1])
            room = _add_to_prompt(env, episode, text or "", room, row)
        context = episode.prompt_ids
        for turn in itertools.count():
            is_last = not env or turn + 1 == env.max_turns
            key = (*episode.key, turn) if turn else episode.key
            episode.turns.append((yield TurnRequest(number, context, key, room, is_last)))
            episode.truncated = episode.turns[-1].truncated
            if not (env and instance):
                return
            ids = tuple(episode.turns[-1].ids.tolist())
            messages = yield from _respond(env, instance, episode, context, ids, is_last)
            if not messages or is_last or episode.truncated or instance.is_lost:
                break
            observation = env.format.observation(episode.prompt, ids[-1], messages)
            if (room := room - len(ids) - len(observation)) < 1:
                episode.truncated = True  # As in TRL, what does not fit is taken back.
                break
            episode.observations.append(observation)
            episode.messages += messages
            context += ids + observation
        if instance and has_class:
            episode.final_state = yield instance.finish(episode.key)


def _add_to_prompt(
    env: EnvironmentContext, episode: Episode, text: str, room: int, row: Row
) -> int:
    """Appends what `reset` returned to the prompt, and returns the room that is left after it."""
    if not (episode.prompt.question + text).strip():
        raise row.error("the prompt is empty, and the environment's reset returned no text.")
    before, allowance = len(episode.prompt_ids), env.environment.spec.max_output
    if text:
        episode.prompt_ids, _ = env.format.prompt(episode.prompt, text)
        episode.prompt = extended(episode.prompt, text)
    length = len(episode.prompt_ids)
    if length > before + allowance or length >= env.max_length:
        raise row.error(
            f"the environment's reset adds {length - before:,} tokens to a prompt of {before:,}. "
            f"It may add {allowance:,} (environment.max_output), and a whole episode may have "
            f"{env.max_length:,} (train.max_length, or the model's context)."
        )
    return min(room, env.max_length - length)


def _respond(
    env: EnvironmentContext,
    instance: Instance,
    episode: Episode,
    before: Tokens,
    ids: Tokens,
    is_last: bool,
) -> Generator[Future[Any], Any, Conversation]:
    """Returns the environment's answer to the newest turn. An empty one ends the episode."""
    text, key = env.chat.decode(ids), (*episode.key, len(episode.turns))
    message, calls = {"role": "assistant", "content": text}, list[ToolCall]()
    if episode.prompt.tools and not episode.truncated:
        reading = env.format.read(episode.prompt, before, ids)
        message, calls = reading.message, reading.calls
    episode.messages.append(message)
    if calls and not is_last:
        results = yield instance.call(calls, key)
        episode.tool_calls += len(calls)
        episode.tool_errors += sum(result.is_error for result in results)
        pairs = zip(calls, results, strict=True)
        return [{"role": "tool", "name": c.name, "content": result.text} for c, result in pairs]
    if calls or not env.environment.spec.is_dialogue:
        return []
    reply = yield instance.step(text, key)  # It sees even the last turn, which it may reward.
    return [] if reply is None else [{"role": "user", "content": reply}]


class _Scheduler:
    def __init__(self, scripts: Sequence[Script], at_once: int) -> None:
        self._scripts, self._unstarted = scripts, iter(range(len(scripts)))
        self._turns: list[TurnRequest] = []  # These and the next are for the generator's next call.
        self._ended: list[int] = []
        self._sampling = 0  # how many turns the generator owes
        self._futures: dict[Future[Any], int] = {}
        self._new_futures: list[Future[Any]] = []
        for number in list(itertools.islice(self._unstarted, at_once)):
            self._resume(number, None)

    def run(self, sampler: TurnSampler, passes: int | None) -> None:
        while self._sampling or self._futures:
            self._collect(block=not self._sampling)
            if self._sampling:
                turns, ended, self._turns, self._ended = self._turns, self._ended, [], []
                finished = sampler.advance(sorted(turns, key=lambda t: t.episode), ended, passes)
                self._sampling -= len(finished)
                if not finished:  # Its turns may all be waiting for slots, so it must not spin.
                    wait(self._futures, _PAUSE, FIRST_COMPLETED)
                for number in sorted(finished):
                    self._resume(number, finished[number])

    def _collect(self, *, block: bool) -> None:
        if block:
            leave_if_closed()
            wait(self._futures, LONGEST_WAIT, FIRST_COMPLETED)
        if len(self._turns) == self._sampling:  # The generator has nothing under way.
            wait(self._new_futures, timeout=_QUICK)
        self._new_futures = []
        for future in [future for future in self._futures if future.done()]:
            self._resume(self._futures.pop(future), future.result())

    def _resume(self, number: int, outcome: Any) -> None:
        try:
            awaited = self._scripts[number].send(outcome)
        except StopIteration:
            self._ended.append(number)
            if (following := next(self._unstarted, None)) is not None:
                self._resume(following, None)
            return
        if isinstance(awaited, TurnRequest):
            self._turns.append(awaited)
            self._sampling += 1
        else:
            self._futures[awaited] = number
            self._new_futures.append(awaited)
