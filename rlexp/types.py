"""The records that cross layers and processes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

    from rlexp.files.pictures import Picture

T = TypeVar("T")
Tokens = tuple[int, ...]  # A negative id stands for part of a picture: see batching/picture_ids.py.
Key = tuple[int, ...]  # All of an episode's randomness. Those of a group differ in the last part.
Logprobs = tuple[float, ...]  # one per token of a continuation
Metrics = dict[str, float]

THUMBNAILS = "thumbnails"  # a folder in a run


@dataclass(frozen=True)
class Distribution:
    """How logits become probabilities. The generator and the trainer are given the same one."""

    temperature: float = 1.0  # 0 picks the likeliest token
    top_p: float = 1.0
    top_k: int | None = None
    vocab_size: int | None = None  # ids from here up pad the embedding and have no text
    with_entropy: bool = False  # whether the trainer also computes the entropy
    pooled: Tokens | None = None  # each of these has, untruncated, the probability of them all
    banned: Tokens = ()  # A reply cannot hold these, since they call for a picture.

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k is not None

    @property
    def untruncated(self) -> Distribution:
        """The same temperature over the whole vocabulary."""
        return Distribution(self.temperature, vocab_size=self.vocab_size, banned=self.banned)


@dataclass(frozen=True)
class Sampling:
    distribution: Distribution
    max_new_tokens: int
    stop_ids: frozenset[int]
    stop_strings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Request:
    """A prompt to complete. Sample `i` draws its randomness from `(*key, i)` and nothing else."""

    prompt: Tokens
    key: tuple[int, ...]
    samples: int


@dataclass(frozen=True)
class Encoding:
    """A text as a reward model is fed it."""

    ids: Tokens
    type_ids: Tokens = ()  # which text of a pair each token is from, if the model is told


# Why an agent's call began a further context.
FORKS = {
    "fresh": "a request began a new conversation",
    "branch": "two requests went on from the same reply",
    "resampled": "the same messages got several replies",
    "tools": "the tools or the template's arguments changed",
    "system": "the system message changed",
    "reply": "a reply came back with another text or other arguments",
    "history": "earlier messages were changed or left out",
}


@dataclass(frozen=True)
class AgentContext:
    """Where a sample stands in an agent's episode."""

    episode: int  # among its step's
    context: int = 0
    fork: str = ""  # a key of FORKS, or "" for the first context
    fault: str = ""  # the agent's
    returned: str | None = None  # the text that the agent returned, if it did
    opening: str = ""  # the text of the context's prompt; filled in for those saved


@dataclass(frozen=True)
class Sample:
    """A graded completion, as it is logged."""

    prompt: str
    completion: str
    reward: float | None
    prompt_ids: Tokens = ()
    completion_ids: Tokens = ()
    logprobs: Logprobs = ()  # the generator's
    trainer_logprobs: Logprobs = ()
    weight_version: int | None = None  # None if nothing was sampled
    extras: dict[str, str] = field(default_factory=dict)  # what reward functions logged about it
    tokens: tuple[str, ...] = ()  # the text of each completion id; filled in for those saved
    loss_mask: tuple[int, ...] = ()  # 1 for a sampled token, and 0 for one of an observation
    newer_logprobs: Logprobs = ()  # the trainer's in place of the above, if its weights are newer
    row: str = ""  # its place in its file
    source: str = ""  # its name in dataset.mix, or benchmark/NAME
    answer: str | None = None  # the row's
    rewards: dict[str, float | None] = field(default_factory=dict)  # each part, before its weight
    agent: AgentContext | None = None
    pictures: tuple[Picture, ...] = ()  # in its prompt and its observations
    image_places: tuple[int, ...] = ()  # where the observations' ones start in `completion_ids`

    @property
    def record(self) -> dict[str, Any]:
        """Its line in a file, which has an agent's fields among the others."""
        apart = ("agent", "pictures", "image_places")
        own = {name: value for name, value in vars(self).items() if name not in apart} | self.images
        return own | vars(self.agent) if self.agent else own

    @property
    def images(self) -> dict[str, Any]:
        """The fields that name its pictures' thumbnails in the run's folder, if it has any."""
        files = [f"{THUMBNAILS}/{each.digest}.jpg" for each in self.pictures]
        asked = len(files) - len(self.image_places)
        places = {"prompt_images": asked, "image_places": self.image_places}
        return {"images": files} | places if files else {}


@dataclass(frozen=True)
class Continuation:
    """Tokens to score after a prompt, and what a loss needs to know about them."""

    ids: Tokens
    loss_mask: tuple[bool, ...] | None = None  # None trains on every token
    kept: tuple[int, ...] | None = None  # how many tokens top-p and top-k left at each step
    advantage: float = 0.0
    generator_logprobs: Logprobs | None = None
    old_logprobs: Logprobs | None = None  # before the rollout's first update
    ref_logprobs: Logprobs | None = None  # for DPO only their sum, as the tokens may differ

    @property
    def mask(self) -> tuple[bool, ...]:
        return self.loss_mask or (True,) * len(self.ids)


@dataclass(frozen=True)
class Example:
    """A prompt with N continuations: a GRPO group, a DPO pair or an SFT row.

    Datasets hold examples. `Batch` is the same in arrays, for the way to the ranks and back.
    """

    prompt: Tokens
    continuations: tuple[Continuation, ...]


def singles(examples: Sequence[Example]) -> list[Example]:
    """Returns one example for each continuation."""
    return [Example(e.prompt, (c,)) for e in examples for c in e.continuations]


def continuations_of(examples: Sequence[Example]) -> list[Continuation]:
    return [continuation for example in examples for continuation in example.continuations]


@dataclass(frozen=True)
class TokenLogprobs:
    """The model's output for a micro-batch: one value for each of its `ids`, [tokens]."""

    sampled: Tensor  # under the distribution as top-p and top-k cut it
    untruncated: Tensor  # at the same temperature, over the whole vocabulary
    forced: Tensor | None = None  # 1 where the trainer's own cut would have left the token out
    entropy: Tensor | None = None  # of the untruncated distribution, if it was asked for


@dataclass(frozen=True)
class Progress:
    """The optimizer's steps so far, and those left out because something was not finite."""

    updates: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0


class Once(Protocol):
    def __call__(self, key: Hashable, work: Callable[[], T]) -> T:
        """Returns the work's result, which may be the one that it had before under this key."""


def every_time(key: Hashable, work: Callable[[], T]) -> T:
    return work()
