"""Reward functions that were written for TRL, and TRL's own."""

import json

import pytest
from trl.chat_template_utils import add_response_schema, parse_response

import rlexp
from rlexp.datasets.forms import Prompt
from rlexp.errors import UsageError
from rlexp.plan.rows import read_training_rows, reward_recipe
from rlexp.rewards.calling import Submission
from rlexp.rewards.grader import start_grader
from tests import tiny
from tests.chat import templates
from tests.commands import read_lines, small, write_lines
from tests.datasets.messages import user
from tests.ranks import settings

CODE = """
def kinds(prompts, completions, log_extra, **_):
    log_extra("kinds", [f"{type(prompts[0]).__name__} {type(completions[0]).__name__}"])
    return [0] * len(prompts)

def either(completions: list[str] | list[list[dict]], **more):
    return kinds(completions=completions, **more)

def unannotated(completions, **_):
    return [len(completion[0]["content"]) for completion in completions]

def one_by_one(completions, log_metric, log_extra, **_):
    for text in completions:
        log_metric("length", len(text))
        log_extra("upper", [text.upper()])
    return [0] * len(completions)
"""


@pytest.fixture
def grade(tmp_path, monkeypatch):
    monkeypatch.setattr("rlexp.rewards.pool._PAUSES", (0, 0, 0))
    (tmp_path / "mine.py").write_text(CODE)
    row = {"question": "Q", "answer": "500 * 2 = $<<500*2=1000>>1,000 for $2\n#### 1,000"}
    file = write_lines(tmp_path / "gsm8k.jsonl", [row])

    def graded(reward, texts, *overrides):
        fixed = "dataset=gsm8k", f"dataset.path={file}", "eval.every=0"
        (item,) = read_training_rows(settings(*fixed, "dataset.reward=length")).train
        reward = reward.replace("mine", f"{tmp_path}/mine.py")
        with start_grader(
            reward_recipe(settings(*fixed, f"dataset.reward='{reward}'", *overrides)), 1
        ) as grader:
            return grader.grade([Submission(item, text, (1,)) for text in texts], 0)

    return graded


@pytest.mark.slow
def test_trls_own_rewards_work_on_gsm8k(grade):
    names = "accuracy_reward", "reasoning_accuracy_reward", "think_format_reward"
    reward = "+".join(f"{10**power}*trl.rewards:{name}" for power, name in enumerate(names))
    texts = [r"<think>Hm.</think>\boxed{1000}", r"\boxed{1000}", r"<think>Hm.</think>\boxed{2}"]
    assert grade(reward, texts).rewards == [111, 1, 100]


def test_other_functions_still_get_strings(grade):
    assert grade("mine:kinds+mine:either", ["a"]).extras == [{"kinds": "str str"}]


def test_a_function_that_wants_messages_gets_advice_that_works(grade):
    with pytest.raises(UsageError, match="set dataset.reward_format=messages"):
        grade("mine:unannotated", ["abc"])
    assert grade("mine:unannotated", ["abc"], "dataset.reward_format=messages").rewards == [3]


def test_repeated_logs_add_up(grade):
    grades = grade("mine:one_by_one", ["a", "bcd"])
    assert grades.metrics["reward/one_by_one/length"] == 2
    assert grades.extras == [{"upper": "A"}, {"upper": "BCD"}]


@pytest.mark.parametrize(
    "text",
    [
        "<think>\nHm.\n</think>\n\n7<|im_end|>",
        "<think>\nCut off",
        '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call><|im_end|>',
    ],
)
def test_a_completion_is_parsed_as_trl_parses_it(text):
    words, prompt = add_response_schema(templates.tokenizer("qwen3")), Prompt([user("Q")])
    chat = templates.reader(words).chat
    start, ids = chat.prompt_ids(prompt), words.encode(text)
    assert chat.parse(prompt, start, tuple(ids)) == parse_response(words, ids, prefix=list(start))


def test_a_run_gives_its_functions_the_parsed_message(tmp_path):
    words = tiny.tokenizer(tiny.TEMPLATE.replace("<assistant>{% endif", "<assistant>!{% endif"))
    fields = {"thinking": {"open": "!", "close_pattern": r"\d"}, "content": {"close": "<end>"}}
    words.response_template = {"start_anchor": "<assistant>", "fields": fields}

    def parsed(completions, log_extra, **_):
        log_extra("message", [json.dumps(completion[0]) for completion in completions])
        return [0] * len(completions)

    overrides = small(
        tiny.save(tmp_path / "model", "llama", words=words), "train.steps=1", "eval.every=0"
    )
    config = rlexp.load_config(*overrides, "logger.samples_per_step=null")
    run = rlexp.train(
        config, out=tmp_path / "run", dataset=[{"prompt": [user("Q")]}], rewards=[parsed]
    )
    samples = read_lines(run.path / "samples.jsonl")
    messages = [json.loads(sample["extras"]["message"]) for sample in samples]
    assert any(message.get("thinking") and message["content"] for message in messages)
    for sample, message in zip(samples, messages, strict=True):
        assert any(map(str.isdigit, sample["completion"])) or not message["content"]
