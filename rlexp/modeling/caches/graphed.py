"""Decoding through CUDA graphs, which launch all of a token's kernels in one call.

A graph repeats the same kernels on the same memory. So a pass is padded to one of a few shapes,
each of which is captured when it first comes, and its inputs are copied into that graph's tensors.
The graphs serve later rollouts too, for as long as all that they read stays where it is.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from rlexp.errors import RunError, first_line
from rlexp.modeling.caches.paged import PagedCache
from rlexp.modeling.inputs import PassInputs
from rlexp.parallel.groups import Group

COLUMN_STEP = 256  # Keys are read in multiples of it, and sequences in powers of two.

Forward = Callable[[PassInputs], Tensor]
Replay = Callable[[], Tensor]


@dataclass(frozen=True)
class _Graph:
    tokens: Tensor  # [2, rows]: ids, and positions, which pictures may move
    places: Tensor  # [rows, 3 + pages], as `PagedCache._open` takes them
    received: Tensor | None


class GraphedCache(PagedCache):
    def __init__(self, device: torch.device, page: int) -> None:
        super().__init__(device, page)
        self._opened = 1  # Page 0 is no sequence's, so a padding row of zeros harms none.
        self._kept: dict[Hashable, Tensor] = {}
        self._stale: set[Hashable] = set()  # those that this rollout has not written yet
        self._addresses: list[int] = []
        self._forget_graphs()

    def begin(self) -> None:
        """Empties the cache for a rollout."""
        self.drop(list(self.lengths))
        self._stale = set(self._kept)

    def check_addresses(self, weights: Iterable[Tensor], ranks: Group) -> None:
        """Drops the graphs if a weight has moved. A capture has collectives, so all `ranks` do."""
        before, self._addresses = self._addresses, [each.data_ptr() for each in weights]
        if any(ranks.all_gather_object(before != self._addresses)):
            self._forget_graphs()

    def keep(self, name: Hashable, values: Tensor) -> Tensor:
        """Returns a copy of the values, in the memory that this name has had in every rollout."""
        if name not in self._kept:
            self._kept[name] = torch.empty_like(values)
        self._stale.discard(name)
        return self._kept[name].copy_(values)

    def forward(self, forward: Forward, inputs: PassInputs) -> Tensor:
        """Makes the pass that `advance` has opened. The next one overwrites its result."""
        (count, width), received = self._step.shape, inputs.received
        step = -(-COLUMN_STEP // self.page)
        shape = 1 << (count - 1).bit_length(), 3 + -(-(width - 3) // step) * step
        while self._stale:  # The prefill has not renewed it, and a graph may read it.
            del self._kept[self._stale.pop()]
            self._forget_graphs()
        if all(shape[1] > captured for _, captured in self._graphs):
            self._forget_graphs()  # Their memory is in blocks that are too small to use again.
        graph, replay = self._graphs.get(shape) or (self._blank(shape, received), None)
        graph.places.zero_()[:count, :width] = self._step
        graph.tokens[0, :count], graph.tokens[1, :count] = inputs.ids, inputs.positions
        if graph.received is not None and received is not None:
            graph.received[:count] = received

        def run() -> Tensor:
            self._open(graph.places, 0)
            return forward(PassInputs(graph.tokens[0], graph.tokens[1], self, graph.received))

        self._graphs[shape] = graph, (replay := replay or self._capture(run))
        return replay()[:count]

    def _blank(self, shape: tuple[int, int], received: Tensor | None) -> _Graph:
        blank = None if received is None else received.new_zeros(shape[0], received.shape[1])
        return _Graph(self._step.new_zeros(2, shape[0]), self._step.new_zeros(shape), blank)

    def _make_room(self) -> None:
        """Takes all that is reserved at once, since graphs hold the old stores' addresses."""
        if self._opened > self._capacity:
            self._forget_graphs()
            self._allocate(max(self._opened, self._limit + 1))

    def _forget_graphs(self) -> None:
        """Drops all graphs at once, since freeing one frees the cuBLAS workspace that all use."""
        self._graphs: dict[tuple[int, int], tuple[_Graph, Replay]] = {}
        self._capture = GraphCapture()


class GraphCapture:
    """Captures CUDA graphs.

    Its graphs share their memory, so one's result must be read before another is replayed.
    """

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, run: Callable[[], Tensor]) -> Replay:
        graph, stream = torch.cuda.CUDAGraph(), _side_stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()  # cuBLAS, NCCL and compiled blocks set themselves up, which cannot be captured.
        try:
            # In the default mode, a call on NCCL's watchdog thread would spoil the capture.
            capture = torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local")
            with torch.cuda.stream(stream), capture:  # One that fails does not restore the stream.
                result = run()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = first_line(error.__context__ or error)  # Ending the capture fails too.
            raise RunError(
                f"This model's decoding cannot be captured ({cause}). "
                "Set backend.cuda_graphs=false."
            ) from error

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


@cache
def _side_stream() -> torch.cuda.Stream:
    """Returns the one stream for all captures, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream()
