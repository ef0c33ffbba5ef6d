"""An environment as its episode left it, on its way to the reward functions in another process."""

import pickle
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

import cloudpickle

from rlexp.usercode.code import import_once
from rlexp.usercode.sources import Sources


@dataclass(frozen=True)
class Copy:
    """An object's class and attributes. Each is pickled alone, so that none spoils the rest."""

    kind: bytes
    attributes: dict[str, bytes]  # empty for one that cannot be pickled

    @classmethod
    def of(cls, original: object) -> "Copy":
        state: Any = object.__getstate__(original)  # With __slots__, it is a pair.
        parts = (part or {} for part in (state if isinstance(state, tuple) else [state]))
        pickled = {name: _pickled(value) for part in parts for name, value in part.items()}
        return cls(cloudpickle.dumps(type(original)), pickled)

    def load(self) -> Any:
        kind, state = pickle.loads(self.kind), {}
        for name, pickled in self.attributes.items():
            with suppress(Exception):  # Reading the attribute will say that it is absent.
                state[name] = pickle.loads(pickled)
        changes: dict[str, Any] = {n: _absent(kind, n) for n in self.attributes if n not in state}
        if hasattr(kind, "__del__"):  # What it would clean up is the original's.
            changes["__del__"] = lambda _: None
        copy: Any = object.__new__(type(kind.__name__, (kind,), changes) if changes else kind)
        for name, value in state.items():
            object.__setattr__(copy, name, value)
        return copy


@dataclass(frozen=True)
class FinalState:
    name: str  # of the environment's class or the agent, under which its reward is logged
    reward: float | None = None  # from its get_reward, or the number that the agent returned
    copy: Copy | None = None  # only if the user has a reward function that could read it
    is_lost: bool = False  # Its process died or the agent failed, so there is no score.
    is_agents: bool = False  # dataset.reward then applies only if the next is set.
    wants_grading: bool = False  # The agent returned text or None.
    file: str = ""  # that defines the class, if Python would not find it by its module's name
    sources: Sources = field(default_factory=dict)

    def environment(self) -> Any:
        assert self.copy is not None
        if self.file:
            import_once(self.file, self.sources)
        return self.copy.load()


def _pickled(value: object) -> bytes:
    with suppress(Exception):  # Pickling runs the user's code.
        return cloudpickle.dumps(value)
    return b""


def _absent(owner: type, name: str) -> property:
    def refuse(_: object) -> NoReturn:
        raise RuntimeError(
            f"{owner.__name__}.{name} cannot be pickled, so it stayed in the environment's "
            "process. Use it in get_reward(), or keep what the reward needs in a plain attribute"
        )

    return property(refuse)
