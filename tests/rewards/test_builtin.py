from fractions import Fraction

import pytest

from rlexp.rewards.answers.boxes import with_braces
from rlexp.rewards.answers.expected import answer_fault
from rlexp.rewards.answers.numbers import final_number
from rlexp.rewards.builtin import BUILT_IN, Attempt
from tests.commands import plan, small, write_lines


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("So 1,234,567.50 in all.", "1234567.5"),
        ("It is 72.", "72"),
        ("3 - 8 = -5", "-5"),
        ("3 - 8 = −5", "-5"),
        ("What is 7-3", "3"),
        ("a loss of -$4", "-4"),
        ("$-4", "-4"),
        ("1,2,3", "3"),
        ("about .5", "0.5"),
        ("wait...5", "5"),
        ("3/4", "0.75"),
        ("1e-05", "0.00001"),
        ("007", "7"),
        ("1{,}000", "1000"),
        ("2 + 2 = 4\n#### -1,000\nQuestion 2", "-1000"),
        ("#### 1. Add\n#### 2. Double it\nThe answer is 14", "14"),
        (r"-\$5", "-5"),
        ("It is –5", "-5"),
        (r"1\,000", "1000"),
        (r"#### \$18 for 3 days", "18"),
        ("72 m^2", "72"),
        (r"\boxed{\frac{1}{2}}", "0.5"),
        (r"So \boxed{18} dollars for 9 eggs.", "18"),
        (r"\boxed{3}, no: \boxed{\text{\$18 a day}} in \boxed{}", "18"),
        (r"\boxed{x = -\dfrac34}", "-0.75"),
        (r"\boxed{2\frac{1}{2} \text{ km/h}}", "2.5"),
        (r"\boxed{90^\circ}", "90"),
        (r"\boxed{50\%}", "50"),
        (r"\boxed{1.5 \times 10^{-3}}", "0.0015"),
        (r"<think>\boxed{3}?</think>It is 4.", "4"),
        (r"It is $\frac{3}{8}$.", "0.375"),
        ("1 1/2 cups", "1.5"),
        ("1½", "1.5"),
        ('{"answer": 18}', "18"),
        ("It is **18**!", "18"),
        ("#### Step one\nSo 12", "12"),
        *((rf"\boxed{{{x}}}", "-5") for x in ("- 5", r"-\,5", r"-\text{5}", r"x = -\ 5")),
        (r"\boxed{- \frac{3}{4}}", "-0.75"),
        (r"\boxed{\color{red}{18}}", "18"),
        (r"\boxed{\textbf{\underline{18}}}", "18"),
        (r"\boxed{5\text{ km/d}}", "5"),
        (r"\boxed{5\,\mathrm{m/s}^2}", "5"),
        (r"\boxed{\text{The answer is } 1,200.}", "1200"),
        (r"\boxed{3 + 4 = 7}", "7"),
        (r"\boxed{x \approx 2.5}", "2.5"),
        (r"\boxed{18 dollars}", "18"),
        (r"\boxed{answer}. The answer is 18", "18"),
        ("It is __18__", "18"),
        (r"$\boxed 42$, as it is 6 times 7", "42"),
        (r"\boxed\frac 1{2}", "0.5"),
        (r"\(\boxed 42\), not 7", "42"),
        (r"I will use \boxed for it. The answer is 42", "42"),
        (r"\boxed 1 1/2", "1.5"),
        ("答案是-18", "-18"),
        ("9" * 5000 + " or 2", "2"),
    ],
    ids=lambda value: value[:20],
)
def test_the_final_number(text, expected):
    assert final_number(text) == Fraction(expected)


@pytest.mark.parametrize(
    "text",
    [
        r"\frac\pi2",
        r"\frac x2",
        r"\frac2x",
        r"\binom52",
        r"0.\overline3",
        r"\sqrt[3]8",
        r"\log_2 8",
        r"\frac{\sqrt3}2",
        r"\frac1{x}",
        r"\frac123",
    ],
)
def test_a_formula_with_no_braces_is_no_number(text):
    assert final_number(f"It is ${text}$.") is None


