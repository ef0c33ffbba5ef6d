"""Whole runs on pictures, with tiny models."""

import json
import pickle
import shutil
from collections import Counter

import PIL.Image
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

import rlexp
from rlexp.errors import UsageError
from rlexp.files.pictures import Picture
from rlexp.modeling.vision.features import Shown
from rlexp.modeling.vision.tower import Tower
from tests.commands import plan, read_lines, results, train, write_lines
from tests.fixtures.viewers import file_of, image
from tests.rewards.judge_server import serving
from tests.vision.models import Stock, in_tower
from tests.vision.runs import EVERY_SAMPLE, TOWER, run, settings

ASKED = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]
# With a huge epsilon, AdamW's first update is the gradient.
PLAIN = "train.eps=1e3", "train.lr=1e3", "train.warmup_steps=0", "train.max_grad_norm=null"
PLAIN += "train.steps=1", "eval.every=0", "dataset.shuffle=false"


@pytest.fixture
def rows(tmp_path):
    """Eight rows that differ only in their picture."""
    for number in range(8):
        image(number).save(tmp_path / f"{number}.png")
    same = {"prompt": "What?", "answer": "1", "completion": "A cat", "chosen": "A", "rejected": "B"}
    file = write_lines(tmp_path / "rows.jsonl", [same | {"image": f"{n}.png"} for n in range(8)])
    return "dataset=file", f"dataset.path={file}"


def reply_ids(stock, text):
    return stock.processor.tokenizer.encode(f"{text}<end>", add_special_tokens=False)


@pytest.fixture
def encodings(monkeypatch):
    """Counts the passes through a tower, by picture. The probe's pictures are larger."""
    counts, inputs = Counter(), Tower._inputs

    def counted(self, picture):
        counts.update([picture.digest] if picture.size == image(0).size else [])
        return inputs(self, picture)

    monkeypatch.setattr(Tower, "_inputs", counted)
    return counts


def test_a_frozen_tower_encodes_each_picture_once(vision_folder, rows, tmp_path, encodings):
    more = "algorithm.kl_coef=0.1", "train.steps=6", "eval.every=2", "train.minibatches=2"
    metrics = run(vision_folder(), tmp_path / "run", *rows, *more)
    assert list(encodings.values()) == [1] * 8
    assert (
        all(step["train/grad_norm"] > 0 for step in metrics[1:])
        and metrics[-1]["train/kl_penalty"] > 0
    )


@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_features_are_those_of_the_current_tower(vision_folder, rows, tmp_path, adapter):
    """The last step's samples are scored by stock, on the export of the step before."""
    few = "dataset.eval_size=6", "checkpoint.every=1", "checkpoint.keep=3", "train.lr=3e-2"
    folder, out = vision_folder("qwen3_vl"), tmp_path / "run"
    more = f"adapter={adapter}", "algorithm.kl_coef=0.1", "dataset.shuffle=false"
    metrics = run(folder, out, *rows, *few, *more, TOWER, EVERY_SAMPLE)
    assert metrics[1]["train/kl_penalty"] < 1e-8 < metrics[3]["train/kl_penalty"]
    export = rlexp.export_model(out / "checkpoints/step_2", tmp_path / "export", dtype="float32")
    stock, start = Stock(export), Stock(folder).model.state_dict()
    changed = [n for n, each in stock.model.state_dict().items() if not each.equal(start[n])]
    assert any(map(in_tower, changed))
    banned = stock.model.config.image_token_id, stock.model.config.video_token_id
    banned += tuple(range(len(stock.processor.tokenizer), 96))
    for sample in read_lines(out / "samples.jsonl")[-16:]:
        shown = image(int(sample["row"].split()[-1]) - 1)
        expected = stock.logprobs(ASKED, [shown], sample["completion_ids"], banned)
        for side in ("logprobs", "trainer_logprobs"):
            assert torch.tensor(sample[side]).allclose(expected, atol=1e-4)


