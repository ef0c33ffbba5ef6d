"""A generator rank's side of a rollout: turns come in, and come back as they end."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy import ndarray

from rlexp.files.pictures import Picture
from rlexp.types import Sampling, Tokens

if TYPE_CHECKING:
    from rlexp.modeling.vision.features import EncodedPicture


@dataclass(frozen=True)
class TurnRequest:
    """One turn to sample. It draws its randomness from `key` and nothing else."""

    context: int  # the number of the sequence that it begins or extends
    prompt: Tokens  # all of that context so far
    key: tuple[int, ...]
    max_tokens: int
    is_last: bool  # whether it is known that no turn follows
    # The features of the prompt's pictures, by code. The driver's session adds them.
    pictures: Mapping[int, "EncodedPicture"] = field(default_factory=dict, kw_only=True)
    # The rest is for an agent's calls.
    sampling: Sampling | None = None  # in place of the session's
    is_open_ended: bool = False  # Its context may grow to any length, and may never be used again.
    beside: int | None = None  # a context that a new one is likely to share its start with


@dataclass(frozen=True, eq=False)
class Completion:
    """One sampled turn. Each array has a value for each token."""

    ids: ndarray  # with the stop token, if one came
    logprobs: ndarray  # from the decoding step that chose the token
    kept: ndarray | None  # how many tokens top-p and top-k left
    truncated: bool
    version: int  # the count of optimizer updates before it was sampled
    # The experts of every token that was fed, from the prompt's first on, [tokens, layers, top_k].
    routes: ndarray | None = None

    @classmethod
    def of(
        cls,
        ids: Sequence[int],
        logprobs: Sequence[float],
        kept: Sequence[int] = (),
        *,
        truncated: bool,
        version: int,
        routes: ndarray | None = None,
    ) -> "Completion":
        arrays = np.array(ids, np.int32), np.array(logprobs, np.float32)
        return cls(*arrays, np.array(kept, np.int32) if kept else None, truncated, version, routes)


class Session(Protocol):
    """Samples under one set of weights, and remembers each context's earlier turns."""

    def advance(
        self, turns: Sequence[TurnRequest], ended: Sequence[int], passes: int | None
    ) -> dict[int, Completion]:
        """Queues turns, forgets the `ended` contexts, and returns finished turns by context.

        It returns after so many forward passes, or when nothing is left that it can work on.
        """


class SessionHost(ABC):
    """A worker that generates. All of a generator's ranks open and close a session together."""

    open_session: Session
    _closing: ExitStack | None = None

    @abstractmethod
    def session(self, sampling: Sampling) -> AbstractContextManager[Session]: ...

    @abstractmethod
    def encode(self, pictures: Sequence[Picture]) -> list["EncodedPicture"]:
        """Runs the policy's vision tower, on this rank alone."""

    def begin_session(self, sampling: Sampling) -> None:
        """Opens a session that lasts over several calls from the driver."""
        self.end_session()
        self._closing = ExitStack()
        self.open_session = self._closing.enter_context(self.session(sampling))

    def end_session(self) -> None:
        if closing := self._closing:
            self._closing = None
            vars(self).pop("open_session", None)  # That frees its cache.
            closing.close()
