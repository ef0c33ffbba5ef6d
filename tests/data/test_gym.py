import pickle

import pytest

from rlexp.data.gym import gym_rows
from rlexp.errors import UsageError
from rlexp.rewards.calling import Submission
from rlexp.rewards.grader import start_grader
from rlexp.run.texts import read_training_rows, reward_recipe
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


def check_task(task, *overrides):
    config = settings(
        "dataset=reasoning_gym", f"dataset.task={task}", "+dataset.task_args.size=2", *overrides
    )
    for row in gym_rows(config.dataset):
        verifier = pickle.loads(pickle.dumps(row.columns["verifier"]))
        assert max(map(verifier, ["I think it is hard.", "", "[1, {}]", "null"])) < 0.5
        if row.columns["answer"] is not None:
            assert verifier(f"<answer>{row.columns['answer']}</answer>") == 1


@pytest.mark.slow
def test_every_task_grades_ordinary_text_and_its_own_answer():
    import reasoning_gym

    for task in sorted(reasoning_gym.factory.DATASETS.keys() - {"composite"}):
        check_task(task)
    check_task("composite", "+dataset.task_args.datasets=[{name:gcd},{name:arc_1d,weight:2}]")


def test_the_halting_task_rewards_only_the_right_truth_value():
    config = settings(
        "dataset=reasoning_gym", "dataset.task=game_of_life_halting", "+dataset.task_args.size=2"
    )
    rows = [row.columns for row in gym_rows(config.dataset)]
    scores = {row["answer"]: [row["verifier"](text) for text in ("true.", "False")] for row in rows}
    assert scores == {"True": [1, 0], "False": [0, 1]}