@pytest.mark.parametrize("algorithm", ["sft", "dpo"])
@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
def test_a_runs_update_is_stocks(vision_folder, rows, tmp_path, family, algorithm):
    folder, out = vision_folder(family), tmp_path / "run"
    (metrics,) = run(folder, out, *rows, *PLAIN, TOWER, f"algorithm={algorithm}")
    stock = Stock(folder)

    def logprobs(text):
        own = reply_ids(stock, text)
        return torch.stack([stock.logprobs(ASKED, [image(n)], own) for n in range(2)])

    if algorithm == "sft":
        loss = -logprobs("A cat").mean()
    else:
        margins = logprobs("A").sum(1) - logprobs("B").sum(1)
        loss = -torch.nn.functional.logsigmoid(0.1 * (margins - margins.detach())).mean()
    loss.backward()
    assert metrics["train/loss"] == pytest.approx(loss.item(), rel=1e-4)
    ours = Stock(rlexp.export_model(out, tmp_path / "export", dtype="float32")).model.state_dict()
    for name, each in stock.model.named_parameters():
        step = 0 if each.grad is None else each.grad / (1 + each.grad.abs() / 1e3)
        assert (each - step).allclose(ours[name], atol=2e-5), name


def test_peft_loads_an_adapter_on_the_tower(vision_folder, rows, tmp_path):
    run(folder := vision_folder(), tmp_path / "run", *rows, TOWER, "adapter=lora", "algorithm=sft")
    adapter = rlexp.export_model(tmp_path / "run", tmp_path / "adapter", adapter=True)
    factors = load_file(adapter / "adapter_model.safetensors")
    assert all(each.any() for each in factors.values()) and any(map(in_tower, factors))
    merged = Stock(rlexp.export_model(tmp_path / "run", tmp_path / "merged", dtype="float32"))
    PeftModel.from_pretrained((adapted := Stock(folder)).model, adapter)
    found = [each.logprobs(ASKED, [image(0)], (7, 8)) for each in (adapted, merged, Stock(folder))]
    assert found[0].allclose(found[1], atol=1e-4) and not found[0].allclose(found[2], atol=1e-2)


def test_a_frozen_tower_and_the_processors_settings_are_exported(vision_folder, rows, tmp_path):
    whole = "model.processor_kwargs={do_image_splitting:false}"
    run(folder := vision_folder("idefics3"), tmp_path / "run", *rows, whole, "adapter=lora")
    ours = Stock(rlexp.export_model(tmp_path / "run", tmp_path / "export", dtype="float32"))
    weights, start = ours.model.state_dict(), Stock(folder)
    same = [name for name, each in start.model.state_dict().items() if each.equal(weights[name])]
    assert set(filter(in_tower, weights)) <= set(same) != set(weights)
    ids = [each.inputs(ASKED, [image(0)])["input_ids"][0].tolist() for each in (ours, start)]
    assert ids[0] == read_lines(tmp_path / "run/samples.jsonl")[0]["prompt_ids"] != ids[1]
    adapter = rlexp.export_model(tmp_path / "run", tmp_path / "adapter", adapter=True)
    assert len(plan(*settings(adapter, *rows, "adapter=lora")).dataset.train[0].ids) == len(ids[0])
    scored = rlexp.evaluate(
        rlexp.load_config(*settings(tmp_path / "run", *rows)), out=tmp_path / "scored"
    )
    last = read_lines(tmp_path / "run/held_out_samples.jsonl")[-2:]
    again = read_lines(scored.path / "samples.jsonl")
    assert [each["completion"] for each in again] == [each["completion"] for each in last]


@pytest.mark.parametrize("more", [(), (TOWER, "train.staleness=1", "backend.colocated=true")])
def test_a_resumed_run_is_the_whole_run(vision_folder, rows, tmp_path, more):
    folder, every = vision_folder("qwen3_5"), ("checkpoint.every=2", "checkpoint.keep=2")
    run(folder, tmp_path / "whole", *rows, *more, *every, "train.steps=4")
    train(tmp_path / "resumed", f"resume={tmp_path}/whole/checkpoints/step_2")
    assert results(tmp_path / "resumed") == results(tmp_path / "whole")
    with pytest.raises(UsageError, match="processor_kwargs"):
        train(tmp_path / "whole", f"resume={tmp_path}/whole", "model.processor_kwargs={resample:0}")
    image(9).save(tmp_path / "3.png")
    with pytest.raises(UsageError, match="dataset"):
        train(tmp_path / "other", f"resume={tmp_path}/whole/checkpoints/step_2")


