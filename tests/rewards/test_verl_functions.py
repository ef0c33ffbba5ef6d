"""verl's `compute_score` functions, as they are."""

import pytest

from tests.rewards.grading import FILE, grade


def test_one_gets_verls_own_columns_and_the_rest_of_its_dict_is_logged():
    stored = {"data_source": "nq", "extra_info": {"bonus": 3}}
    stored["reward_model"] = {"style": "rule", "ground_truth": {"target": ["7", "seven"]}}
    grades = grade(f"{FILE}:compute_score", ["seven", "8"], **stored)
    assert grades.rewards == [3, 0]
    assert [value for name, value in grades.metrics.items() if name.endswith("acc")] == [0.5]


@pytest.mark.parametrize(("name", "reward"), [("awaited_score", 1), ("batch_score", 2)])
def test_in_plain_rows_the_answer_is_the_ground_truth(name, reward):
    assert grade(f"{FILE}:{name}", ["8", "7"]).rewards == [0, reward]
