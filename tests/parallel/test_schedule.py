from types import SimpleNamespace

import pytest
import torch

from rlexp.parallel.schedule import run_1f1b
from rlexp.parallel.threads import on_threads
from tests.parallel.replay import stuck_ranks, transfers


@pytest.mark.parametrize(
    ("count", "expected"),
    [(1, ["Ff", "Ff", "Ff"]), (5, ["FFFfFfFfff", "FFfFfFfFff", "FfFfFfFfFf"])],
)
def test_stages_overlap_micro_batches_of_differing_lengths(count, expected):
    def stage(group):
        weight, order = torch.tensor(2.0 + group.rank, requires_grad=True), []

        def forward(index, received):
            order.append("F")
            output = (torch.ones(index + 1) if received is None else received) * weight
            output.register_hook(lambda _: order.append("f"))
            return output.sum() if group.rank == 2 else output

        run_1f1b(group, count, forward, lambda index: torch.empty(index + 1))
        return "".join(order), weight.grad.item()

    orders, gradients = zip(*on_threads(3, stage), strict=True)
    assert list(orders) == expected  # F is a forward pass and f a backward one
    tokens = count * (count + 1) / 2
    assert gradients == (3 * 4 * tokens, 2 * 4 * tokens, 2 * 3 * tokens)


def transfers_of(rank, stages, count):
    log = []
    group = SimpleNamespace(rank=rank, size=stages)
    group.send_recv = lambda send=None, receive=None: log.append(transfers(rank, send, receive))

    def forward(index, received):
        given = torch.ones(index + 1, requires_grad=True) if received is None else received
        return given.sum() if rank == stages - 1 else 2 * given

    run_1f1b(group, count, forward, lambda index: torch.empty(index + 1))
    return log


@pytest.mark.parametrize("learns", [True, False])
@pytest.mark.parametrize("stages", [2, 3, 4, 8])
def test_no_stage_waits_for_ever_where_a_send_blocks(stages, learns):
    for count in range(2 * stages + 2):
        with torch.set_grad_enabled(learns):
            logs = [transfers_of(rank, stages, count) for rank in range(stages)]
        assert sum(len(calls) for log in logs for calls in log) == 2 * (1 + learns) * count * (
            stages - 1
        )
        assert stuck_ranks(logs) == {}


def test_sending_before_receiving_would_deadlock():
    logs = [transfers_of(rank, 2, 3) for rank in range(2)]
    assert list(stuck_ranks([[[call] for calls in log for call in calls] for log in logs])) == [
        0,
        1,
    ]
