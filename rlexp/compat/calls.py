"""Calls to ranks as released, which name the worker's method in a string."""

import operator
from collections.abc import Sequence
from typing import Any

from rlexp.runtime.memory import explained_exhaustion


def invoke(target: Any, method: str, *arguments: Any) -> Any:
    with explained_exhaustion(method):
        return operator.attrgetter(method)(target)(*arguments)


class HostByName:
    def call(self: Any, method: str, arguments: tuple[Any, ...], answers: bool) -> Any:
        result = invoke(self._hosted, method, *arguments)
        return result if answers else None


class GroupByName:
    def call(self: Any, method: str, *arguments: Any) -> Any:
        return self.finish(self.start(method, *arguments))[0]

    def call_each(self: Any, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return self.finish(self.start_each(method, arguments))

    def start(self: Any, method: str, *arguments: Any) -> dict[Any, str]:
        shared = self.ray.put(arguments)
        return {r.actor.call.remote(method, shared, r is self.ranks[0]): r.name for r in self.ranks}

    def start_each(self: Any, method: str, arguments: Sequence[tuple[Any, ...]]) -> dict[Any, str]:
        pairs = zip(self.ranks, arguments, strict=True)
        return {rank.actor.call.remote(method, own, True): rank.name for rank, own in pairs}
