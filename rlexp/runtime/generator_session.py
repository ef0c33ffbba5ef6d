"""The driver's side of a rollout: which of the generator's replicas samples which turns."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass, field, replace
from functools import partial

from rlexp.batching.picture_ids import Pictures, pictures_in
from rlexp.errors import RunError
from rlexp.generation.session import Completion, SessionHost, TurnRequest
from rlexp.modeling.vision.features import EncodedPicture
from rlexp.process.background import LONGEST_WAIT, Lane, Stopwatch, close_lanes, leave_if_closed
from rlexp.runtime.ray_group import RayWorkerGroup
from rlexp.runtime.worker_group import Replicas, WorkerGroup

Turns = dict[int, Completion]  # by context
Orders = tuple[list[TurnRequest], list[int]]  # a replica's new turns, and its ended contexts
Encode = Callable[[Pictures], Mapping[int, EncodedPicture]]

_PASSES = 8  # that a replica makes before it comes back for waiting groups


@dataclass
class _Replica:
    costs: dict[int, int] = field(default_factory=dict)  # of each context that it holds
    load: int = 0  # their sum
    sampling: set[int] = field(default_factory=set)  # the contexts whose turn it owes
    orders: Orders = field(default_factory=lambda: ([], []))  # for its next call

    def add(self, turn: TurnRequest) -> None:
        self.sampling.add(turn.context)
        self.orders[0].append(turn)

    def release(self, context: int) -> None:
        self.load -= self.costs.pop(context)

    def take_orders(self) -> Orders:
        orders, self.orders = self.orders, ([], [])
        return orders


class GeneratorSession:
    """Shares contexts out as they come, and has all replicas advance together.

    A context's turns go to one replica, since that has its earlier ones in its cache.
    """

    def __init__(
        self,
        workers: WorkerGroup[SessionHost],
        replicas: Replicas,
        version: int,
        busy: Stopwatch,
        encode: Encode,
    ) -> None:
        self._encode = encode
        self._workers, self._layout, self._version, self._busy = workers, replicas, version, busy
        self._replicas = [_Replica() for _ in range(replicas.count)]
        self._homes: dict[int, _Replica] = {}  # by context
        self._waiting = deque[list[TurnRequest]]()  # groups that have no replica yet
        self._is_sampling = False

    def advance(
        self, turns: Sequence[TurnRequest], ended: Sequence[int], passes: int | None
    ) -> Turns:
        """Does as `Session.advance`, over all replicas."""
        turns = self._with_pictures(turns)
        for context in ended:
            (home := self._homes.pop(context)).release(context)
            home.orders[1].append(context)
        for turn in turns:
            if turn.context in self._homes:
                self._homes[turn.context].add(turn)
            elif turn.beside is not None and turn.beside in self._homes:
                self._settle(turn, self._homes[turn.beside], _cost([turn]))
        first_turns = (turn for turn in turns if turn.context not in self._homes)
        groups = [list(same) for _, same in itertools.groupby(first_turns, lambda t: t.key[:-1])]
        self._waiting += sorted(groups, key=_cost, reverse=True)
        self._is_sampling = True
        with self._busy.running():
            finished = self._sample(passes)
        self._is_sampling = False
        _check_versions([turn.version for turn in finished.values()], self._version)
        return finished

    def close(self) -> None:
        if not self._is_sampling:  # After a rank's fault, the others may never answer.
            self._workers.run(lambda worker: worker.end_session(), "generate")

    def _with_pictures(self, turns: Sequence[TurnRequest]) -> Sequence[TurnRequest]:
        shown = {ids: pictures_in([ids]) for ids in {turn.prompt for turn in turns}}
        if not (pictures := {code: each for own in shown.values() for code, each in own.items()}):
            return turns
        with self._busy.running():
            ready = self._encode(pictures)
        return [replace(t, pictures={code: ready[code] for code in shown[t.prompt]}) for t in turns]

    def _sample(self, passes: int | None) -> Turns:
        self._place()
        orders = [replica.take_orders() for replica in self._replicas]
        replies = _send(self._workers, self._layout, orders, passes)
        return {context: turn for reply in replies for context, turn in reply.items()}

    def _place(self) -> None:
        """Gives each waiting group to the least loaded replica, while any has room for it."""
        while self._waiting and (roomy := self._with_room(len(self._waiting[0]))):
            group, replica = self._waiting.popleft(), min(roomy, key=lambda each: each.load)
            for turn in group:
                self._settle(turn, replica, _cost(group) // len(group))

    def _settle(self, turn: TurnRequest, replica: _Replica, cost: int) -> None:
        self._homes[turn.context], replica.costs[turn.context] = replica, cost
        replica.load += cost
        replica.add(turn)

    def _with_room(self, contexts: int) -> list[_Replica]:
        return self._replicas


class OnDemandSession(GeneratorSession):
    """Each replica works at its own pace, and takes waiting groups as its turns end."""

    def __init__(
        self,
        workers: RayWorkerGroup[SessionHost],
        replicas: Replicas,
        version: int,
        busy: Stopwatch,
        encode: Encode,
        capacity: int,
    ) -> None:
        """`capacity` is the most turns that a replica decodes together."""
        super().__init__(workers, replicas, version, busy, encode)
        width, self._capacity, self._lane = replicas.width, capacity, Lane(replicas.count)
        self._ranks = [workers[first : first + width] for first in range(0, workers.size, width)]
        self._calls: dict[futures.Future[list[Turns]], int] = {}  # each with its replica

    def close(self) -> None:
        close_lanes(self._lane)
        super().close()

    def _sample(self, passes: int | None) -> Turns:
        finished: Turns = {}
        while True:
            self._place()
            self._call_idle(passes or (_PASSES if self._waiting else None))
            if not self._calls:
                return finished
            finished |= self._await_any()
            if passes:
                return finished

    def _with_room(self, contexts: int) -> list[_Replica]:
        most = max(self._capacity - contexts, 0)
        return [replica for replica in self._replicas if len(replica.sampling) <= most]

    def _call_idle(self, passes: int | None) -> None:
        for index in set(range(len(self._replicas))).difference(self._calls.values()):
            if (replica := self._replicas[index]).sampling:
                ranks = self._ranks[index]
                call = partial(
                    _send, ranks, Replicas(1, ranks.size), [replica.take_orders()], passes
                )
                self._calls[self._lane.submit(call)] = index

    def _await_any(self) -> Turns:
        while not (done := futures.wait(self._calls, LONGEST_WAIT, futures.FIRST_COMPLETED).done):
            leave_if_closed()
        finished: Turns = {}
        for call in done:
            replica, (reply,) = self._replicas[self._calls.pop(call)], call.result()
            for context in reply:
                replica.sampling.remove(context)
            finished |= reply
        return finished


def _cost(group: Sequence[TurnRequest]) -> int:
    return len(group[0].prompt) + len(group) * group[0].max_tokens


def _send(
    workers: WorkerGroup[SessionHost], layout: Replicas, orders: list[Orders], passes: int | None
) -> list[Turns]:
    return workers.scatter(
        lambda worker, own: _advance(worker, *own, passes), orders, layout, "generate"
    )


def _advance(
    worker: SessionHost, turns: Sequence[TurnRequest], ended: Sequence[int], passes: int | None
) -> Turns:
    """Runs on a rank. If it fails, the driver will not close the session, so the rank does."""
    try:
        return worker.open_session.advance(turns, ended, passes)
    except BaseException:
        worker.end_session()
        raise


def _check_versions(versions: Iterable[int], expected: int) -> None:
    if stale := [version for version in versions if version != expected]:
        raise RunError(
            f"The generator sampled from weights of version {min(stale)}, and the trainer's "
            f"are of version {expected}: a weight update was skipped."
        )