@pytest.mark.parametrize(
    "answer",
    [
        *(
            "Paris",
            "1,5",
            "1.234,50",
            "1 234",
            "1'234",
            "2024-01-05",
            "3:30",
            r"\frac{1}{2}",
            "2^{10}",
        ),
        *(
            "#DIV/0!",
            "(3)",
            "($3.50)",
            "3π",
            "1.5 million",
            "$2M",
            "5k",
            "2 dozen",
            "3万",
            "√2",
            "3²",
        ),
        *(
            "5!",
            "2x",
            "3i",
            "negative 5",
            "5-",
            "< 5",
            "at least 5",
            "5 or more",
            "±3",
            "B2",
            "3 + 4",
        ),
        *("3 or 4", "x = 2, y = 3", "3 hours 20 minutes", "10:30 am", "1,5 kg", "3-4 days"),
        *("She earns 18 dollars from 9 eggs.", "#### 1.5 million", "2 and a half", "2 thirds"),
        *("x+2", "5 > x", "$5 M", "The answer is 18. That takes 2 steps.", "至少5", "[1, 2]"),
        *("Route 66", "B) 12", "(B) 3", "log 2", "ln(2)", "|3|", "one of 5", "1990s", "12 March"),
        *("COVID-19", "World War 2", "Route No. 66", "7-Eleven", "4 July"),
        *("3 pm", "5 or six", "7 eighths", "3 x", "0.3 repeating", "0.3...", "2 ln x", "3 mod n"),
        *("He has 18 dollars, after 2 days.", "After a day, he has 18, and she has 2."),
    ],
)
def test_an_answer_that_would_be_misread_is_a_fault(answer):
    assert answer_fault(answer)


@pytest.mark.parametrize(
    "answer",
    [
        *("1,234.5", "-3", "$18", "1/2", "48/2 = 24\n#### 24", " 007 ", "18 dollars", "5cm", "50%"),
        *("12 Marbles", "7 Junior students", "8 sixth graders", "INR 500", "Exactly 12"),
        *("Final Answer 12", "The Answer Is 12", "a 5-day trip"),
        *("1e-3", "x = 5", "9 * 2 = $18.", "She has 9 eggs. She earns 18 dollars.", "It is 18!"),
        *(
            "9 eggs at 2 each, so the answer is 18.",
            r"So \boxed{18} dollars for 9 eggs.",
            "Answer:18",
        ),
        *(r"$\frac{36}{2} = \boxed{18}$", "48/2 = <<48/2=24>>24 clips", "72 m^2", "3rd", "5 m/s"),
        *("After 2 days, he has 18 dollars.", "Tom has 3 and buys 2 more, so he has 5 apples."),
        *("US$5", "答案是18", "共有18个"),
    ],
)
def test_a_plain_answer_is_no_fault(answer):
    assert answer_fault(answer) is None


@pytest.mark.parametrize(
    ("name", "answer", "right", "wrong"),
    [
        ("number", "1.50", "It costs $1.5.", "no idea"),
        ("exact", "007", " 007\n", "7"),
        ("math", r"\frac{1}{2}", r"So \boxed{0.5}", r"So \boxed{2}"),
        ("math", "2 + 2 = 4\n#### 1,000", "The answer is 1000", "The answer is 4"),
        ("number", "0.5", r"\boxed{\frac{1}{2}}", r"\boxed{\frac{0.5}{2}}"),
        ("number", "2", r"\boxed{2}", r"\boxed{\frac{1}{2}}"),
        ("math", "66", "His final answer is 48 + 18.\n#### 66", "The answer is 66.\n#### 48"),
        ("math", "3e8", r"\boxed{3 \times 10^{8}}", r"\boxed{24e}"),
        ("math", "300000000", r"\boxed{3e8}", r"\boxed{3e7}"),
        ("math", "4.5e-3", "The answer is 4.5e-3", r"\boxed{4.5e-4}"),
        ("math", "1.6E-19", r"\boxed{1.6 \cdot 10^{-19}}", r"\boxed{1.7 \cdot 10^{-19}}"),
        ("math", "0.0000001", r"\boxed{1e-7}", r"\boxed{0.0000002}"),
        ("math", "2e-1", r"\boxed{2 e - 1}", r"\boxed{2e}"),
        ("math", '["1/2", "one half"]', r"\boxed{0.5}", r"\boxed{1}"),
        ("number", '["3", "0.5"]', "It is 3", "It is 4"),
        ("math", "-1.6e-19", "The answer is -1.6e-19", "The answer is 1.6e-19"),
        ("math", "2(e-1)", r"\boxed{2e-2}", r"\boxed{2e-3}"),
        ("math", "0.0000002", r"\boxed{x = 0.0000002}", r"\boxed{x = 0.0000001}"),
        ("regex", "B", "<a>A</a> no, <a> B </a>", "<a>B</a> no, <a>A</a>"),
    ],
)
def test_built_in_rewards(name, answer, right, wrong):
    assert [BUILT_IN[name](Attempt(t, answer, 0, "<a>(.*?)</a>")) for t in (right, wrong)] == [1, 0]


