"""Rewards read the reply, and never the thought before it."""

from types import SimpleNamespace

import pytest

from rlexp.chat.encoding import encode_problem
from rlexp.datasets.items import Item, Prompt
from rlexp.datasets.rows import Row
from rlexp.episodes.sampler import run_episodes
from rlexp.plan.rows import reward_recipe
from rlexp.rewards.grader import start_grader
from rlexp.rollouts.collector import RolloutCollector
from rlexp.rollouts.records import Draw
from tests.chat import templates
from tests.episodes.playing import QUESTION, Scripted
from tests.ranks import settings
from tests.rewards.judge_server import serving

TURNS = {
    "gemma4_v10": "<|channel>thought\n{}<channel|>{}",
    "qwen3_5_think": "{}</think>{}",
    "muse_spark": " to=self<|message|>{}<|eom|><|start|>assistant to=user<|message|>{}",
    "gptoss": "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
    "<|channel|>final<|message|>{}",
}
SAID = [("Six sevens make 42.", "42"), ("Half of 4", "2"), ("Is it \\boxed{42}?", "No idea.")]


def rewards(name, *overrides, turn=None):
    words, config = templates.tokenizer(name), settings("sampling.max_new_tokens=200", *overrides)
    words.add_special_tokens({"eos_token": "<|im_end|>"})
    reader = templates.reader(words, template_kwargs={"enable_thinking": True})
    problem = encode_problem(Item(Row({}, "rows", 1), Prompt(QUESTION), "42"), reader, 200)
    turns = Scripted(words, [[(turn or TURNS[name]).format(*each)] for each in SAID])
    generator = SimpleNamespace(play=lambda episodes, *_: run_episodes(episodes, turns))
    with start_grader(reward_recipe(config), 1) as grader:
        collector = RolloutCollector(config, reader.chat, generator, grader)
        return collector.sample([problem], Draw((0, 0), len(SAID), 1)).grade(0).rewards


@pytest.mark.parametrize("name", TURNS)
def test_built_in_rewards_grade_the_reply(name):
    assert rewards(name, "dataset.reward=number+exact") == [2, 0, 0]


def test_a_reply_with_no_thought_loses_its_header():
    assert rewards("muse_spark", "dataset.reward=exact", turn=" to=user<|message|>{1}") == [1, 0, 0]


@pytest.mark.parametrize(("pattern", "expected"), [("of 4</think>", [0, 1, 0]), ("of 4", [0] * 3)])
def test_a_pattern_sees_the_thought_only_if_it_names_its_tag(pattern, expected):
    given = f"dataset.reward_pattern='{pattern}'"
    assert rewards("qwen3_5_think", "dataset.reward=regex", given) == expected


def test_a_judge_is_shown_the_reply():
    with serving(lambda *_: "1") as served:
        bare = "dataset.judge.prompt='{completion}'"
        rewards("gemma4_v10", "dataset.reward=judge", bare, *served.overrides)
    assert sorted(served.questions) == sorted(reply for _, reply in SAID)
