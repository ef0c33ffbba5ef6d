"""An environment as its episode left it, on its way to the reward functions in another process."""

import pickle
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

import cloudpickle

from rlexp.user_code import import_code
from rlexp.user_files import Sources


@dataclass(frozen=True)
class Copy:
    """An object with those of its attributes that can be pickled."""

    pickled: bytes
    left_out: tuple[str, ...] = ()

    @classmethod
    def of(cls, original: object) -> "Copy":
        if whole := _pickled(original):
            return cls(whole)
        state = {name: value for name, value in vars(original).items() if _pickled(value)}
        left_out = tuple(name for name in vars(original) if name not in state)
        return cls(cloudpickle.dumps((type(original), state)), left_out)

    def load(self) -> Any:
        if not self.left_out:
            return pickle.loads(self.pickled)
        kind, state = pickle.loads(self.pickled)
        absent = {name: _absent(kind.__name__, name) for name in self.left_out}
        copy: Any = object.__new__(type(kind.__name__, (kind,), absent))
        vars(copy).update(state)
        return copy


@dataclass(frozen=True)
class FinalState:
    name: str  # of the environment's class, under which its reward is logged
    reward: float | None = None  # from its get_reward
    copy: Copy | None = None  # only if the user has a reward function that could read it
    is_lost: bool = False  # Its process was killed, so the episode gets no reward.
    code: Sources = field(default_factory=dict)  # The first file defines the class.

    def environment(self) -> Any:
        assert self.copy is not None
        for file in list(self.code)[:1]:
            if all(getattr(each, "__dict__", {}).get("__file__") != file for each in _modules()):
                import_code(file, self.code)
        return self.copy.load()


def _modules() -> list[object]:
    return list(sys.modules.values())


def _pickled(value: object) -> bytes | None:
    with suppress(Exception):  # Pickling runs the user's code.
        return cloudpickle.dumps(value)
    return None


def _absent(owner: str, name: str) -> property:
    def refuse(_: object) -> NoReturn:
        raise RuntimeError(
            f"{owner}.{name} cannot be pickled, so it stayed in the environment's process. Use it "
            "in get_reward(), or keep what the reward needs in a plain attribute"
        )

    return property(refuse)