@pytest.mark.parametrize(
    "text",
    [
        *(r"\boxed{\sqrt{2}}", r"\boxed{2\pi}", r"\boxed{2^3}", r"\boxed{1, 2}", r"\boxed{2x}"),
        *(r"\boxed{\frac{x}{2}}", r"\boxed{x + 2}", r"2 is \boxed{\text{wrong}}", r"\boxed{2!}"),
        *(r"It is \sqrt{2}", "It is 3^2", "It is 2^{x}", "2π", r"\frac{\pi}{2}", "√2", "2²", "x_2"),
        *(rf"\boxed{{{x}}}" for x in ("x=1, x=2, x=3", r"\pi + 2", r"2 \cdot \pi", r"2\theta")),
        *(rf"\boxed{{{x}}}" for x in ("x/2", r"\frac\pi2", "x^2 + 1", r"x \neq 5", "x >= 5")),
        *(rf"\boxed{{{x}}}" for x in (r"(5, \infty)", r"5\text{ million}", r"\text{at least } 5")),
        "It is 5 million.",
    ],
)
def test_a_formula_is_not_taken_for_a_number_in_it(text):
    assert final_number(text) is None


@pytest.mark.parametrize("name", ["number", "exact", "math"])
def test_any_of_several_answers_passes(name):
    attempts = (Attempt(text, "4", 0, "", other_answers=("-4",)) for text in ("4", "-4", "5"))
    assert list(map(BUILT_IN[name], attempts)) == [1, 1, 0]


def test_answers_that_math_cannot_read_are_counted_before_the_run(model_folder, tmp_path):
    answers = ["7", ["$$$", "3e8"], "$$$", "???"]
    file = write_lines(tmp_path / "a.jsonl", [{"prompt": "Q", "answer": a} for a in answers])
    overrides = f"dataset.path={file}", "dataset.reward=math", "eval.every=0"
    found = plan(*small(model_folder(), *overrides))
    assert found.rows["skipped"] == {"with an answer that math-verify cannot read": 1}
    assert len(found.dataset.train) == 3
    assert any("exact text" in note and "line 4" in note for note in found.notes)


def test_a_list_of_numbers_is_said_to_be_alternatives(model_folder, tmp_path):
    file = write_lines(tmp_path / "a.jsonl", [{"prompt": "Q", "answer": [1, 2]}])
    overrides = f"dataset.path={file}", "dataset.reward=math", "eval.every=0"
    assert "any one of them passes" in " ".join(plan(*small(model_folder(), *overrides)).notes)


@pytest.mark.parametrize(
    ("bare", "braced"),
    [
        (r"\sqrt\frac12", r"\sqrt{\frac{1}{2}}"),
        (r"\frac1\sqrt2", r"\frac{1}{\sqrt{2}}"),
        (r"\frac{\sqrt3}\pi", r"\frac{\sqrt{3}}{\pi}"),
        (r"$\boxed 2\sqrt3$", r"$\boxed{2\sqrt{3}}$"),
        (r"\[\boxed x\]", r"\[\boxed{x}\]"),
        (r"$\boxed x + 1$", r"$\boxed x + 1$"),
    ],
)
def test_braces_are_written_where_latex_reads_them(bare, braced):
    assert with_braces(bare) == braced


@pytest.mark.parametrize("name", ["exact", "regex"])
def test_any_answer_that_a_cell_lists_passes(name):
    cell = '["Paris", "paris"]'
    scores = [BUILT_IN[name](Attempt(text, cell, 0, "(.+)")) for text in ("paris", cell, "Rome")]
    assert scores == [1, 1, 0]
