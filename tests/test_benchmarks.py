import math
import os
import random
import re
import sys
from argparse import Namespace
from functools import partial
from unittest import mock

import pytest
from transformers import AutoTokenizer

from benchmarks import compare, ours, shapes, transport
from benchmarks.figures import Result, Yardstick
from benchmarks.gpu_check import agreement, command
from benchmarks.gpu_check.parts import Case
from benchmarks.trial import Meter, Step, Trial
from benchmarks.workloads import WORKLOADS, prose
from rlexp.doctor.check import Check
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


@pytest.mark.slow
def test_one_step_is_timed_if_none_warms_up_and_a_variant_that_fails_is_left_out(
    model_folder, tmp_path, monkeypatch, capsys
):
    contenders = {
        "plain": ("ours.train", {}),
        "too wide": ("ours.train", {"overrides": ("parallelism.pp_size=64",)}),
    }
    monkeypatch.setattr(compare, "contenders", lambda *_: contenders)
    rows = [{"prompt": f"{i}?", "chosen": "abc", "rejected": "d"} for i in range(8)]
    pairs = write_lines(tmp_path / "pairs.jsonl", rows)
    given = {"model": model_folder(), "device": "cpu", "trl_micro_batch": None}
    compare.compare("pairs", Namespace(steps=0, pairs=pairs, **given), Yardstick(1, 1, 1), tmp_path)
    table, warnings = capsys.readouterr()
    assert re.search(r"^plain .* 1\.00x +48 ", table, re.MULTILINE)
    assert "Left out too wide" in warnings and "too wide" not in table


def test_each_of_two_ranks_is_sent_half_of_a_batch_and_its_tokens_come_back_in_place(ranks_of):
    found = transport.measure(ranks_of(2), transport.make_batch(completions=144, tokens=500))
    assert [each / found.batch_bytes for each in found.received_bytes] == pytest.approx(
        [0.5, 0.5], abs=0.02
    )
    assert found.batch_bytes < 18 * 144 * 500  # A Python float alone would take 24 bytes.


@pytest.mark.parametrize("shape", ["tiny", "135M", "1.5B", "gemma-3-1b"])
def test_a_random_models_tokenizer_gives_rows_the_length_that_their_case_names(shape, tmp_path):
    config, text = shapes.config_of(shape), prose(random.Random(1), 50)
    config.save_pretrained(tmp_path)
    shapes.save_tokenizer(config, tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    ids = tokenizer(text)["input_ids"]
    assert (len(ids), tokenizer.decode(ids)) == (500, text)
    assert (tokenizer.eos_token_id, len(tokenizer)) == (0, config.vocab_size - 300)


@pytest.fixture
def gpu_check(monkeypatch, tmp_path, capsys):
    def run(*parts):
        log = tmp_path / "log"
        monkeypatch.setattr(sys, "argv", ["", *parts, "--device=cpu", f"--log={log}"])
        with mock.patch.dict(os.environ), pytest.raises(SystemExit) as stop:
            command.main()
        return stop.value.code, capsys.readouterr().out, log.read_text()

    return run


def test_gpu_check_reports_every_case_and_fails_if_one_does(gpu_check, monkeypatch):
    cases = [
        Case("raises", lambda _: 1 / 0),
        Case("too far", lambda _: [Check("", "error", 0.0, 1), Check("", "error", 2.0, 1)]),
        Case("no number", lambda _: [Check("", "error", math.nan, 1)]),
        Case("close", lambda _: [Check("", "error", 0.5, 1)]),
        Case("on a GPU", lambda _: [], "cuda"),
    ]
    monkeypatch.setattr(command, "PARTS", {"all": cases})
    status, table, log = gpu_check()
    assert re.findall(r"\| all \| .*? \| (.*?) \|", table) == [*["FAIL"] * 3, "PASS", "NOT RUN"]
    assert (status, "1 passed, 3 failed, 1 not run" in table) == (1, True)
    assert "ZeroDivisionError" in log


@pytest.mark.extra
def test_a_case_of_gpu_check_passes_on_the_cpu_and_another_training_fails_it(
    gpu_check, monkeypatch
):
    other = Case("other", partial(agreement.as_one_rank, layout="train.lr=2e-3"))
    monkeypatch.setattr(command, "PARTS", {"two": [command.PARTS["layouts"][1], other]})
    _, table, _ = gpu_check()
    assert "| tp 2 | PASS |" in table
    assert "| other | FAIL | gradient norms' error" in table
