"""The generator, as an algorithm sees it from the driver."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from rlexp.data.batch import Batch
from rlexp.episodes.episode import SampledTurn
from rlexp.errors import RunError
from rlexp.generation.engine import assign_requests
from rlexp.generation.session import SessionHost
from rlexp.runtime.futures import Future
from rlexp.runtime.weight_sync_client import WeightSyncClient
from rlexp.runtime.worker_group import Replicas, WorkerGroup
from rlexp.types import Request, Sampling, TurnRequest


class GeneratorClient:
    def __init__(
        self,
        workers: WorkerGroup[SessionHost],
        replicas: Replicas,
        weight_sync: WeightSyncClient,
    ) -> None:
        self._workers, self._replicas, self._weight_sync = workers, replicas, weight_sync

    @contextmanager
    def session(self, sampling: Sampling) -> Iterator["GeneratorSession"]:
        """Opens a session on every rank, in which a rollout's turns are sampled.

        It fails unless they come from the trainer's weights as those are when it is opened.
        """
        version = self._weight_sync.expected_version().result()
        self._workers.run(lambda worker: worker.begin_session(sampling), "generate").result()
        session = GeneratorSession(self._workers, self._replicas, version)
        try:
            yield session
        finally:
            if not session.is_waiting:  # After a rank's fault, the others may never answer.
                self._workers.run(lambda worker: worker.end_session(), "generate").result()

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Future[Batch]:
        """Samples a group of completions for each request, as one example of the batch."""
        version = self._weight_sync.expected_version()
        assigned = assign_requests(requests, sampling, self._replicas.count)
        replies = self._workers.scatter(
            lambda worker, own: Batch.of_completions(
                [request.prompt for request in own], worker.complete(own, sampling)
            ),
            ([requests[index] for index in indices] for indices in assigned),
            self._replicas,
            "generate",
        )

        def merge(batches: list[Batch]) -> Batch:
            for batch in batches:
                assert batch.weight_versions is not None
                _check_versions(np.unique(batch.weight_versions), version.result())
            return Batch.concatenate(batches).select(np.argsort(np.concatenate(assigned)))

        return replies.then(merge)


class GeneratorSession:
    """Sends each episode's turns to one replica, since that has its earlier ones in its cache."""

    def __init__(self, workers: WorkerGroup[SessionHost], replicas: Replicas, version: int) -> None:
        self._workers, self._replicas, self._version = workers, replicas, version
        self._homes: dict[int, tuple[int, int]] = {}  # each episode's replica, and its cost there
        self._loads, self.is_waiting = [0] * replicas.count, False

    def advance(
        self, turns: Sequence[TurnRequest], ended: Sequence[int], passes: int | None
    ) -> dict[int, SampledTurn]:
        """Does as `Session.advance`, on all replicas at once."""
        shares: list[tuple[list[TurnRequest], list[int]]] = [([], []) for _ in self._loads]
        for episode in ended:
            replica, cost = self._homes.pop(episode)
            self._loads[replica] -= cost
            shares[replica][1].append(episode)
        self._place([turn for turn in turns if turn.episode not in self._homes])
        for turn in turns:
            shares[self._homes[turn.episode][0]][0].append(turn)
        self.is_waiting = True
        replies = self._workers.scatter(
            lambda worker, own: _advance(worker, *own, passes), shares, self._replicas, "generate"
        ).result()
        self.is_waiting = False
        finished = {episode: turn for reply in replies for episode, turn in reply.items()}
        _check_versions([turn.version for turn in finished.values()], self._version)
        return finished

    def _place(self, first_turns: Sequence[TurnRequest]) -> None:
        """Gives whole groups, the costliest first, to the replica with the least load."""
        groups = [list(same) for _, same in itertools.groupby(first_turns, lambda t: t.key[:-1])]
        costs = [len(group[0].prompt) + len(group) * group[0].max_tokens for group in groups]
        for cost, group in sorted(zip(costs, groups, strict=True), key=lambda pair: -pair[0]):
            replica, each = self._loads.index(min(self._loads)), cost // len(group)
            self._loads[replica] += each * len(group)
            self._homes |= {turn.episode: (replica, each) for turn in group}


def _advance(
    worker: SessionHost, turns: Sequence[TurnRequest], ended: Sequence[int], passes: int | None
) -> dict[int, SampledTurn]:
    """Runs on a rank. If it fails, the driver will not close the session, so the rank does."""
    try:
        finished = worker.open_session.advance(turns, ended, passes)
    except BaseException:
        worker.end_session()
        raise
    return {episode: SampledTurn.of(completion) for episode, completion in finished.items()}


def _check_versions(versions: Iterable[int], expected: int) -> None:
    if stale := [version for version in versions if version != expected]:
        raise RunError(
            f"The generator sampled from weights of version {min(stale)}, and the trainer's "
            f"are of version {expected}: a weight update was skipped."
        )
