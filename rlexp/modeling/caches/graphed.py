"""Decoding through CUDA graphs, which launch all of a token's kernels in one call.

A graph repeats the same kernels on the same memory. So a pass is padded to one of a few shapes,
each of which is captured when it first comes, and its inputs are copied into that graph's tensors.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from rlexp.errors import RunError, first_line
from rlexp.kernels.transfer import to_device
from rlexp.modeling.caches.slots import SlotCache
from rlexp.modeling.inputs import PassInputs

COLUMN_STEP = 256  # Keys are read in multiples of it, and sequences in powers of two.

Forward = Callable[[PassInputs], Tensor]
Replay = Callable[[], Tensor]


@dataclass(frozen=True)
class _Graph:
    tokens: Tensor  # [3, rows]: ids, columns of the cache, and positions, which pictures may move
    received: Tensor | None
    replay: Replay


class GraphedCache(SlotCache):
    def resize(self, slots: int, columns: int) -> None:
        self._forget_graphs()  # They hold the addresses of the old keys and values.
        super().resize(slots, columns)

    def forward(self, forward: Forward, inputs: PassInputs) -> Tensor:
        """Makes the pass that `advance` has opened. The next one overwrites its result."""
        count, received = len(inputs.ids), inputs.received
        # A padding row writes past the end of its slot's sequence, where the next token will go.
        holders = self._holders[: 1 << (count - 1).bit_length()]
        positions = [self.lengths[each] - 1 for each in holders[:count] if each is not None]
        positions += [0 if each is None else self.lengths[each] for each in holders[count:]]
        columns = min((max(positions) // COLUMN_STEP + 1) * COLUMN_STEP, self._columns)
        tokens = to_device([[0] * len(holders), positions, positions], self._device)
        tokens[0, :count], tokens[2, :count] = inputs.ids, inputs.positions
        if all(columns > captured for _, captured in self._graphs):
            self._forget_graphs()  # Their memory is in blocks that are too small to use again.
        if (shape := (len(holders), columns)) not in self._graphs:
            blank = None if received is None else received.new_zeros(shape[0], received.shape[1])
            self._graphs[shape] = self._captured(forward, tokens, blank, columns)
        graph = self._graphs[shape]
        graph.tokens.copy_(tokens)
        if graph.received is not None and received is not None:
            graph.received[:count] = received
        return graph.replay()[:count]

    def _forget_graphs(self) -> None:
        """Drops all graphs at once, since freeing one frees the cuBLAS workspace that all use."""
        self._graphs: dict[tuple[int, int], _Graph] = {}
        self._capture = GraphCapture()

    def _captured(
        self, forward: Forward, tokens: Tensor, received: Tensor | None, columns: int
    ) -> _Graph:
        def run() -> Tensor:
            self._open(tokens[1], 0, columns - 1)
            return forward(PassInputs(tokens[0], tokens[2], self, received))

        return _Graph(tokens, received, self._capture(run))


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
