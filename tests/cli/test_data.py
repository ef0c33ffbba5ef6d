from tests import tiny
from tests.commands import rlexp, write_lines


def test_rows_are_shown_with_their_trained_tokens_and_no_weights_are_needed(tmp_path):
    tiny.config("llama").save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    rows = [{"prompt": "Q" * n, "completion": "Yes", "id": n, "context": "C"} for n in (1, 2, 9)]
    write_lines(tmp_path / "a.jsonl", [*rows, {"prompt": "", "completion": "No"}])
    overrides = (
        "algorithm=sft dataset=file dataset.path=a.jsonl dataset.shuffle=false model.name=model"
    )
    result = rlexp("data", *overrides.split(), "--rows", "1", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "--- a.jsonl, line 1\n<bos><user>Q<end>\n<assistant>«Yes<end>»\n" in result.stdout
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert {"a.jsonl 3 0 100%", "prompt 6 7 14 14 27", "trained 4 4 4 4 12"} <= set(lines)
    assert "QQ" not in result.stdout and "does not see: id, context" in result.stdout
    assert "1 empty" in result.stderr and "'context' is unused" in result.stderr
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.jsonl", "model"]
