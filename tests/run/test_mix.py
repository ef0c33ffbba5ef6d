"""dataset.mix: several sources in one run."""

from collections import Counter

import pytest

import rlexp
from rlexp.errors import UsageError
from tests.commands import plan, read_lines, small, status, train, write_lines
from tests.ranks import settings


@pytest.fixture
def mix(tmp_path):
    """Returns the overrides for the sources a, with 30 rows, and b, with 8 under other names."""
    sides = {"chosen": "Yes", "rejected": "No", "completion": "1"}
    write_lines(tmp_path / "a.jsonl", [{"prompt": f"a{n}", **sides} for n in range(30)])
    write_lines(
        tmp_path / "b.jsonl", [{"frage": f"b{n}", **sides, "completion": "xyz"} for n in range(8)]
    )

    def overrides(a="weight:1", b="weight:3"):
        sources = (
            f"{{path:'{tmp_path}/a.jsonl',{a}}},{{path:'{tmp_path}/b.jsonl',prompt_key:frage,{b}}}"
        )
        fixed = "dataset=file", "dataset.eval_size=2", "sampling.max_new_tokens=6"
        return (*fixed, f"dataset.mix=[{sources}]")

    return overrides


def questions(dataset, steps):
    return [[row.item.prompt.question for row in dataset.batch(step)] for step in steps]


def test_every_batch_has_the_sources_in_proportion_and_each_goes_by_epochs(model_folder, mix):
    batches = questions(
        plan(*small(model_folder(), *mix(), "train.steps=28")).dataset, range(1, 29)
    )
    assert all(Counter(q[0] for q in batch) == {"a": 1, "b": 3} for batch in batches)
    seen = Counter(question for batch in batches for question in batch)
    assert Counter((q[0], count) for q, count in seen.items()) == {("a", 1): 28, ("b", 14): 6}
    assert questions(plan(*small(model_folder(), *mix())).dataset, [1, 2, 3]) == batches[:3]


def test_a_source_has_its_own_template_settings(model_folder, mix):
    found = plan(*small(model_folder(), *mix("chat_template:false", "system_prompt:S")))
    texts = {
        "".join(found.policy.reader.chat.spell(row.ids))[:-1] for row in found.dataset.held_out
    }
    assert {text[:6] for text in texts} == {"<bos>a", "<bos><"}
    assert all(text.startswith(("<bos>a", "<bos><system>S<end>")) for text in texts)


def test_each_source_has_its_own_reward_and_held_out_score(model_folder, mix, tmp_path):
    overrides = small(
        model_folder(), *mix(b="reward:length,name:short"), "logger.samples_per_step=null"
    )
    metrics = train(tmp_path / "run", *overrides)
    for sample in read_lines(tmp_path / "run/samples.jsonl"):
        length, text = len(sample["completion_ids"]), sample["completion"]
        digits = sum(map(str.isdigit, text)) / max(len(text), 1)
        assert sample["reward"] == pytest.approx(
            digits if sample["prompt"][0] == "a" else -length / 6
        )
    last = metrics[-1]
    scores = [last[f"validation/source/{name}/reward"] for name in ("a", "short")]
    assert scores[0] >= 0 > scores[1] and last["validation/reward"] == pytest.approx(
        sum(scores) / 2
    )
    assert last["train/source/short/reward"] == last["train/reward/length"]

    scored = rlexp.evaluate(
        rlexp.load_config(f"model.name={tmp_path}/run", "logger=none"), out=tmp_path / "e"
    )
    assert scored.metrics[0]["validation/source/short/reward"] == scores[1]
    assert rlexp.compare([tmp_path / "run"]).verdicts


@pytest.mark.parametrize("algorithm", ["sft", "dpo"])
def test_a_resumed_mix_is_the_unbroken_one(model_folder, mix, tmp_path, algorithm):
    overrides = small(
        model_folder(), *mix("weight:0.3", "weight:1"), f"algorithm={algorithm}", "numerics=exact"
    )
    whole = train(tmp_path / "whole", *overrides, "train.steps=6")
    train(tmp_path / "parts", *overrides)
    train(tmp_path / "parts", f"resume={tmp_path}/parts", "train.steps=6")
    assert status(tmp_path / "whole")["weights"] == status(tmp_path / "parts")["weights"]
    losses = [whole[-1][f"validation/source/{name}/loss"] for name in "ab"]
    assert min(losses) < whole[-1]["validation/loss"] < max(losses)


@pytest.mark.parametrize("layout", ["tp2", "dp2"])
def test_a_mix_with_stop_strings_trains_alike_on_any_layout(model_folder, mix, tmp_path, on_layout):
    overrides = small(
        model_folder(), *mix(b="reward:length"), "numerics=exact", "sampling.stop=[a,B]"
    )
    train(tmp_path / "sharded", *overrides, *on_layout)
    train(tmp_path / "alone", *overrides)
    assert status(tmp_path / "sharded")["weights"] == status(tmp_path / "alone")["weights"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["dataset.mix=[{path:a,wieght:2}]"], "source 1: .* wieght. Did you mean weight"),
        (["dataset.mix=[{path:a},{path:b,weight:0}]"], "source 2: the weight must be"),
        (["dataset.mix=[{weight:1}]"], "source 1 has no path"),
        (["dataset.mix=[{path:a,eval_size:many}]"], 'source 1: eval_size="many"'),
        (["dataset.mix=[{path:a,name:x},{path:b,name:x}]"], "another source has the name x"),
        (["dataset.mix=[a,b]"], "Write it as"),
        (["dataset.mix=[{path:a}]", "dataset=gsm8k"], "dataset.path is set beside dataset.mix"),
    ],
)
def test_a_wrong_mix_is_explained(overrides, message):
    with pytest.raises(UsageError, match=message):
        settings(*overrides)
