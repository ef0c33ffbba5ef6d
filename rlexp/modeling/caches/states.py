"""The states of recurrent layers, for each sequence that is being decoded or waits for a tool."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from rlexp.batching.packing import Segment
from rlexp.kernels.transfer import to_device
from rlexp.modeling.inputs import Recurrence, Scan
from rlexp.modeling.recurrent.pack_scan import PackScan


class StateCache:
    """The running sequences are moved to the first slots, where a token updates them in place."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._holders: list[int | None] = []  # each slot's sequence
        self._states: dict[object, Tensor] = {}  # [slots, ...], by recurrence

    @property
    def is_used(self) -> bool:
        return bool(self._states)

    def drop(self, sequences: Iterable[int]) -> None:
        dropped = set(sequences)
        self._holders = [None if each in dropped else each for each in self._holders]

    def recording(
        self, segments: Sequence[Segment], sequences: Sequence[int], ends: Sequence[int]
    ) -> Scan:
        """Returns a prefill's scan, which keeps the state after `ends[i]` for `sequences[i]`.

        Either all of them are new, or each segment goes on from its sequence's state.
        """
        pack, slots = PackScan(segments, self._device, ends), self._slots()
        before = to_device([slots.pop(each) for each in sequences if each in slots], self._device)
        kept = to_device(list(slots.values()), self._device)
        self._holders = [*slots, *sequences]

        def record(recurrence: Recurrence, *inputs: Tensor) -> Tensor:
            old = self._states.get(recurrence.name)
            output, new = pack.with_states(recurrence, inputs, None if old is None else old[before])
            self._states[recurrence.name] = torch.stack(new if old is None else [*old[kept], *new])
            return output

        return record

    def advance(self, running: Sequence[int]) -> Scan:
        """Returns the scan of a pass with one token for each of these sequences, in their order."""
        if self._states and self._holders[: len(running)] != running:
            slots = self._slots()
            order = list(dict.fromkeys([*running, *slots]))
            self._holders, index = [*order], to_device([slots[s] for s in order], self._device)
            for name, states in self._states.items():
                self._states[name] = states[index]
        return self._step

    def _step(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        states = self._states[recurrence.name][: len(inputs[0])]
        return recurrence.step(*inputs, *recurrence.weights, states)

    def _slots(self) -> dict[int, int]:
        return {each: slot for slot, each in enumerate(self._holders) if each is not None}
