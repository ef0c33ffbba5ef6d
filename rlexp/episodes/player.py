"""Plays one episode in an environment: turns of the model, answered by tools or a dialogue."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from rlexp.chat.episode_format import EpisodeFormat, extended
from rlexp.chat.format import ChatFormat
from rlexp.chat.tool_calls import ToolCall
from rlexp.datasets.items import Prompt
from rlexp.datasets.messages import Conversation
from rlexp.datasets.picture_marks import carried
from rlexp.datasets.rows import Row
from rlexp.episodes.environment import Environment, Instance
from rlexp.episodes.host import ToolResult
from rlexp.episodes.sampler import Sampler, result_of
from rlexp.episodes.trajectory import Trajectory
from rlexp.errors import UsageError
from rlexp.rewards.final_state import FinalState
from rlexp.types import Tokens


@dataclass(frozen=True)
class Context:
    """One sequence of tokens among an agent's calls."""

    trajectory: Trajectory
    prompt: Prompt
    messages: Conversation  # all after the prompt
    fork: str  # why it is not part of an earlier context, or "" for the first


@dataclass(frozen=True)
class AgentRun:
    """What an agent did in an episode. Its contexts take the place of the episode's trajectory."""

    contexts: list[Context]
    fault: str  # if it raised, hung or never called
    last: Context | None = None  # the one with the last reply
    answer: str = ""  # the text to grade: what it returned, or else that reply
    is_returned: bool = False


@dataclass
class Episode:
    """A played episode: its tokens, and what rewards and logs need beyond them."""

    prompt: Prompt  # with the text that the environment's reset added, if any
    trajectory: Trajectory
    messages: Conversation = field(default_factory=list)  # all after the prompt
    tool_calls: int = 0
    tool_errors: int = 0
    final_state: FinalState | None = None
    agent: AgentRun | None = None

    @property
    def trajectories(self) -> list[Trajectory]:
        return (
            [each.trajectory for each in self.agent.contexts] if self.agent else [self.trajectory]
        )


@dataclass(frozen=True)
class Player:
    """An environment, with the chat format and the limits under which the model meets it."""

    environment: Environment
    chat: ChatFormat
    format: EpisodeFormat
    max_turns: int | None
    max_length: int  # of a prompt with all that follows it

    @property
    def at_once(self) -> int | None:
        """The most episodes that can be under way, where each holds a process throughout."""
        return self.environment.spec.workers if self.environment.spec.factory else None

    def set_aside(self) -> Callable[[], object]:
        return self.environment.set_aside()

    async def play(
        self, row: Row, prompt: Prompt, context: Tokens, room: int, sampler: Sampler
    ) -> Episode:
        """Plays from a prompt and its ids. `room` is for all turns and observations together."""
        episode, instance = Episode(prompt, sampler.trajectory), Instance(self.environment, row)
        has_class = self.environment.spec.factory is not None
        if has_class:  # A group's episodes are reset alike.
            text = await result_of(instance.reset(sampler.key[:-1])) or ""
            episode.prompt, context = self._extended(row, prompt, context, text)
            room = min(room, self.max_length - len(context))
        for turn in itertools.count(1):
            is_last = turn == self.max_turns
            completion = await sampler.sample(context, room, is_last=is_last)
            ids, key = tuple(completion.ids.tolist()), (*sampler.key, turn)
            messages = await self._respond(instance, episode, context, ids, key, is_last)
            if not messages or is_last or completion.truncated or instance.is_lost:
                break
            observation = self.format.observation(episode.prompt, ids[-1], messages)
            if (room := room - len(ids) - len(observation)) < 1:
                episode.trajectory.truncated = True  # As in TRL, what does not fit is taken back.
                break
            episode.messages += messages
            episode.prompt = episode.prompt.showing(each["content"] for each in messages)
            context = sampler.context + observation
        if has_class:
            episode.final_state = await result_of(instance.finish(sampler.key))
        return episode

    def _extended(self, row: Row, prompt: Prompt, ids: Tokens, text: str) -> tuple[Prompt, Tokens]:
        """Appends what `reset` returned to the prompt, if there is room for it."""
        if not (prompt.question + text).strip():
            raise row.error("the prompt is empty, and the environment's reset returned no text.")
        before, allowance = len(ids), self.environment.spec.max_output
        if text:
            ids, _ = self.format.prompt(prompt, text)
            prompt = extended(prompt, text)
        if len(ids) > before + allowance or len(ids) >= self.max_length:
            raise row.error(
                f"the environment's reset adds {len(ids) - before:,} tokens to a prompt of "
                f"{before:,}. It may add {allowance:,} (environment.max_output), and a whole "
                f"episode may have {self.max_length:,} (train.max_length, or the model's context)."
            )
        return prompt, ids

    def _as_shown(self, result: ToolResult) -> ToolResult:
        """Tells the model if the processor refuses a tool's picture, such as too thin a crop."""
        try:
            if pictures := self.chat.pictures:
                list(map(pictures.expansion, carried([result.text])))
        except UsageError as refusal:
            return ToolResult.error(str(refusal))
        return result

    async def _respond(
        self,
        instance: Instance,
        episode: Episode,
        before: Tokens,
        ids: Tokens,
        key: tuple[int, ...],
        is_last: bool,
    ) -> Conversation:
        """Returns the environment's answer to the newest turn. An empty one ends the episode."""
        text = self.chat.decode(ids)
        message, calls = {"role": "assistant", "content": text}, list[ToolCall]()
        if episode.prompt.tools and not episode.trajectory.truncated:
            reading = self.format.read(episode.prompt, before, ids)
            message, calls = reading.message, reading.calls
        episode.messages.append(message)
        if calls and not is_last:
            results = list(map(self._as_shown, await result_of(instance.call(calls, key))))
            episode.tool_calls += len(calls)
            episode.tool_errors += sum(result.is_error for result in results)
            pairs = zip(calls, results, strict=True)
            return [{"role": "tool", "name": c.name, "content": result.text} for c, result in pairs]
        if calls or not self.environment.spec.is_dialogue:
            return []
        reply = await result_of(instance.step(text, key))  # It may reward even the last turn.
        return [] if reply is None else [{"role": "user", "content": reply}]
