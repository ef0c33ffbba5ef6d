"""A trajectory: the calls to the model in one context, and the batch that a group of them makes."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy import ndarray

from rlexp.batching.batch import Batch
from rlexp.batching.packing import shared_length
from rlexp.batching.picture_ids import id_type, pictures_in
from rlexp.errors import RunError
from rlexp.generation.session import Completion
from rlexp.types import Tokens


@dataclass(frozen=True)
class ModelCall:
    """The tokens that were added to the context, and what the model sampled after them."""

    added: Tokens  # the prompt in an episode's first call, and an observation in a later one
    completion: Completion


@dataclass
class Trajectory:
    """Each call extends the last, so the trainer scores exactly what the generator was fed."""

    calls: list[ModelCall] = field(default_factory=list)
    truncated: bool = False  # whether it ended for lack of room

    @property
    def prompt_ids(self) -> Tokens:
        return self.calls[0].added

    @property
    def turns(self) -> list[Completion]:
        return [call.completion for call in self.calls]

    @property
    def observations(self) -> list[Tokens]:
        """The tokens between each two turns."""
        return [call.added for call in self.calls[1:]]

    @property
    def ids(self) -> ndarray:
        """All tokens after the prompt."""
        return _interleaved([turn.ids.astype(np.int64) for turn in self.turns], self.observations)

    def __len__(self) -> int:
        return sum(len(turn.ids) for turn in self.turns) + sum(map(len, self.observations))

    @property
    def routes(self) -> ndarray:
        """The experts of each token, the prompt's too, from the call that first fed it."""
        parts, fed = [], 0
        for turn in self.turns:
            assert turn.routes is not None
            parts.append(turn.routes[fed:])
            fed = len(turn.routes)
        if fed != (expected := len(self.prompt_ids) + len(self) - 1):
            raise RunError(f"The generator gave routes for {fed} tokens, and was fed {expected}.")
        return np.concatenate([*parts, np.full_like(parts[0][:1], -1)])

    def column(self, values: Callable[[Completion], ndarray], filler: float, lead: int) -> ndarray:
        """Spreads the turns' values over the tokens, after `lead` more that are not sampled."""
        fillers = [np.full(len(each), filler) for each in self.observations]
        joined = _interleaved(list(map(values, self.turns)), fillers)
        return np.pad(joined, (lead, 0), constant_values=filler) if lead else joined


def _interleaved(turns: Sequence[ndarray], between: Sequence[Tokens | ndarray]) -> ndarray:
    pairs = itertools.zip_longest(turns, between, fillvalue=())
    return np.concatenate([np.asarray(each, turns[0].dtype) for pair in pairs for each in pair])


def as_batch(groups: Sequence[Sequence[Trajectory]]) -> Batch:
    """Makes an example of each group.

    Where a reset or an agent gave them different prompts, the example's prompt is their shared
    start, which may be empty. Each sequence leads with the rest of its own, marked as observed.
    """
    prompts = [_prompt_of(group) for group in groups]
    pairs = [(e, e.prompt_ids[len(p) :]) for p, g in zip(prompts, groups, strict=True) for e in g]

    def column(values: Callable[[Completion], ndarray], filler: float) -> ndarray:
        return np.concatenate([each.column(values, filler, len(lead)) for each, lead in pairs])

    lengths = np.array([len(lead) + len(episode) for episode, lead in pairs], np.int64)
    sampled = column(lambda turn: np.ones(len(turn.ids), np.bool_), False)
    versions = np.array([episode.turns[0].version for episode, _ in pairs], np.int32)
    is_cut = pairs[0][0].turns[0].kept is not None
    pictures = pictures_in(call.added for episode, _ in pairs for call in episode.calls)
    ids = [np.append(np.array(lead, np.int64), episode.ids) for episode, lead in pairs]
    return Batch(
        np.array(list(map(len, prompts)), np.int64),
        np.array(list(map(len, groups)), np.int64),
        np.concatenate([np.array(prompt, id_type(pictures)) for prompt in prompts]),
        lengths,
        np.concatenate(ids, dtype=id_type(pictures)),
        sampled,
        truncated=np.array([episode.truncated for episode, _ in pairs], np.bool_),
        generator_logprobs=column(lambda turn: turn.logprobs, 0),
        kept=column(lambda turn: np.asarray(turn.kept), 1) if is_cut else None,
        weight_versions=versions.repeat(lengths),
        observed=~sampled,
        pictures=pictures,
        **_routes(prompts, groups),
    )


def _routes(
    prompts: Sequence[Tokens], groups: Sequence[Sequence[Trajectory]]
) -> dict[str, ndarray]:
    """Returns the columns of routes, if known. A prompt has those of its first sample."""
    if groups[0][0].turns[0].routes is None:
        return {}
    pairs = [(len(p), [each.routes for each in g]) for p, g in zip(prompts, groups, strict=True)]
    return {
        "prompt_routes": np.concatenate([routes[0][:shared] for shared, routes in pairs]),
        "routes": np.concatenate([each[shared:] for shared, routes in pairs for each in routes]),
    }


def _prompt_of(group: Sequence[Trajectory]) -> Tokens:
    first, last = (pick(each.prompt_ids for each in group) for pick in (min, max))
    return first if first == last else first[: shared_length(np.array(first), np.array(last))]
