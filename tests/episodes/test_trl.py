"""The same tools, environment and reward, in TRL's trainer and here."""

import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM

from rlexp.episodes.trajectory import as_batch
from tests import tiny
from tests.chat import templates
from tests.episodes.playing import AGENTS, QUESTION, call, grade, scripted_stage, tools
from tests.fixtures import agents

SCRIPTS = [
    [f"<think>\nHm.\n</think>\n\n{call('increment', step=2)}", call("shout", text="a"), "It is 5."],
    [call("multiply", a=6, b=7) + "\n" + call("divide"), call("multiply", a=1), "No."],
]


def in_trl(words, folder, monkeypatch):
    """Runs TRL's own rollout, with the scripts' turns in place of the model's."""
    # Where vLLM is installed this imports Ray, which must not happen as tests are collected.
    from trl import GRPOConfig, GRPOTrainer

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    shape = tiny.config("qwen3", vocab_size=len(words), max_position_embeddings=4096)
    sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 2000}
    options = GRPOConfig(str(folder), use_cpu=True, bf16=False, report_to="none", **sizes)
    row, seen, turns = {"prompt": QUESTION, "start": 3}, {}, zip(*SCRIPTS, strict=True)

    def count_of(**arguments):
        seen.update(arguments)
        return agents.count_of(**arguments)

    trainer = GRPOTrainer(
        AutoModelForCausalLM.from_config(shape),
        count_of,
        options,
        Dataset.from_list([row]),
        processing_class=words,
        tools=[agents.multiply, agents.shout],
        environment_factory=agents.Counter,
    )
    trainer._generate_single_turn = lambda *_, **__: (
        [words.encode(text + "<|im_end|>") for text in next(turns)],
        None,
        None,
    )
    trainer.model.train()
    scored = trainer._generate_and_score_completions([row, row])
    return scored, seen, trainer._metrics["train"]["reward"]


def test_ids_masks_messages_and_rewards_are_trls(tmp_path, monkeypatch):
    words = templates.tokenizer("qwen3")
    words.eos_token, words.pad_token = "<|im_end|>", "<EOS>"
    chosen = f"environment.factory={AGENTS}:Counter", f"dataset.reward={AGENTS}:count_of"
    with scripted_stage(templates.reader(words), tools("multiply", "shout"), *chosen) as play:
        episodes = play(*SCRIPTS, start=3)
    theirs, seen, (reward,) = in_trl(words, tmp_path, monkeypatch)

    batch = as_batch([[each.trajectory for each in episodes]])
    assert batch.prompt(0).tolist() == theirs["prompt_ids"][0].tolist()
    assert [each.trajectory.ids.tolist() for each in episodes] == seen["completion_ids"]
    for index, mask in enumerate(batch.by_sequence(batch.loss_mask)):
        assert mask.tolist() == theirs["tool_mask"][index][: len(mask)].bool().tolist()
    assert [each.messages for each in episodes] == seen["completions"]
    assert grade(episodes, "count_of").metrics["reward"] == pytest.approx(reward) == 4.4
    # Qwen3's template drops the first thought once a user speaks again. Here it always stays.
    assert "Hm." in words.decode(episodes[0].trajectory.ids)
