import gzip
import json

import pytest

from rlexp.datasets.dataset import tokenise
from rlexp.errors import UsageError
from rlexp.plan.rows import read_training_rows
from tests.commands import write_lines
from tests.datasets.messages import assistant, user
from tests.ranks import settings


def corpus(*overrides):
    return read_training_rows(settings(*overrides))


def from_rows(folder, rows, *overrides):
    return corpus(
        "dataset=file", f"dataset.path={write_lines(folder / 'rows.jsonl', rows)}", *overrides
    )


def questions(items):
    return [item.prompt.question for item in items]


def numbered(count, distinct=None):
    return [{"prompt": f"Q{i % (distinct or count)}", "answer": i} for i in range(count)]


def test_arithmetic_is_right_and_its_held_out_part_is_apart_whatever_the_seed():
    first, second = corpus(), corpus("seed=1")
    assert questions(first.held_out) == questions(second.held_out)
    assert len(set(questions(first.held_out))) == 256
    assert not set(questions(first.held_out)) & set(questions(first.train))
    for item in first.train:
        _, _, a, sign, b = item.prompt.question.rstrip("?").split()
        assert int(item.answer) == int(a) + int(sign + b)


def test_repeated_prompts_go_to_one_side(tmp_path):
    split = from_rows(tmp_path, numbered(60, distinct=20), "dataset.eval_size=6")
    assert len(split.held_out) == 6
    assert not set(questions(split.held_out)) & set(questions(split.train))


def test_nothing_is_held_out_when_nothing_is_evaluated(tmp_path):
    assert len(from_rows(tmp_path, numbered(50)).train) == 45
    assert len(from_rows(tmp_path, numbered(50), "eval.every=0").train) == 50


def test_rows_that_are_trained_on_are_not_held_out(tmp_path):
    held = f"dataset.eval_path={write_lines(tmp_path / 'held.jsonl', numbered(8))}"
    split = from_rows(tmp_path, numbered(5), held)
    assert (questions(split.held_out), split.skipped.counts.total()) == (["Q5", "Q6", "Q7"], 5)
    split = from_rows(tmp_path, numbered(5), held, "dataset.eval_pick=first")
    assert (len(split.train), len(split.held_out), split.leaked) == (5, 8, 5)


def test_part_of_a_sorted_held_out_file_is_a_sample_of_it(tmp_path):
    def chosen(rows):
        held = f"dataset.eval_path={write_lines(tmp_path / 'held.jsonl', rows)}"
        found = from_rows(tmp_path, numbered(1), held, "dataset.eval_size=40").held_out
        return sorted(int(item.answer) for item in found)

    numbers = chosen(numbered(400))
    assert len(numbers) == 40 and 12 < sum(number >= 200 for number in numbers) < 28
    assert numbers == chosen(numbered(400)[::-1])


def test_unusable_rows_are_counted_and_none_usable_is_an_error(tmp_path):
    empty = [{"prompt": "", "answer": 1}] * 2
    assert "2 empty (as at" in str(from_rows(tmp_path, numbered(1) + empty).skipped)
    with pytest.raises(UsageError, match="no usable row: 2 empty"):
        from_rows(tmp_path, empty)


def test_an_answer_that_the_reward_cannot_grade_is_refused_at_its_line(tmp_path):
    with pytest.raises(UsageError, match="line 2: the answer 'Paris' has no number"):
        from_rows(tmp_path, [*numbered(1), {"prompt": "Capital?", "answer": "Paris"}])


def test_each_epoch_has_every_row_once_even_within_one_batch(tmp_path):
    rows = from_rows(tmp_path, numbered(5))

    def drawn(seed):
        dataset = tokenise(rows, lambda item: int(item.answer), rows=16, batch_size=8, seed=seed)
        return dataset.batch(1) + dataset.batch(2)

    epochs = [drawn(0)[start : start + 5] for start in (0, 5, 10)]
    assert all(sorted(epoch) == [0, 1, 2, 3, 4] for epoch in epochs)
    assert epochs[0] != epochs[1]
    assert drawn(0) != drawn(1)
    assert drawn(None) == [i % 5 for i in range(16)]


def test_a_short_run_does_not_tokenise_a_large_dataset(tmp_path):
    seen = []
    tokenise(
        from_rows(tmp_path, numbered(5000), "eval.every=0"),
        seen.append,
        rows=8,
        batch_size=4,
        seed=0,
    )
    assert len(seen) == 1000