def test_a_model_that_longs_for_the_placeholder_never_samples_it(vision_folder, rows, tmp_path):
    stock = Stock(shutil.copytree(vision_folder(), folder := tmp_path / "model"))
    head, placeholder = stock.model.lm_head.weight, stock.model.config.image_token_id
    assert head is not stock.model.get_input_embeddings().weight
    hidden = stock.model.model(**stock.inputs(ASKED, [image(0)])).last_hidden_state[0, -1]
    head.data[placeholder] = 5 * hidden
    assert (head @ hidden).softmax(0)[placeholder] > 0.99
    stock.model.save_pretrained(folder)
    metrics = run(folder, tmp_path / "run", *rows, EVERY_SAMPLE)
    samples = read_lines(tmp_path / "run/samples.jsonl")
    assert not any(placeholder in each["completion_ids"] for each in samples)
    assert max(step["train/token_mult_prob_error"] for step in metrics[1:]) < 1.0001


def test_a_picture_is_whole_or_its_row_is_left_out(vision_folder, tmp_path):
    image(0).save(tmp_path / "a.png")
    turns = [("user", "Hi"), ("assistant", "Hello"), ("user", "<image>"), ("assistant", "A cat")]
    later = [{"role": role, "content": text} for role, text in turns]
    rows = [{"messages": messages, "images": ["a.png"]} for messages in (later, later[2:])]
    given = (
        "algorithm=sft",
        "dataset=file",
        f"dataset.path={write_lines(tmp_path / 'r.jsonl', rows)}",
    )
    given += "eval.every=0", "train.max_length=25"
    dataset = plan(*settings(vision_folder(), *given)).dataset
    ((example,),) = (row.examples for row in dataset.train)
    assert min(example.continuations[0].ids) >= 0 and example.continuations[0].mask[-1]
    assert dataset.skipped.counts == {"too long": 1}


def test_rewards_get_the_pictures_as_trls_do(vision_folder, tmp_path):
    def by_width(prompts, image, images, **_):
        assert [[each] for each in image] == images
        assert [prompt[0]["content"][0]["image"] for prompt in prompts] == image
        return [float(each.width) for each in image]

    widths = (20, 24, 28, 32)
    rows = [{"prompt": ASKED, "image": image(0, (width, 16))} for width in widths]
    overrides = [each for each in settings(vision_folder(), "dataset=file") if "reward" not in each]
    train(tmp_path / "run", *overrides, dataset=rows, rewards=[by_width])
    for sample in read_lines(tmp_path / "run/samples.jsonl"):
        with PIL.Image.open(tmp_path / "run" / sample["images"][0]) as thumbnail:
            assert sample["reward"] == thumbnail.width == widths[int(sample["row"][-1]) - 1]


def test_a_judge_sees_the_picture(vision_folder, rows, tmp_path):
    with serving(lambda *_: "Score: 1") as served:
        judged = "dataset.reward=judge", *served.overrides
        run(vision_folder(), tmp_path / "run", *rows, *PLAIN, *judged)
    urls = {p["image_url"]["url"] for q in served.questions for p in q if "image_url" in p}
    files = [Picture.of_address(each).content() for each in urls]
    assert sorted(files) == sorted((tmp_path / f"{n}.png").read_bytes() for n in range(2))


def test_generated_samples_can_be_trained_on_with_their_pictures(vision_folder, rows, tmp_path):
    config = rlexp.load_config(*settings(folder := vision_folder(), *rows, "eval.every=0"))
    (tmp_path / "out").mkdir()
    file = rlexp.generate(config, out=tmp_path / "out/samples.jsonl")
    given = "algorithm=sft", "dataset=file", f"dataset.path={file}"
    corpus = plan(*settings(folder, *given, "eval.every=0")).corpus
    shown = {each.decode().tobytes() for item in corpus.train for each in item.prompt.pictures}
    assert len(shown) > 4 and shown <= {image(number).tobytes() for number in range(8)}


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("model.processor_kwargs={do_image_spliting:false}", "Did you mean do_image_splitting"),
        ("numerics=exact model.freeze_vision=false", "It trains no vision tower"),
        ("adapter=lora adapter.targets=[fc1]", "set model.freeze_vision=false"),
    ],
)
def test_settings_that_cannot_hold_are_refused(vision_folder, rows, override, cause):
    with pytest.raises(UsageError, match=cause):
        plan(*settings(vision_folder(), *rows, *override.split()))


