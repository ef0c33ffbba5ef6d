"""What one pass through the layers is given, and how the layers find it.

A pass is one flat row of tokens: a pack, or one new token for each sequence in a cache. Only
attention and recurrent layers look beyond their own token, and they do so through this record.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor, nn

if TYPE_CHECKING:
    from rlexp.modeling.bands import Bands


@dataclass(frozen=True)
class Layer:
    """One attention layer, with the settings that affect its attention scores."""

    module: nn.Module
    scale: float
    softcap: float | None
    window: int | None  # a query sees this many positions, its own included
    kernel: "Kernel | None" = None  # in place of torch's
    sinks: Tensor | None = None  # each head's score for a key that has no value


class Kernel(Protocol):
    def masked(
        self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
    ) -> Tensor:
        """Does what `masked_attention` does."""

    def packed(
        self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, bands: "Bands"
    ) -> Tensor:
        """Attends within a pack. Tensors are as for `Attend`."""


class Attend(Protocol):
    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attends. Tensors are [tokens, heads, head_dim]; key and value may have fewer heads."""


@dataclass(frozen=True)
class Recurrence:
    """One recurrent operation of a layer. Its heads, or channels, are independent of each other.

    `run(*inputs, *weights, valid, state)` takes inputs of [runs, tokens, heads, ...] and returns
    the outputs and each run's state after its valid tokens. A state of None is that of a start.
    `step(*inputs, *weights, state)` takes one token, [runs, heads, ...], and updates the state.
    """

    name: object  # what its states are kept under
    run: Callable[..., tuple[Tensor, Tensor]]
    step: Callable[..., Tensor]
    weights: Sequence[Tensor] = ()  # [heads, ...]


class Scan(Protocol):
    def __call__(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        """Runs each sequence from its own state. Tensors are [tokens, heads, ...]."""


@dataclass
class Routing:
    """What a pass's routers are told, and what they chose. Layers count among those of experts."""

    replayed: Tensor | None = None  # [rows, layers, top_k]; -1 leaves a row to its router
    balances: bool = False  # whether `scores` are wanted
    chosen: dict[int, Tensor] = field(default_factory=dict)  # their own choice, by layer
    scores: dict[int, Callable[[], Tensor]] = field(default_factory=dict)  # give probabilities
    is_open: bool = True  # A layer that is recomputed in the backward pass notes nothing.


@dataclass(frozen=True)
class PassInputs:
    """All that one pass through the layers is given, in training and in decoding alike."""

    ids: Tensor  # [rows]
    positions: Tensor  # [rows], or [axes, rows] where pictures have several
    attend: Attend | None = None  # It knows which rows see which.
    received: Tensor | None = None  # the previous pipeline stage's output, [rows, width]
    scan: Scan | None = None  # It knows which row follows which.
    routing: Routing = field(default_factory=Routing)
    pictures: Mapping[str, Any] | None = None  # the features for the placeholders among `ids`


_current: ContextVar[PassInputs | None] = ContextVar("pass", default=None)
current_pass = _current.get


@contextmanager
def during(inputs: PassInputs | None) -> Iterator[None]:
    """Makes a pass the current one. Few models hand an argument down to every kind of layer."""
    token = _current.set(inputs)
    try:
        yield
    finally:
        _current.reset(token)
