import pytest
import torch

from rlexp.parallel.schedule import run_1f1b
from rlexp.parallel.threads import on_threads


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
