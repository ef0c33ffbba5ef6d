"""An episode as token ids: a prompt, then sampled turns with observations between them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy import ndarray

from rlexp.batching.batch import Batch
from rlexp.datasets.items import Prompt
from rlexp.datasets.messages import Conversation
from rlexp.errors import UsageError
from rlexp.rewards.final_state import FinalState
from rlexp.types import Completion, Tokens


@dataclass(frozen=True, eq=False)
class SampledTurn:
    """A `Completion` in arrays, for the way from a rank to the driver."""

    ids: ndarray
    logprobs: ndarray
    kept: ndarray | None
    truncated: bool
    version: int

    @classmethod
    def of(cls, each: Completion) -> "SampledTurn":
        kept = np.array(each.kept, np.int32) if each.kept else None
        ids, logprobs = np.array(each.ids, np.int32), np.array(each.logprobs, np.float32)
        return cls(ids, logprobs, kept, each.truncated, each.version)


@dataclass
class Episode:
    """Ids are only ever appended, so the trainer scores exactly what the generator was fed."""

    prompt: Prompt  # with the text that the environment's reset added, if any
    prompt_ids: Tokens
    key: tuple[int, ...]  # (seed, stream, step, prompt, sample)
    turns: list[SampledTurn] = field(default_factory=list)
    observations: list[Tokens] = field(default_factory=list)  # one between each two turns
    messages: Conversation = field(default_factory=list)  # all after the prompt, for rewards
    truncated: bool = False
    tool_calls: int = 0
    tool_errors: int = 0
    final_state: FinalState | None = None

    @property
    def ids(self) -> ndarray:
        """All tokens after the prompt."""
        return self._joined([turn.ids for turn in self.turns], self.observations)

    def __len__(self) -> int:
        return sum(len(turn.ids) for turn in self.turns) + sum(map(len, self.observations))

    def column(self, by_turn: Sequence[ndarray], filler: float, lead: int = 0) -> ndarray:
        """Spreads the turns' values over the tokens, after `lead` more that are not sampled."""
        fillers = [np.full(len(each), filler) for each in self.observations]
        return np.pad(self._joined(by_turn, fillers), (lead, 0), constant_values=filler)

    @staticmethod
    def _joined(turns: Sequence[ndarray], between: Sequence[Tokens | ndarray]) -> ndarray:
        pairs = itertools.zip_longest(turns, between, fillvalue=())
        return np.concatenate([np.asarray(each, turns[0].dtype) for pair in pairs for each in pair])


def as_batch(groups: Sequence[Sequence[Episode]]) -> Batch:
    """Makes an example of each group.

    Where a reset gave its episodes different prompts, the example's prompt is their shared start,
    and each sequence leads with the rest of its own, marked as observed.
    """
    prompts = [_shared_start(group) for group in groups]
    pairs = [(e, e.prompt_ids[len(p) :]) for p, g in zip(prompts, groups, strict=True) for e in g]

    def column(values: Callable[[SampledTurn], ndarray], filler: float) -> ndarray:
        return np.concatenate(
            [e.column(list(map(values, e.turns)), filler, len(lead)) for e, lead in pairs]
        )

    lengths = np.array([len(lead) + len(episode) for episode, lead in pairs], np.int64)
    sampled = column(lambda turn: np.ones(len(turn.ids), np.bool_), False)
    versions = np.array([episode.turns[0].version for episode, _ in pairs], np.int32)
    is_cut = pairs[0][0].turns[0].kept is not None
    return Batch(
        np.array(list(map(len, prompts)), np.int64),
        np.array(list(map(len, groups)), np.int64),
        np.concatenate(prompts, dtype=np.int32),
        lengths,
        np.concatenate([np.append(np.array(lead, np.int32), e.ids) for e, lead in pairs]),
        sampled,
        truncated=np.array([episode.truncated for episode, _ in pairs], np.bool_),
        generator_logprobs=column(lambda turn: turn.logprobs, 0),
        kept=column(lambda turn: np.asarray(turn.kept), 1) if is_cut else None,
        weight_versions=versions.repeat(lengths),
        observed=~sampled,
    )


def _shared_start(group: Sequence[Episode]) -> Tokens:
    first, last = (pick(each.prompt_ids for each in group) for pick in (min, max))
    if first == last:
        return first
    differing = (index for index, token in enumerate(first) if token != last[index])
    if not (start := first[: next(differing, None)]):
        raise UsageError(
            "The environment's reset gave one group prompts that differ from their first token "
            "on. Give the rows a prompt that they all begin with."
        )
    return start
