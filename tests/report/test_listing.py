import re

from rlexp.report.listing import show_runs
from tests.report.recorded import record


def test_runs_are_listed_with_what_sets_each_apart_and_a_damaged_one_hides_none(
    tmp_path, monkeypatch, capsys
):
    for name, lr, end in (("1-a", 0.1, 0.7), ("1-b", 0.1, 0.1), ("1-c", 0.5, 0.9), ("1-d", 1, 1)):
        record(tmp_path / name, held_out=(0.2, end), train__lr=lr, model__name="tiny")
    (tmp_path / "1-d/status.json").write_text("{")
    monkeypatch.chdir(tmp_path)
    show_runs(tmp_path)
    out, err = capsys.readouterr()
    rows = [re.split(" {2,}", line) for line in out.splitlines()[1:]]
    assert all(re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d", row.pop(1)) for row in rows)
    assert rows == [
        ["1-a", "finished", "tiny", "reward 0.700", "0.700 at step 12"],
        ["1-b", "finished", "tiny", "reward 0.100", "0.200 at step 0"],
        ["1-c", "finished", "tiny", "lr=0.5", "reward 0.900", "0.900 at step 12"],
    ]
    assert "1-d is left out" in err
