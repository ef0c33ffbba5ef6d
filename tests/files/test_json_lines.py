import pytest

from rlexp.files.json_lines import cut_back, records, whole_lines

WHOLE = b'{"step": 1}\n{"step": 22}\n'


@pytest.mark.parametrize("size", range(len(WHOLE) + 1))
def test_a_log_that_is_torn_anywhere_can_be_read_and_added_to(tmp_path, size):
    (file := tmp_path / "log").write_bytes(WHOLE[:size])
    expected = [{"step": 1}, {"step": 22}][: WHOLE[:size].count(b"}")]
    assert list(records(file)) == expected
    cut_back(file)
    file.write_bytes(file.read_bytes() + b'{"step": 3}\n')
    assert list(records(file)) == [*expected, {"step": 3}]


@pytest.mark.parametrize(("start", "count"), [(0, 2), (1, 1), (12, 1), (13, 0)])
def test_reading_from_the_middle_starts_at_a_line(tmp_path, start, count):
    (file := tmp_path / "log").write_bytes(WHOLE)
    assert list(whole_lines(file, start)) == WHOLE.splitlines(keepends=True)[2 - count :]
