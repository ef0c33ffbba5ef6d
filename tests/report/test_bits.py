import json
import math
from dataclasses import replace

import pytest

from rlexp.report.findings import Result
from rlexp.report.runs import read_runs
from rlexp.report.verdicts import judge
from rlexp.tracking.folder import RunFolder
from rlexp.tracking.stretches import EXACT_METHOD, Stretch, write_stretches
from tests.commands import write_lines
from tests.report.recorded import RISING, record


def exact_run(
    path, *, digest="ab" * 32, token=5, errors=1.0, device="cpu", stretch=None, **options
):
    record(path, errors=errors, numerics="exact", **options)
    RunFolder(path).update_status(weights={"step": 12, "sha256": digest}, device=device)
    if stretch is not None:
        own = Stretch(1, json.loads((path / "config.json").read_text()), "float32", device)
        write_stretches(path, [replace(own, **{"exact_method": EXACT_METHOD} | stretch)])
    write_lines(path / "samples.jsonl", [{"step": 2, "completion_ids": [i]} for i in (4, token)])


def verdicts(folder, **changes):
    exact_run(folder / "1")
    exact_run(folder / "2", **changes)
    return judge(read_runs([folder]))


def test_equal_runs_are_bit_identical(tmp_path):
    found = verdicts(tmp_path)
    assert [verdict.result for verdict in found] == [Result.PASS] * 2
    assert "exactly 1" in found[0].text and "bit-identical" in found[1].text


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"more": {"train/grad_norm": math.nextafter(3, 4)}}, "step 1 train/grad_norm"),
        ({"token": 6}, "step 2 sample 2 has other completion_ids"),
        ({"digest": "cd"}, "the weights differ"),
        ({"errors": 1 + 1e-12}, "must be exactly 1"),
    ],
)
def test_the_smallest_difference_fails(tmp_path, changes, text):
    found = verdicts(tmp_path, **changes)
    assert found[0].result is Result.FAIL and text in found[0].text
    assert not any("bit-identical" in verdict.text for verdict in found)


@pytest.mark.parametrize(
    "changes",
    [
        {"rewards": RISING[:5]},
        {"device": "cuda", "digest": "cd"},
        {"parallelism__cpu_offload": True, "digest": "cd"},
    ],
)
def test_nothing_is_claimed_of_a_shorter_run_or_the_first_method_on_another_device(
    tmp_path, changes
):
    found = verdicts(tmp_path, **changes)
    assert not any(v.result is Result.FAIL or "bit-identical" in v.text for v in found)


@pytest.mark.parametrize(
    ("stretch", "is_compared"),
    [({"device": "cuda"}, True), ({"exact_method": 1}, False), ({"dtype": "bfloat16"}, False)],
)
def test_bits_are_compared_across_devices_but_not_methods_or_precisions(
    tmp_path, stretch, is_compared
):
    exact_run(tmp_path / "1", stretch={})
    exact_run(tmp_path / "2", stretch=stretch, digest="cd")
    found = judge(read_runs([tmp_path]))
    assert any("the weights differ" in verdict.text for verdict in found) == is_compared


def test_a_run_older_than_a_setting_is_compared_with_one_that_has_its_default(tmp_path):
    record(tmp_path / "1")
    record(tmp_path / "2", numerics="fast", train__compile=False)
    assert "numerics" not in json.loads((tmp_path / "1" / "config.json").read_text())
    runs = read_runs([tmp_path])
    assert [list(run.varied) for run in runs] == [["parallelism.tp_size"]] * 2
    assert any("the same reward" in verdict.text for verdict in judge(runs))
