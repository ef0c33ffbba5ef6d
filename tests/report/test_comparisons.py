"""Which setting is better, what a run really learned, and how a report says so."""

import csv
import itertools
import shlex

import numpy as np
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from rlexp import compare
from rlexp.errors import UsageError
from rlexp.report.build import make_report
from rlexp.report.prompts import show_prompts
from rlexp.tracking.folder import RunFolder
from rlexp.tracking.sweep_record import JobRecord, SweepRecord
from tests.report.recorded import record_scored

HARDNESS = np.random.default_rng(0).random(400)


def solved(share, seed=0):
    """Easy prompts are solved first, but for a tenth that go by luck."""
    random = np.random.default_rng([seed, round(1000 * share)])
    return np.where(random.random(400) < 0.1, random.random(400), HARDNESS) < share


def sweep(folder, end_of, seeds=range(3), **axes):
    jobs = []
    for number, values in enumerate(itertools.product(*axes.values(), seeds)):
        settings = dict(zip([*axes, "seed"], values, strict=True))
        record_scored(
            folder / f"1-{number}", solved(0.2), solved(end_of(*values), number), **settings
        )
        swept = {key.replace("__", "."): str(value) for key, value in settings.items()}
        jobs.append(JobRecord(number, f"1-{number}", "", swept))
    SweepRecord(None, None, jobs).write(folder)
    return folder


def grid_of(override):
    return list(OverridesParser.create().parse_override(override).sweep_iterator())


def table(file):
    with file.open() as stream:
        return list(csv.DictReader(stream))


def test_a_sweep_says_which_algorithm_is_better_and_at_which_rate(tmp_path):
    ends = {("a", 1): 0.3, ("b", 1): 0.3, ("a", 2): 0.5, ("b", 2): 0.7}
    sweep(tmp_path, lambda name, lr, _: ends[name, lr], algorithm="ab", train__lr=(1, 2))
    report, rows = compare(tmp_path), table(tmp_path / "comparisons.csv")
    assert [(r["key"], r["a"], r["b"], r["given"], r["verdict"]) for r in rows] == [
        ("algorithm", "a", "b", "", "b"),
        ("algorithm", "a", "b", "train.lr=1", "cannot tell"),
        ("algorithm", "a", "b", "train.lr=2", "b"),
        ("train.lr", "1", "2", "", "b"),
        ("train.lr", "1", "2", "algorithm=a", "b"),
        ("train.lr", "1", "2", "algorithm=b", "b"),
    ]
    for row, truth in zip(rows, (-0.1, 0, -0.2, -0.3, -0.2, -0.4), strict=True):
        assert float(row["low"]) < truth < float(row["high"]) < float(row["low"]) + 0.2
        assert (row["seeds"], row["prompts"]) == ("3", "400")
    lead, low, high = (f"{-float(rows[3][name]):.2f}" for name in ("difference", "high", "low"))
    assert report.answers[1] == f"train.lr: 2 beats 1 by {lead}, from {low} to {high}."
    assert "all 6 comparisons" in report.answers[-1]
    assert report.answers[1] in (tmp_path / "report.md").read_text()
    last = table(tmp_path / "summary.csv")[-1]
    assert (last["algorithm"], last["train.lr"], last["seed"], last["stderr"]) == (
        "b",
        "2",
        "2",
        "0.03",
    )


def test_a_doubt_comes_with_the_command_that_would_settle_it(tmp_path):
    sweep(
        tmp_path / "a b", lambda lr, seed: 0.5 + (lr - 1) * (0.02 + 0.06 * seed), train__lr=(1, 2)
    )
    answer = make_report([tmp_path / "a b"]).answers[0]
    *_, flag, resume, seeds = shlex.split(answer.rpartition(": ")[2])
    more = int(answer.partition("about ")[2].split()[0])
    assert "2 cannot be told from 1" in answer and (flag, resume) == (
        "-m",
        f"resume={tmp_path}/a b",
    )
    assert grid_of(seeds) == list(range(3, 3 + more))


@pytest.mark.parametrize("by_samples", [False, True])
def test_one_seed_is_paired_by_prompt_and_says_what_it_leaves_out(tmp_path, by_samples):
    for lr, end in ((1, 0.5), (2, 0.58)):
        record_scored(
            tmp_path / f"1-{lr}", solved(0.2), solved(end), by_samples=by_samples, train__lr=lr
        )
    (found,), answers = (report := make_report([tmp_path])).comparisons, report.answers
    assert found.verdict == "b" and found.difference.margin < 0.05  # Unpaired, it is 0.069.
    assert "training's own is not counted" in answers[-1]


def test_a_setting_with_one_seed_left_still_counts_the_noise_of_seeds(tmp_path):
    ends = np.random.default_rng(0).uniform(0.3, 0.7, (2, 2, 3))
    sweep(tmp_path, lambda *place: ends[place], algorithm=(0, 1), train__lr=(0, 1))
    for number in (1, 2):
        RunFolder(tmp_path / f"1-{number}").update_status(state="failed")
    overall, alone, _, *_ = (report := make_report([tmp_path])).comparisons
    assert (overall.difference.seeds, alone.difference.seeds) == (3, 1)
    assert alone.difference.margin > 0.3 and "not counted" not in report.answers[-1]