def test_vllm_on_a_cpu_is_refused_where_it_would_attend_otherwise(vision_folder, rows):
    with pytest.raises(UsageError, match="see each other both ways"):
        plan(*settings(vision_folder("gemma3"), *rows, "backend=vllm"))


def test_pictures_in_an_unknown_column_are_not_passed_over(vision_folder, rows, tmp_path):
    write_lines(tmp_path / "rows.jsonl", [{"prompt": "What?", "answer": 1, "photo": "0.png"}])
    with pytest.raises(UsageError, match="set dataset.image_key=photo"):
        plan(*settings(vision_folder(), *rows, "eval.every=0"))
    with pytest.raises(UsageError, match="image_key=foto, and no row has a picture"):
        plan(*settings(vision_folder(), *rows, "eval.every=0", "dataset.image_key=foto"))


def test_an_export_has_the_size_that_was_trained_with(vision_folder, rows, tmp_path):
    file = shutil.copytree(vision_folder("qwen3_vl"), tmp_path / "m") / "preprocessor_config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"min_pixels": 999, "max_pixels": 999})
    )
    size = "model.processor_kwargs={size:{shortest_edge:64,longest_edge:256}}"
    run(file.parent, tmp_path / "run", *rows, size, *PLAIN)
    ids = Stock(rlexp.export_model(tmp_path / "run", tmp_path / "x")).inputs(ASKED, [image(0)])
    assert [read_lines(tmp_path / "run/samples.jsonl")[0]["prompt_ids"]] == ids[
        "input_ids"
    ].tolist()


def test_dpos_reference_can_be_of_another_family(vision_folder, rows, tmp_path):
    folders, whole = (vision_folder(), vision_folder("qwen3_vl")), "{do_image_splitting:false}"
    chosen = "algorithm=dpo", f"algorithm.reference={folders[1]}", f"model.processor_kwargs={whole}"
    (metrics,) = run(folders[0], tmp_path / "run", *rows, *PLAIN, *chosen)
    stock = Stock(folders[1])
    totals = [stock.logprobs(ASKED, [image(n)], reply_ids(stock, "A")).sum() for n in range(2)]
    assert metrics["train/ref_logp_chosen"] == pytest.approx(sum(totals).item() / 2, rel=1e-4)


def test_tokenised_rows_keep_no_id_for_each_feature(vision_folder, rows):
    large = "model.processor_kwargs={size:{shortest_edge:65536,longest_edge:65536}}"
    chosen = settings(vision_folder("qwen3_vl"), *rows, "algorithm=dpo", large)
    planned = plan(*chosen)
    rows, (first, *_) = planned.dataset.train, planned.dataset.train_items
    assert rows[0].policy.prompt == planned.policy.reader.chat.prompt_ids(first.prompt)
    assert len(rows[0].policy.prompt) > 1000 and len(pickle.dumps(rows)) < 4000 * len(rows)


def test_a_damaged_picture_is_named_before_a_model_loads(vision_folder, rows, tmp_path):
    (tmp_path / "4.png").write_bytes(file_of(image(4))[:200])
    with pytest.raises(UsageError, match="line 5: a picture is damaged"):
        plan(*settings(vision_folder(), *rows))


def test_a_model_for_text_is_refused(model_folder, rows):
    with pytest.raises(UsageError, match=r"line \d has a picture, and .* it reads only text"):
        plan(*settings(model_folder(), *rows))


@pytest.mark.usefixtures("fresh_probe")
@pytest.mark.parametrize(
    ("family", "method", "broken"),
    [
        ("qwen3_vl", "positions", lambda _, plain, __: plain),
        ("gemma3", "ahead", lambda *_: None),
    ],
)
def test_the_probe_refuses_a_model_that_would_be_wrong(
    vision_folder, rows, monkeypatch, family, method, broken
):
    monkeypatch.setattr(Shown, method, broken)
    with pytest.raises(UsageError, match="cannot be shown one: .*log-prob"):
        plan(*settings(vision_folder(family), *rows))
