"""Pictures that tools return, and that agents send."""

import re

import pytest
import torch

import rlexp
from rlexp.episodes import host
from rlexp.report.diff import show_diff
from tests.commands import read_lines, train
from tests.episodes.playing import call
from tests.fixtures.viewers import FIRST, SECOND, Slides, image, looks_twice, zoom
from tests.vision import models
from tests.vision.models import Stock
from tests.vision.runs import EVERY_SAMPLE, TOWER, TURNS, run, settings

SMALL = "train.steps=1", "eval.every=0", "algorithm.group_size=4", EVERY_SAMPLE, TOWER


def check_against_stock(folder, out, images):
    """Scores each sample's own ids with the pixels that the processor gives."""
    stock, samples = Stock(folder), read_lines(out / "samples.jsonl")
    config, checked = stock.model.config, 0
    banned = [*range(len(stock.processor.tokenizer), 96), config.image_token_id]
    banned += filter(None, (getattr(config, f"{k}_token_id", 0) for k in ("video", "boi")))
    for sample in (each for each in samples if len(each.get("images", ())) == len(images)):
        ids = torch.tensor([sample["prompt_ids"] + sample["completion_ids"]])
        parts = [{"role": "user", "content": [{"type": "image"}] * len(images)}]
        inputs = dict(stock.inputs(parts, images)) | {"input_ids": ids, "attention_mask": ids >= 0}
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = (ids == config.image_token_id).long()
        logits = stock.model(**inputs).logits[0, len(sample["prompt_ids"]) - 1 : -1]
        logprobs = logits.index_fill(1, torch.tensor(banned), -torch.inf).log_softmax(-1)
        expected = logprobs.gather(1, torch.tensor(sample["completion_ids"])[:, None])[:, 0]
        mask = torch.tensor(sample["loss_mask"]).bool()
        for side in ("logprobs", "trainer_logprobs"):
            found = torch.tensor([each or 0 for each in sample[side]])
            assert found[mask].allclose(expected[mask], atol=1e-4)
        checked += 1
    assert checked >= 4


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_pictures_in_observations_are_seen_as_in_stock(vision_folder, tmp_path, family):
    run(folder := vision_folder(family), tmp_path, *SMALL, *TURNS, dialogue=Slides)
    check_against_stock(folder, tmp_path, [FIRST, SECOND])


def test_stale_episodes_are_probed_with_whole_pictures(vision_folder, tmp_path):
    stale = "train.staleness=1", "backend.colocated=true", "train.steps=8", "eval.every=0"
    metrics = run(vision_folder("gemma3"), tmp_path, *stale, *TURNS, dialogue=Slides)
    assert max(step["train/token_mult_prob_error"] for step in metrics) < 1.0001


def test_an_agent_sends_pictures(vision_folder, tmp_path):
    run(folder := vision_folder("qwen3_vl"), tmp_path, *SMALL, *TURNS, agent=looks_twice)
    check_against_stock(folder, tmp_path, [FIRST, SECOND])


def test_a_tool_returns_a_picture_and_hears_if_the_processor_refuses_it(tmp_path):
    calls = [call("zoom", width=SECOND.width), call("zoom", width=9000)]
    folder = models.save(tmp_path / "model", "qwen3_vl", more_tokens=calls)
    many = "algorithm.group_size=96", "sampling.max_new_tokens=200", "environment.max_turns=2"
    chosen = "train.steps=1", "eval.every=0", "sampling.stop=['</tool_call>',e,t,a]", EVERY_SAMPLE
    run(folder, tmp_path / "run", *chosen, *many, tools=[zoom])
    check_against_stock(folder, tmp_path / "run", [SECOND])
    samples = read_lines(tmp_path / "run/samples.jsonl")
    assert any("processor refuses a picture of 9,000" in "".join(s["tokens"]) for s in samples)

    answer = {"role": "tool", "content": [{"type": "image"}, {"type": "text", "text": "Here"}]}
    asked = {"role": "user", "content": [{"type": "text", "text": "See "}, {"type": "image"}]}
    words = Stock(rlexp.export_model(tmp_path / "run", tmp_path / "x")).processor.tokenizer
    shown = "<|vision_start|><|image_pad|><|vision_end|>"
    assert words.apply_chat_template([asked, answer], tokenize=False) == (
        f"<bos><user>See {shown}<end>\n<user><tool_response>{shown}Here</tool_response><end>\n"
    )


def test_a_result_that_only_names_a_picture_stays_text(tmp_path):
    FIRST.save(file := tmp_path / "a.png")
    for result in ([{"type": "image", "url": str(file)}], {"type": "image", "image": str(file)}):
        assert host._parts(result) == [str(result)]


def test_rewards_get_all_of_an_episodes_pictures(vision_folder, tmp_path):
    def count(images, **_):
        return [float(len(each)) for each in images]

    rows = [{"prompt": "Look", "images": [SECOND] * number} for number in (0, 1)]
    chosen = [each for each in settings(vision_folder(), *SMALL) if "reward" not in each]
    for number, more in enumerate([{}, {"dialogue": Slides}]):
        out, sizes = tmp_path / str(number), ("train.batch_size=1", "train.steps=2")
        train(out, *chosen, *sizes, "dataset=file", dataset=rows, rewards=[count], **more)
        samples = read_lines(out / "samples.jsonl")
        assert all(each["reward"] == len(each.get("images", ())) for each in samples)
        assert len({each["reward"] for each in samples}) > 1


@pytest.mark.parametrize("method", ["reset", "step"])
def test_diff_names_an_environments_other_picture(vision_folder, tmp_path, capsys, method):
    class Screen:
        def reset(self):
            return self.shown("reset")

        def step(self, _):
            return self.shown("step")

        def shown(self, by):
            return image(int((tmp_path / "seed").read_text()) * (by == method))

    for seed in "12":
        (tmp_path / "seed").write_text(seed)
        turns = *TURNS, "environment.max_turns=2"
        run(vision_folder(), tmp_path / seed, *SMALL, *turns, dialogue=Screen)
    show_diff(tmp_path / "1", tmp_path / "2")
    assert re.search(r"A: .?thumbnails/\w+\.jpg", capsys.readouterr().out)
