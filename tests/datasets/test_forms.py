import json

import pytest

from rlexp.datasets.forms import Forms, UnusableRowError
from rlexp.datasets.rows import Row
from rlexp.errors import UsageError
from tests.datasets.messages import assistant, user
from tests.ranks import settings


def understand(form, columns, *overrides):
    forms, row = Forms(settings(*overrides).dataset), Row(columns, "rows.jsonl", 4)
    return forms.problem(row, needs_answer=True) if form == "problem" else getattr(forms, form)(row)


@pytest.mark.parametrize(
    "columns",
    [
        {"prompt": "Q", "answer": "A"},
        {" Question ": "Q", "Ground Truth": "A"},
        {"problem": "Q", "solution": "long", "answer": "A"},
        {"prompt": [user("Q")], "solution": "A"},
        {"prompt": json.dumps([user("Q")]), "answer": "A"},
        {"prompt": str([user("Q")]), "answer": "A"},
        {"prompt": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}], "answer": "A"},
        {"messages": [user("Q"), assistant("A")]},
    ],
)
def test_problems(columns):
    item = understand("problem", columns)
    assert (item.prompt.messages, item.answer) == ([user("Q")], "A")


@pytest.mark.parametrize(
    "columns",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"messages": [user("Q")], "chosen": "A", "rejected": "B"},
        {"prompt": [user("Q")], "Chosen": [assistant("A")], "REJECTED": [assistant("B")]},
        {"chosen": [user("Q"), assistant("A")], "rejected": [user("Q"), assistant("B")]},
        {
            "prompt": "Q",
            "chosen": [user("Q"), assistant("A")],
            "rejected": [user("Q"), assistant("B")],
        },
    ],
)
def test_pairs(columns):
    item = understand("pair", columns)
    assert (item.prompt.messages, item.replies) == ([user("Q")], ("A", "B"))


@pytest.mark.parametrize("endings", [(" blue.", " black."), (" red.", " blue.")])
def test_a_common_start_is_cut_between_words_and_stays_plain_text(endings):
    item = understand(
        "pair", {"chosen": f"The sky is{endings[0]}", "rejected": f"The sky is{endings[1]}"}
    )
    assert (item.prompt.question, item.replies, item.prompt.verbatim) == (
        "The sky is",
        endings,
        True,
    )


@pytest.mark.parametrize(
    "columns",
    [
        {"prompt": "Q", "completion": "A"},
        {"instruction": "Q", "Response": "A"},
        {"messages": [user("Q")], "response": "A"},
        {"prompt": [user("Q")], "completion": [assistant("A")]},
        {"messages": [user("Q"), assistant("A")]},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
    ],
)
def test_demonstrations(columns):
    item = understand("demonstration", columns)
    assert (item.prompt.messages, item.turns) == ([user("Q")], [assistant("A")])


def test_a_template_fills_columns_and_leaves_other_braces():
    overrides = (
        r"dataset.template='{topic}: {prompt} \boxed{answer} {{answer}}'",
        "dataset.system_prompt=S",
    )
    item = understand("problem", {"prompt": "{topic}", "Topic": "T", "answer": 1}, *overrides)
    assert item.prompt.messages == [
        {"role": "system", "content": "S"},
        user(r"T: {topic} \boxed{answer} {answer}"),
    ]


@pytest.mark.parametrize(
    ("form", "columns", "reason"),
    [
        ("problem", {"prompt": " ", "answer": "1"}, "empty"),
        ("problem", {"prompt": "Q", "answer": None}, "empty"),
        ("pair", {"prompt": "Q", "chosen": "A", "rejected": "A"}, "chosen equals rejected"),
        ("pair", {"prompt": "Q", "chosen": "A", "rejected": [assistant("")]}, "empty"),
        ("demonstration", {"prompt": "Q", "completion": "A", "label": False}, "a bad reply"),
        ("demonstration", {"messages": [user("Q"), assistant("A") | {"weight": 0}]}, "weight of 0"),
        ("demonstration", {"messages": [user("Q")]}, "no assistant turn"),
    ],
)
def test_unusable_rows_have_a_reason(form, columns, reason):
    with pytest.raises(UnusableRowError, match=reason):
        understand(form, columns)


@pytest.mark.parametrize(
    ("columns", "overrides", "message"),
    [
        ({"question": "Q", "query": "R", "answer": 1}, [], "Choose with dataset.prompt_key"),
        ({"frage": "Q", "answer": 1}, [], r"no prompt column among \['frage'"),
        ({"frage": "Q", "answer": 1}, ["dataset.prompt_key=frag"], "Did you mean frage"),
        ({"prompt": "Q", "answer": [[1, 2]]}, [], "holds a list"),
        ({"prompt": "Q", "answer": {"a": 1}}, [], "with a dot, as in answer.a"),
        ({"prompt": [user("Q"), assistant("So")], "answer": 1}, [], "ends in an assistant turn"),
        ({"prompt": ["Q"], "answer": 1}, [], "needs a role and a content"),
        ({"prompt": "\ud83d", "answer": 1}, [], "surrogate"),
    ],
)
def test_ambiguous_or_malformed_rows_name_their_place(columns, overrides, message):
    with pytest.raises(UsageError, match=f"rows.jsonl, line 4: .*{message}"):
        understand("problem", columns, *overrides)


@pytest.mark.parametrize("shared", [[user("Q")], [assistant("Hm"), user("Go on")]])
def test_a_pair_keeps_what_only_its_prompt_column_says(shared):
    prompt = [{"role": "system", "content": "S"}, user("Q")]
    sides = {"chosen": [*shared, assistant("A")], "rejected": [*shared, assistant("B")]}
    messages = understand("pair", {"prompt": prompt} | sides).prompt.messages
    assert messages == prompt + [message for message in shared if message not in prompt]


def test_a_conversation_named_as_the_prompt_does_not_show_its_answer():
    columns = {"messages": [user("Q"), assistant("It is 4")], "answer": "4"}
    item = understand("problem", columns, "dataset.prompt_key=messages")
    assert (item.prompt.messages, item.answer) == ([user("Q")], "4")


def test_a_template_that_fills_nothing_in_is_refused():
    with pytest.raises(UsageError, match="every prompt would be the same"):
        understand("problem", {}, "dataset.template='Solve: {{ prompt }}'")
