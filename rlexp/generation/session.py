"""A generator rank's side of a rollout: turns come in, and come back as they end."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Protocol

from rlexp.types import Completion, Request, Sampling, TurnRequest


class Session(Protocol):
    """Samples under one set of weights, and remembers each episode's earlier turns."""

    def advance(
        self, turns: Sequence[TurnRequest], ended: Sequence[int], passes: int | None
    ) -> dict[int, Completion]:
        """Queues turns, forgets the `ended` episodes, and returns finished turns by episode.

        It returns after so many forward passes, or when nothing is left that it can work on.
        """


class SessionHost(ABC):
    """A worker that generates. All of a generator's ranks open and close a session together."""

    open_session: Session
    _closing: ExitStack | None = None

    @abstractmethod
    def session(self, sampling: Sampling) -> AbstractContextManager[Session]: ...

    def complete(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        return complete(self.session(sampling), requests, sampling)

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


def complete(
    session: AbstractContextManager[Session], requests: Sequence[Request], sampling: Sampling
) -> list[list[Completion]]:
    """Samples a group of single turns for each request."""
    keyed = [(each.prompt, (*each.key, i)) for each in requests for i in range(each.samples)]
    turns = [
        TurnRequest(number, prompt, key, sampling.max_new_tokens, is_last=True)
        for number, (prompt, key) in enumerate(keyed)
    ]
    with session as opened:
        finished = opened.advance(turns, (), None)
    in_order = (finished[turn.episode] for turn in turns)
    return [[next(in_order) for _ in range(request.samples)] for request in requests]