CHAT = [user("Q"), assistant("A")]
PRESETS = {
    "gsm8k": ("grpo", {"question": "Q", "answer": "So.\n#### 1,000"}),
    "math500": ("grpo", {"problem": "Q", "solution": "S", "answer": "A", "level": 2}),
    "deepmath": ("grpo", {"prompt": [user("Q")], "solution": "$A$"}),
    "ultrafeedback": (
        "dpo",
        {"prompt": "Q", "chosen": CHAT, "rejected": [user("Q"), assistant("B")], "messages": CHAT},
    ),
    "hh_rlhf": ("dpo", {"chosen": "Q\n\nAssistant: A", "rejected": "Q\n\nAssistant: B"}),
    "orca_dpo": ("dpo", {"system": "S", "question": "Q", "chosen": "A", "rejected": "B"}),
    "ultrachat": ("sft", {"prompt": "Q", "prompt_id": "0", "messages": CHAT}),
    "alpaca": ("sft", {"instruction": "Q", "input": "", "output": "A", "text": "### Q A"}),
}


@pytest.mark.parametrize("preset", PRESETS)
def test_hub_presets_read_a_local_copy(tmp_path, preset):
    algorithm, row = PRESETS[preset]
    dataset = settings(f"dataset={preset}").dataset
    write_lines(tmp_path / f"{dataset.split}-00000.jsonl", [row] * 3)
    if dataset.eval_split:
        write_lines(tmp_path / f"{dataset.eval_split}-00000.jsonl", [row])
    found = corpus(
        f"dataset={preset}",
        f"algorithm={algorithm}",
        f"dataset.path={tmp_path}",
        "dataset.eval_pick=first",
    )
    assert (len(found.train), len(found.held_out)) == (3, int(bool(dataset.eval_split)))
    item = found.train[0]
    assert item.prompt.question.startswith("Q")
    target = item.answer or (item.replies[0] if item.replies else item.turns[0]["content"])
    assert target.strip(" $") in ("A", "So.\n#### 1,000")


def test_hh_rlhfs_parts_and_the_files_that_are_not_read(tmp_path):
    line = json.dumps(PRESETS["hh_rlhf"][1]).encode()
    parts = [
        f"{part}-base/{split}" for part in ("helpful", "harmless") for split in ("train", "test")
    ]
    for name in (*parts, "red-team-attempts/red_team_attempts"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.jsonl.gz").write_bytes(gzip.compress(line))
    for name in ("README.md", "train.xlsx", "helpful-base/train.jsonl"):
        (tmp_path / name).write_bytes(line)
    overrides = (
        "dataset=hh_rlhf",
        "algorithm=dpo",
        f"dataset.path={tmp_path}",
        "dataset.eval_pick=first",
    )
    whole, part = corpus(*overrides), corpus(*overrides, "dataset.subset=helpful-base")
    assert [len(rows) for c in (whole, part) for rows in (c.train, c.held_out)] == [2, 2, 1, 1]
    left = "helpful-base/train.jsonl.gz, red-team-attempts/red_team_attempts.jsonl.gz, train.xlsx."
    assert f"Not read from {tmp_path}: {left}" in whole.notes[0]


def test_held_out_rows_of_another_dataset_do_not_need_the_subset(tmp_path):
    for name in ("own/main/train", "other/easy/test", "other/hard/test"):
        (tmp_path / name).parent.mkdir(parents=True)
        write_lines(tmp_path / f"{name}.jsonl", [{"question": name, "answer": 1}])
    paths = f"dataset.path={tmp_path}/own", f"dataset.eval_path={tmp_path}/other"
    assert len(corpus("dataset=gsm8k", *paths).held_out) == 2
    (item,) = corpus("dataset=gsm8k", *paths, "dataset.eval_subset=hard").held_out
    assert item.prompt.question.startswith("other/hard")


def test_deepmath_asks_for_a_box(tmp_path):
    file = write_lines(tmp_path / "a.jsonl", [PRESETS["deepmath"][1]])
    (item,) = corpus("dataset=deepmath", f"dataset.path={file}", "eval.every=0").train
    assert item.prompt.question == "Q\nPut the final answer in \\boxed{}."
