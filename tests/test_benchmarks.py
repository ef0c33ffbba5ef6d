import pytest

from benchmarks import ours, transport
from benchmarks.figures import Result, Yardstick
from benchmarks.trial import Meter, Step, Trial
from benchmarks.workloads import WORKLOADS
from tests.commands import write_lines


def test_dpo_is_charged_for_its_reference(model_folder, tmp_path):
    pairs = [{"prompt": f"{i}?", "chosen": "abc", "rejected": "d"} for i in range(16)]
    rows, meter = write_lines(tmp_path / "rows.jsonl", pairs), Meter()
    ours.train(Trial("pairs", model_folder(), str(rows), 2, "cpu", str(tmp_path)), meter)
    assert [step.tokens for step in meter.steps] == [WORKLOADS["pairs"].batch_size * 6] * 2


def test_the_share_of_the_peak_is_worked_out_as_on_paper():
    step = Step(seconds=2, tokens=10, learning=0.5, positions=30, differentiated=5)
    result, slower = Result([step], 2**30), Result([Step(seconds=5)], 0)
    # 2 x (100 x (30 + 2 x 5) + 20 x 10 x 3) = 9,200 operations in 2 s
    row = Yardstick(body=100, head=20, peak=10_000).row("ours", result, slower, trains=True)
    assert row == ["ours", "2.00", "2.00-2.00", "2.50x", "10", "30", "1.0", "46%"]


def test_each_of_two_ranks_is_sent_half_of_a_batch_and_its_tokens_come_back_in_place(ranks_of):
    found = transport.measure(ranks_of(2), transport.make_batch(completions=144, tokens=500))
    assert [each / found.batch_bytes for each in found.received_bytes] == pytest.approx(
        [0.5, 0.5], abs=0.02
    )
    assert found.batch_bytes < 18 * 144 * 500  # A Python float alone would take 24 bytes.
