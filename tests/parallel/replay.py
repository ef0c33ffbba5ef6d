"""Replays what each rank asked of the others by NCCL's rules, under which every call blocks."""

from collections import deque
from typing import NamedTuple


class Call(NamedTuple):
    """One rank's side of a collective or of a transfer. All members must make an equal one."""

    kind: str
    members: tuple  # For a transfer, these are the sender and the receiver.
    contents: tuple  # shapes and dtypes


def contents(*tensors):
    return tuple((tuple(tensor.shape), tensor.dtype) for tensor in tensors)


def transfers(own, send, receive, rank_of=lambda peer: peer):
    """Returns the calls of one `send_recv`, which are in flight together."""
    calls = [Call("transfer", (own, rank_of(send[1])), contents(send[0]))] if send else []
    if receive:
        calls.append(Call("transfer", (rank_of(receive[1]), own), contents(receive[0])))
    return calls


def stuck_ranks(logs):
    """Returns the calls in which ranks wait for ever. A log lists a rank's sets of calls."""
    queues = [deque(list(calls) for calls in log if calls) for log in logs]

    def waits_in(rank, call):
        return bool(queues[rank]) and call in queues[rank][0]

    while ready := {
        call
        for call in {call for queue in queues if queue for call in queue[0]}
        if all(waits_in(rank, call) for rank in call.members)
    }:
        for call in ready:
            for rank in call.members:
                queues[rank][0].remove(call)
                if not queues[rank][0]:
                    queues[rank].popleft()
    return {rank: queue[0] for rank, queue in enumerate(queues) if queue}