def test_a_seed_whose_bad_luck_stopped_the_others_is_not_compared(tmp_path):
    sweep(tmp_path, lambda lr, seed: 0.3 if (lr, seed) == (1, 0) else 0.6, train__lr=(1, 2, 3))
    for number in (1, 2):
        RunFolder(tmp_path / f"1-{number}").update_status(state="pruned", behind="it was unlucky")
    report = make_report([tmp_path])
    assert [(each.a, each.b) for each in report.comparisons] == [("2", "3")]
    assert any("and left lr=2; lr=3." in verdict.text for verdict in report.verdicts)


def test_an_older_run_is_paired_with_a_newer_one(tmp_path, capsys):
    for lr in (1, 2):
        record_scored(
            tmp_path / f"1-{lr}", solved(0.2), solved(0.5), by_samples=lr == 1, train__lr=lr
        )
    assert make_report([tmp_path]).comparisons[0].difference.margin < 0.01
    show_prompts([tmp_path / "1-1", tmp_path / "1-2"], 1, None, "")
    assert capsys.readouterr().out.count(": 0\n") == 2


def test_a_metric_that_was_chosen_late_holds_for_all_jobs(tmp_path):
    for lr, seed in itertools.product((1, 2), (0, 1)):
        late = {"eval__metric": "reward/number" if seed else None, "eval__prune": not seed}
        ends = solved(0.2), solved(0.3 * lr, seed)
        record_scored(
            tmp_path / f"1-{lr}{seed}",
            *ends,
            parts={"number": ends},
            train__lr=lr,
            seed=seed,
            **late,
        )
    (found,) = (report := make_report([tmp_path])).comparisons
    assert (found.metric, found.difference.seeds, report.result) == ("reward/number", 2, "pass")


def test_a_layout_is_not_credited_with_a_rank(tmp_path):
    for size, lr in itertools.product("12", (1, 2)):
        record_scored(tmp_path / f"{size}-{lr}", solved(0.2), solved(0.3 * lr), train__lr=lr)
    report = make_report([tmp_path])
    assert report.verdicts[-1].text.splitlines()[1].startswith("  1. lr=2: 0.")
    assert len(report.answers) == 2 and "tp_size" not in report.answers[0]


def test_keys_that_only_change_together_are_compared_together(tmp_path):
    for lr, decay in ((1, 5), (2, 6)):
        record_scored(
            tmp_path / f"1-{lr}",
            solved(0.2),
            solved(0.3 * lr),
            train__lr=lr,
            train__weight_decay=decay,
        )
    assert "lr=2 weight_decay=6 beats lr=1 weight_decay=5" in make_report([tmp_path]).answers[0]


def test_a_chosen_metric_ranks_the_runs(tmp_path):
    for lr in (1, 2):
        parts = {"number": (solved(0.2), solved(0.9 - 0.3 * lr))}
        record_scored(
            tmp_path / f"1-{lr}", solved(0.2), solved(0.3 * lr), parts=parts, train__lr=lr
        )
    assert make_report([tmp_path]).comparisons[0].verdict == "b"
    report = make_report([tmp_path], "validation/reward/number")
    assert report.comparisons[0].verdict == "a" and "1. lr=1" in report.verdicts[-1].text
    assert "reward/number" in [chart.metric for chart in report.charts]
    with pytest.raises(UsageError, match="Did you mean reward/number"):
        make_report([tmp_path], "reward/numbr")


@pytest.mark.parametrize("by_samples", [False, True])
@pytest.mark.parametrize(
    ("reward", "part", "end", "is_caught"),
    [
        ("f.py:proxy+0*number", "number", 0.06, True),
        ("f.py:proxy+0*number", "number", 0.49, False),
        ("f.py:proxy+-0.5*g.py:rude", "rude", 0.06, False),
    ],
)
def test_a_hacked_reward_does_not_pass(tmp_path, by_samples, reward, part, end, is_caught):
    proxy = solved(0.2), solved(1)
    parts = {"proxy": proxy, part: (solved(0.52), solved(end))}
    record_scored(tmp_path, *proxy, parts=parts, by_samples=by_samples, dataset__reward=reward)
    RunFolder(tmp_path).update_status(rows={"held_out": 400})
    report = make_report([tmp_path])
    assert report.result == ("cannot tell" if is_caught else "pass")
    assert is_caught == ("reward/number fell from 0.4" in (text := report.verdicts[0].text))
    assert is_caught == ("may be hacking" in text)


@pytest.mark.parametrize("by_samples", [False, True])
def test_prompts_are_listed_by_what_became_of_them(tmp_path, capsys, by_samples):
    def shown(*runs, follow=None):
        show_prompts([tmp_path / run for run in runs], 1, follow, "")
        return " ".join(capsys.readouterr().out.split())

    record_scored(tmp_path / "a", [0, 1, 0, 1, 0], [0, 1, 1, 0, 1], by_samples=by_samples)
    record_scored(tmp_path / "b", [0, 1, 0, 1, 0], [1, 1, 1, 0, 0], by_samples=by_samples)
    assert (
        "Newly solved: 2 3 Question 2 -> right No longer solved: 1 4 Question 3 -> wrong"
        in shown("a")
    )
    assert "Never solved: 1 1 Question 0 -> wrong Sometimes solved: 0 Always solved: 1 2" in shown(
        "a"
    )
    assert f"by {tmp_path}/a: 1 5 Question 4 -> right Solved only by {tmp_path}/b: 1 1" in shown(
        "a", "b"
    )
    followed = shown("a", follow=3)
    assert "Step 0: 0% solved reward 0: 'wrong' Step 12: 100% solved reward 1: 'right'" in followed
    with pytest.raises(UsageError, match="can be 1 to 5"):
        shown("a", follow=6)
    with pytest.raises(UsageError, match="holds 2 runs"):
        shown("")
