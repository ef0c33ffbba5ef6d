import pickle

import pytest

from rlexp.datasets.tasks.gym import gym_rows
from rlexp.errors import UsageError
from rlexp.plan.rows import read_training_rows, reward_recipe
from rlexp.rewards.calling import Submission
from rlexp.rewards.grader import start_grader
from tests.ranks import settings


def gym(task, *overrides):
    sizes = ("+dataset.task_args.size=30", "dataset.eval_size=5")
    return settings("dataset=reasoning_gym", f"dataset.task={task}", *sizes, *overrides)


@pytest.mark.parametrize("task", ["chain_sum", "arc_1d", "prime_factorization"])
def test_a_tasks_own_verifier_grades_it(task):
    config = gym(task)
    item = read_training_rows(config).train[0]
    answer = item.row.columns["answer"]
    texts = [f"Hm.\n<answer>{answer}</answer> Done.", f"So:\n{answer}", "<answer>?</answer>", ""]
    with start_grader(reward_recipe(config), 1) as grader:
        rewards = grader.grade([Submission(item, text, (1,)) for text in texts], 0).rewards
    assert rewards[:2] == [1, 1]
    assert max(rewards[2:]) < 0.1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["chain_sun"], "Did you mean chain_sum"),
        (["gcd", "+dataset.task_args.x=1"], "do not suit gcd"),
    ],
)
def test_a_wrong_task_or_option_is_named(arguments, message):
    with pytest.raises(UsageError, match=message):
        read_training_rows(gym(*arguments))


def programs(mark):
    write = f"open({str(mark)!r}, 'w').close()"
    return [
        write,
        f"[{write}]",
        f"1 + ({write} or 0)",
        f"sin({write!r})",
        "oracle_answer",
        "9**9**9",
    ]


def check_task(task, mark, *overrides):
    config = settings(
        "dataset=reasoning_gym", f"dataset.task={task}", "+dataset.task_args.size=2", *overrides
    )
    for row in gym_rows(config.dataset):
        verifier = pickle.loads(pickle.dumps(row.columns["verifier"]))
        assert max(map(verifier, ["I think it is hard.", "", "[1, {}]", "null"])) < 0.5
        for program in programs(mark):
            assert verifier(program) < 1 and not mark.exists(), (task, program)
        if row.columns["answer"] is not None:
            assert verifier(f"<answer>{row.columns['answer']}</answer>") == 1


@pytest.mark.slow
def test_every_task_grades_its_own_answer_and_runs_no_text(tmp_path):
    import reasoning_gym

    for task in sorted(reasoning_gym.factory.DATASETS.keys() - {"composite"}):
        check_task(task, tmp_path / "mark")
    mixture = "+dataset.task_args.datasets=[{name:n_queens},{name:countdown,weight:2}]"
    check_task("composite", tmp_path / "mark", mixture)


def test_the_halting_task_rewards_only_the_right_truth_value():
    config = settings(
        "dataset=reasoning_gym", "dataset.task=game_of_life_halting", "+dataset.task_args.size=2"
    )
    rows = [row.columns for row in gym_rows(config.dataset)]
    scores = {row["answer"]: [row["verifier"](text) for text in ("true.", "False")] for row in rows}
    assert scores == {"True": [1, 0], "False": [0, 1]}


def first_verifier(task):
    return next(gym_rows(gym(task).dataset)).columns["verifier"]


@pytest.mark.parametrize("task", ["n_queens", "spiral_matrix", "countdown", "simple_integration"])
def test_no_answer_is_run_as_python(task, tmp_path):
    check_task(task, tmp_path / "mark")


@pytest.mark.parametrize(
    ("task", "spelling"),
    [
        ("simple_integration", "7 + {}"),
        ("intermediate_integration", "({}) - sin(1)**2"),
        ("polynomial_multiplication", "0 + {}"),
        ("countdown", "( {} )"),
        ("puzzle24", "( {} )"),
    ],
)
def test_a_right_formula_scores_in_another_spelling(task, spelling):
    rows = [row.columns for row in gym_rows(gym(task).dataset)]
    # An integral that is left standing would be right for any question, so it is no answer.
    solved = [row for row in rows[:12] if "Integral" not in row["answer"]]
    assert {row["verifier"](spelling.format(row["answer"])) for row in solved} == {1}


def test_a_board_as_a_list_keeps_its_partial_score():
    verifier = first_verifier("n_queens")
    board = [line.split() for line in verifier.entry["answer"].splitlines()]
    assert verifier(repr(board)) == 0.5


def test_the_24_puzzle_takes_only_its_own_numbers():
    verifier = first_verifier("puzzle24")
    own = " ".join(map(str, verifier.entry["metadata"]["numbers"]))
    assert max(map(verifier, ["6 + 6 + 6 + 6", "1 * 2 * 3 * 4", f"24 # {own}"])) < 0.1
