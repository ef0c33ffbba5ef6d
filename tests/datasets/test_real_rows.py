"""Rows as people bring them, each with the text that must be trained on."""

import gzip
import json
import re
from contextlib import nullcontext

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from rlexp.chat.encoding import Reader, encode_demonstration
from rlexp.console import held_warnings
from rlexp.datasets.forms import Forms
from rlexp.datasets.rows import Row
from rlexp.errors import UsageError
from rlexp.plan.preview import marked_text
from rlexp.plan.rows import read_training_rows, reward_recipe
from rlexp.plan.tokenising import tokenise_rows
from rlexp.plan.tokenizers import OpenedModel
from tests import tiny
from tests.chat import templates
from tests.commands import plan, small, write_lines
from tests.datasets.messages import assistant, user
from tests.ranks import settings

LAKE = user("How deep is Lake Ohrid?")
INLINE = assistant("<think>\nRecall the survey.\n</think>\n\n288 metres.")
REASONED = assistant("288 metres.") | {"reasoning_content": "Recall the survey."}
SCHEMA = {"type": "object", "properties": {"lake": {"type": "string"}}}
FUNCTION = {"name": "depth", "description": "Depth of a lake.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
QWEN_CALL = (
    '«<tool_call>\n{"name": "depth", "arguments": {"lake": "Ohrid"}}\n</tool_call><|im_end|>»'
)


def call(arguments, name="depth"):
    function = {"name": name, "arguments": arguments}
    return assistant(None) | {"tool_calls": [{"type": "function", "function": function}]}


CALL = call({"lake": "Ohrid"})


@pytest.fixture
def shown(tmp_path):
    """Returns each sequence with its trained tokens marked, and the warnings as one text."""

    def show(algorithm, template, rows, *overrides, max_length=10_000):
        path = write_lines(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        fixed = "dataset=file", "eval.every=0", "dataset.shuffle=false"
        config = settings(f"algorithm={algorithm}", f"dataset.path={path}", *fixed, *overrides)
        words = templates.tokenizer(template) if isinstance(template, str) else template
        reader = Reader(templates.reader(words).chat, max_length)
        rewards = {"": reward_recipe(config)} if algorithm == "grpo" else {}
        corpus, model = read_training_rows(config), OpenedModel(None, reader)
        with held_warnings() as notes:
            dataset = tokenise_rows(config, corpus, model, model, rewards, 100)
        examples = [example for row in dataset.train for example in row.examples]
        return [t for e in examples for t in marked_text(reader.chat, e)], " ".join(notes)

    return show


@pytest.fixture(autouse=True)
def _no_trial_of_rewards(monkeypatch):
    monkeypatch.setattr("rlexp.plan.rows.start_grader", lambda *_: nullcontext())


def chat(*turns, **columns):
    return {"messages": [LAKE, *turns], **columns}


@pytest.mark.parametrize(
    ("template", "row", "ending"),
    [
        (
            "deepseek_r1_distill",
            chat(INLINE),
            "｜><think>\n«Recall the survey.\n</think>\n\n288 metres.<｜end▁of▁sentence｜>»",
        ),
        (
            "deepseek_r1_distill",
            chat(assistant("Recall.</think>288")),
            "<｜Assistant｜><think>\n«Recall.</think>288<｜end▁of▁sentence｜>»",
        ),
        (
            "gptoss",
            chat(CALL),
            '« to=functions.depth<|channel|>commentary json<|message|>{"lake": "Ohrid"}<|call|>»',
        ),
        (
            "qwen3_5_nothink",
            chat(REASONED),
            "assistant\n<think>\n«Recall the survey.\n</think>\n\n288 metres.<|im_end|>»",
        ),
        ("qwen2_5", chat(call('{"lake": "Ohrid"}')), QWEN_CALL),
        (
            "qwen2_5",
            chat(assistant(None) | {"function_call": CALL["tool_calls"][0]["function"]}),
            QWEN_CALL,
        ),
        (
            "qwen2_5",
            chat(assistant("") | {"tool_calls": json.dumps(CALL["tool_calls"])}),
            QWEN_CALL,
        ),
        *(
            ("qwen2_5", chat(assistant("") | {"tool_calls": [written]}), QWEN_CALL)
            for written in ({"name": "depth", key: {"lake": "Ohrid"}} for key in ("args", "input"))
        ),
        (
            "qwen2_5",
            chat({"from": "gpt", "value": "", "function_call": CALL["tool_calls"][0]["function"]}),
            QWEN_CALL,
        ),
        (
            "qwen2_5",
            chat(assistant([{"type": "tool_call", "value": json.dumps(CALL["tool_calls"][0])}])),
            QWEN_CALL,
        ),
        ("smollm2", chat(assistant("") | {"refusal": "I will not."}), "«I will not.<|im_end|>»"),
        ("glm4_7", chat(assistant("<think>\n\n</think>\n\n288")), "«</think>288<|user|>»"),
        *(
            ("qwen3", chat(reply), f"assistant\n«{INLINE['content']}<|im_end|>»")
            for reply in (REASONED | INLINE, REASONED | assistant("<think></think>288 metres."))
        ),
        (
            "deepseekv3_v5",
            chat(call('{"lake":"Öhrid"}')),
            '{"lake":"Öhrid"}<｜tool▁call▁end｜><｜tool▁calls▁end｜><｜end▁of▁sentence｜>»',
        ),
        ("gptoss", chat(assistant("288") | {"tool_calls": []}), "final<|message|>288<|return|>»"),
        ("glm4moe", chat(assistant("288")), "«\n<think></think>\n288<|user|>»"),
        ("cohere2", chat(assistant("288")), "«288<|END_RESPONSE|><|END_OF_TURN_TOKEN|>»"),
        ("phi3", chat(assistant("288")), "<|assistant|>\n«288<|end|>»"),
        ("smollm2", chat(assistant([{"type": "text", "value": "Hello"}])), "«Hello<|im_end|>»"),
        (
            "qwen3",
            chat(
                assistant([{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "9"}])
            ),
            "«<think>\nHm.\n</think>\n\n9<|im_end|>»",
        ),
        (
            "qwen3",
            chat(assistant("288"), chat_template_kwargs={"enable_thinking": False}),
            "<think>\n\n</think>\n\n«288<|im_end|>»",
        ),
        (
            "smollm2",
            {"instruction": "Add the numbers.", "input": "3 and 4", "output": "7"},
            "Add the numbers.\n\n3 and 4<|im_end|>\n<|im_start|>assistant\n«7<|im_end|>»",
        ),
        (
            "gemma",
            {
                "system": "S",
                "instruction": "B",
                "input": "",
                "output": "2",
                "history": [["A", "1"]],
            },
            "user\nS\n\nA<end_of_turn>\n<start_of_turn>model\n«1<end_of_turn>»\n"
            "<start_of_turn>user\nB<end_of_turn>\n<start_of_turn>model\n«2<end_of_turn>»",
        ),
    ],
)
def test_what_sft_trains_on(shown, template, row, ending):
    (text,), _ = shown("sft", template, [row])
    assert text.endswith(ending)


@pytest.mark.parametrize("wrong", [assistant("9 metres."), {"from": "gpt", "value": "9 metres."}])
@pytest.mark.parametrize(
    "weight", [{"weight": 0}, {"loss": False}, {"train": 0}, {"loss_weight": 0.0}, {"masked": True}]
)
def test_a_turn_of_weight_0_is_read_but_not_trained_on(shown, wrong, weight):
    turns = wrong | weight, user("That is wrong."), assistant("288 metres.")
    (text,), _ = shown("sft", "smollm2", [chat(*turns)])
    assert "\n9 metres." in text and text.partition("«")[2] == "288 metres.<|im_end|>»"


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        ("gptoss", chat(CALL | {"tool_calls": CALL["tool_calls"] * 2}), "more than one tool call"),
        ("llama3_1", chat(CALL | {"content": "Let me see."}), "the words beside a tool call"),
        ("phi3", chat({"role": "observer", "content": "x"}, assistant("9")), "observer"),
        ("qwen3", chat(assistant("<think>a</think>b</think>c")), "leaves out part of the reply"),
        ("qwen2_5", chat(call("lake=Ohrid")), "not a JSON object"),
        ("qwen2_5", chat(assistant("") | {"tool_calls": [1]}), "each tool call"),
        ("qwen2_5", chat(assistant("9") | {"weight": 0.5}), "must be 1 or 0"),
        ("qwen2_5", chat(assistant("9") | {"train_detail": [{"train": False}]}), "train_detail"),
        ("qwen2_5", chat(assistant("") | {"tool_calls": [{"name": "a", "with": 1}]}), "'with'"),
        ("qwen2_5", chat(assistant("") | {"function_calls": "depth()"}), "function_calls"),
        ("qwen3", chat(INLINE | {"reasoning_content": "Guess."}), "Keep one of them"),
        ("qwen2_5", chat(assistant([{"type": "text", "body": "9"}])), "no text or value"),
        (tiny.tokenizer(template=None), chat(CALL), "plain text cannot hold a tool call"),
    ],
)
def test_what_cannot_be_written_is_refused_by_row(shown, template, row, message):
    with pytest.raises(UsageError, match=f"rows.jsonl, line 2: .*{message}"):
        shown("sft", template, [chat(assistant("Fine.")), row])


@pytest.mark.parametrize(
    ("template", "row", "overrides", "warning"),
    [
        ("smollm2", chat(REASONED), [], "reasoning, so it is unused"),
        ("smollm2", chat(assistant("9"), tools=TOOLS), [], "listed in the system message"),
        ("qwen2_5", chat(assistant("9"), tools=["a", "b"]), [], "'tools' is unused"),
        ("qwen2_5", chat(assistant("9"), enable_thinking=True), [], "argument enable_thinking"),
        ("qwen2_5", chat(assistant("9"), label=2), [], "'label' is unused"),
        ("qwen2_5", {"prompt": "Q", "context": "C", "response": "A"}, [], "as {context} beside"),
        (
            "qwen2_5",
            {"instruction": "Q", "input": "I", "output": "A"},
            ["dataset.prompt_key=instruction"],
            "'input' is unused",
        ),
        (
            "qwen2_5",
            {"system": "A", "messages": [{"role": "system", "content": "B"}, LAKE, assistant("9")]},
            [],
            "'system' is unused",
        ),
        ("qwen2_5", chat(assistant("9") | {"tool_plan": "Ask."}), [], "message's 'tool_plan'"),
        ("qwen2_5", chat({"from": "gpt", "value": "9", "thought": "Hm."}), [], "'thought'"),
        ("qwen2_5", {"messages": [LAKE | {"train": True}, assistant("9")]}, [], "user turn's"),
        ("qwen2_5", chat(assistant(""), user("So?"), assistant("9")), [], "An empty reply"),
        ("qwen2_5", chat(assistant("9"), prompt="Be brief."), [], "'prompt' is unused"),
        (
            "qwen2_5",
            {"prompt": "Q", "completion": [LAKE, assistant("9")]},
            [],
            "'prompt' is unused",
        ),
        (tiny.tokenizer(template=None), chat(assistant("9")), [], "model.chat_template=FILE"),
        (tiny.tokenizer(tiny.TEMPLATE.replace("<end>", "END")), chat(assistant("9")), [], "'END'"),
    ],
)
def test_what_is_not_used_is_said(shown, template, row, overrides, warning):
    assert warning in shown("sft", template, [row], *overrides)[1]


@pytest.mark.parametrize("asked", [LAKE["content"], "Name a lake."])
def test_a_prompt_that_is_stated_twice_gets_a_warning_only_if_the_two_differ(shown, asked):
    sides = {"chosen": [LAKE, assistant("288")], "rejected": [LAKE, assistant("9")]}
    for algorithm, row, lost in (
        ("dpo", {"prompt": asked} | sides, "prompt"),
        ("sft", chat(assistant("288"), prompt=asked), "prompt"),
        ("grpo", chat(assistant("288"), prompt=asked, answer="288"), "messages"),
    ):
        notes = shown(algorithm, "smollm2", [row])[1]
        assert notes == "" if asked == LAKE["content"] else f"'{lost}' is unused" in notes


def test_a_completion_may_go_on_from_its_prompt_with_a_tools_result(shown):
    rest = [{"role": "tool", "content": "288"}, assistant("288 metres.")]
    (text,), _ = shown("sft", "qwen2_5", [{"prompt": [LAKE, CALL], "completion": rest}])
    (whole,), _ = shown("sft", "qwen2_5", [chat(CALL | {"weight": 0}, *rest)])
    assert text == whole and trained([text]) == ["288 metres.<|im_end|>"]


def test_a_completion_that_repeats_the_question_keeps_the_prompts_system_message(shown):
    system = {"role": "system", "content": "Be brief."}
    row = {"prompt": [system, LAKE], "completion": [LAKE, assistant("288")]}
    whole = {"messages": [system, LAKE, assistant("288")]}
    assert shown("sft", "smollm2", [row]) == shown("sft", "smollm2", [whole])


def test_sharegpts_usual_weights_leave_a_rows_fingerprint_as_released():
    turns = [
        {"from": "human", "value": "Q", "weight": 0},
        {"from": "gpt", "value": "A", "weight": 1},
    ]
    item = Forms(settings().dataset).demonstration(Row({"conversations": turns}, "rows", 1))
    assert (item.prompt.messages, item.turns) == ([user("Q")], [assistant("A")])


def test_verls_ground_truth_wins_over_columns_from_its_source():
    row = Row(VERL | {"label": "algebra", "solution": "Add 3 to 4."}, "rows", 1)
    assert Forms(settings().dataset).problem(row, needs_answer=True).answer == "7"


def test_ordinary_rows_get_no_warning(shown):
    row = chat(CALL, {"role": "tool", "content": {"m": 288}}, REASONED, tools=TOOLS, id=3, input="")
    (*_, text), notes = shown("sft", "qwen3", [row])
    assert notes == "" and '{"m": 288}' in text


@pytest.mark.parametrize("template", ["nemotron_3_nano", "glm4_7", "gemma4_v10", "laguna"])
def test_the_advice_on_a_generation_prompt_works(shown, template):
    rows = [chat(REASONED if template in ("gemma4_v10", "laguna") else assistant("288"))]
    (advice,) = re.findall(r"\+dataset\S+", shown("sft", template, rows)[1])
    assert shown("sft", template, rows, advice)[1] == ""


def test_a_prompt_stays_as_in_use_where_a_reply_makes_the_template_rewrite_it(shown):
    """Mistral 7B v0.3 writes the system message only if the user speaks last."""
    source = tiny.TEMPLATE.replace("messages %}", "messages[1:] %}").replace(
        "{{ m.content }}",
        "{{ messages[0].content if loop.last and m.role == 'user' }}{{ m.content }}",
    )
    source = (
        "{% if messages[0].role != 'system' %}{% set messages = [{}] + messages %}{% endif %}"
        + source
    )
    rows = [{"system": "S", "prompt": "Q", "completion": "A"}]
    assert shown("sft", tiny.tokenizer(source), rows) == (
        ["<bos><user>SQ<end>\n<assistant>«A<end>»"],
        "",
    )


def pair(chosen, rejected, **columns):
    return {"prompt": [LAKE], "chosen": [chosen], "rejected": [rejected], **columns}


def trained(texts):
    return [text.partition("«")[2].removesuffix("»") for text in texts]


def test_dpo_keeps_reasoning_even_where_only_that_differs(shown):
    guess = REASONED | {"reasoning_content": "Guess."}
    rows = [pair(REASONED, guess | {"content": "9 metres."}), pair(REASONED, guess)]
    texts, notes = shown("dpo", "qwen3", rows)
    thoughts = ["Recall the survey.", "Guess."] * 2
    answers = [288, 9, 288, 288]
    form = "<think>\n{}\n</think>\n\n{} metres.<|im_end|>".format
    assert (trained(texts), notes) == (list(map(form, thoughts, answers)), "")


def test_dpo_does_not_double_a_think_tag(shown):
    texts, _ = shown(
        "dpo", "deepseek_r1_distill", [pair(INLINE, assistant("<think>\nNo.</think>9"))]
    )
    assert texts[0].endswith(
        "｜><think>\n«Recall the survey.\n</think>\n\n288 metres.<｜end▁of▁sentence｜>»"
    )
    assert texts[1].endswith("｜><think>\n«No.</think>9<｜end▁of▁sentence｜>»")


def test_dpo_takes_a_tool_call_as_a_side(shown):
    texts, _ = shown("dpo", "qwen2_5", [pair(CALL, assistant("9"), tools=TOOLS)])
    assert texts[0].endswith(QWEN_CALL) and all("<tools>" in text for text in texts)


def test_a_thought_that_is_cut_is_not_closed(shown):
    long = REASONED | {"reasoning_content": "Recall. " * 50}
    texts, _ = shown("dpo", "qwen3", [pair(long, assistant("9"))], max_length=60)
    assert trained(texts)[0] == "<think>\nRecall. Recall. "


@pytest.mark.parametrize(
    ("row", "overrides"),
    [
        (
            OPENAI := {
                "input": {"messages": [LAKE], "tools": TOOLS},
                "preferred_output": [assistant("288")],
                "non_preferred_output": [assistant("9")],
            },
            [],
        ),
        (OPENAI, ["dataset.prompt_key=input.messages", "dataset.chosen_key=preferred_output"]),
        (
            {
                "context": [LAKE],
                "tools": TOOLS,
                "completions": [
                    {"rank": 1, "completion": [assistant("9")]},
                    {"rank": 0, "completion": [assistant("288")]},
                ],
            },
            [],
        ),
        (
            {
                "conversations": [{"from": "human", "value": LAKE["content"]}],
                "tools": json.dumps([FUNCTION]),
                "chosen": {"from": "gpt", "value": "288"},
                "rejected": {"from": "gpt", "value": "9"},
            },
            [],
        ),
    ],
    ids=["OpenAI", "OpenAI with keys", "NeMo RL", "LLaMA-Factory"],
)
def test_other_tools_pairs(shown, row, overrides):
    expected = shown("dpo", "qwen2_5", [pair(assistant("288"), assistant("9"), tools=TOOLS)])
    assert shown("dpo", "qwen2_5", [row], *overrides) == expected
    assert trained(expected[0]) == ["288<|im_end|>", "9<|im_end|>"]


@pytest.mark.parametrize("order", [1, -1])
def test_a_pair_that_has_lost_its_prompt_is_refused(shown, order):
    rows = [
        {"prompt": "Name a fruit.", "chosen": "An apple.", "rejected": "A chair."},
        {"chosen": "The answer is 4.", "rejected": "The answer is 5."},
    ]
    with pytest.raises(UsageError, match=f"line {2 if order == 1 else 1}: the row has no prompt"):
        shown("dpo", "smollm2", rows[::order])


def test_llama_factorys_tool_calls(shown):
    values = LAKE["content"], json.dumps(CALL["tool_calls"][0]["function"]), "288", "288 metres."
    roles = "human", "function_call", "observation", "gpt"
    turns = [{"from": role, "value": value} for role, value in zip(roles, values, strict=True)]
    own = chat(CALL, {"role": "tool", "content": "288"}, assistant("288 metres."), tools=TOOLS)
    found = shown("sft", "qwen2_5", [{"conversations": turns, "tools": json.dumps([FUNCTION])}])
    assert found == shown("sft", "qwen2_5", [own]) and QWEN_CALL in found[0][0]


@pytest.mark.parametrize("writer", ["pyarrow", "datasets"])
def test_a_columnar_file_does_not_add_one_rows_arguments_to_another(shown, tmp_path, writer):
    other = {
        "name": "area",
        "parameters": {"type": "object", "properties": {"unit": {"type": "string"}}},
    }
    rows = [
        chat(CALL, tools=TOOLS),
        chat(call({"unit": "km"}, "area"), tools=[{"type": "function", "function": other}]),
    ]
    expected, file = shown("sft", "qwen2_5", rows), tmp_path / "rows.parquet"
    if writer == "pyarrow":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    else:  # It stores what has no one schema as JSON.
        source = str(tmp_path / "rows.jsonl")
        datasets.Dataset.from_json(source, cache_dir=tmp_path / "cache").to_parquet(file)
    assert shown("sft", "qwen2_5", file) == expected


VERL = {
    "data_source": "sums",
    "prompt": [user("What is 3 + 4?")],
    "reward_model": {"style": "rule", "ground_truth": "7"},
    "extra_info": {"index": 0, "hints": ["Count."]},
}


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_verls_rows(tmp_path, name):
    text, file = json.dumps(VERL).encode(), tmp_path / name
    file.write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([VERL]), file)

    def read(*overrides):
        return read_training_rows(
            settings("dataset=file", f"dataset.path={file}", *overrides)
        ).train

    (item,) = read()
    assert (item.prompt.messages, item.answer) == (VERL["prompt"], "7")
    (item,) = read(
        "dataset.answer_key=extra_info.index", "dataset.template='{prompt} {extra_info.hints.0}'"
    )
    assert (item.prompt.question, item.answer) == ("What is 3 + 4? Count.", "0")
    with pytest.raises(UsageError, match="Did you mean extra_info.index"):
        read("dataset.answer_key=extra_info.indx")


def test_a_prompt_that_is_templated_already_gets_advice_that_works(shown):
    rows = [
        {
            "prompt": "<|im_start|>user\n2+2?<|im_end|>\n<|im_start|>assistant\n<think>",
            "answer": "4",
        }
    ]
    assert "dataset.chat_template=false" in shown("grpo", "smollm2", rows)[1]
    assert shown("grpo", "smollm2", rows, "dataset.chat_template=false") == (
        [rows[0]["prompt"]],
        "",
    )


@pytest.mark.parametrize("algorithm", ["sft", "dpo", "grpo"])
def test_tools_are_in_the_prompt_under_every_algorithm(shown, algorithm):
    row = pair(CALL, assistant("9"), tools=TOOLS, answer="288")
    texts, _ = shown(
        algorithm, "qwen2_5", [row], *["dataset.answer_key=chosen"] * (algorithm == "sft")
    )
    words = templates.tokenizer("qwen2_5")
    asked = words.apply_chat_template([LAKE], TOOLS, add_generation_prompt=True, tokenize=False)
    assert "<tools>" in asked and texts[0].partition("«")[0] == asked


@pytest.mark.hub
def test_a_row_with_tools_on_a_real_tokenizer(shown):
    words = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    words.chat_template = templates.tokenizer("qwen2_5").chat_template
    words.add_tokens(["<tool_call>", "</tool_call>"])
    row = chat(CALL | {"content": ""}, tools=TOOLS)
    item = Forms(settings().dataset).demonstration(Row(row, "rows", 1))
    (example,) = encode_demonstration(item, templates.reader(words)).examples
    stock = words.apply_chat_template(row["messages"], TOOLS, return_dict=False)
    assert [*example.prompt, *example.continuations[0].ids] == stock[:-1]
    assert len(stock) == 203


@pytest.mark.parametrize("layout", ["parallelism=single", "parallelism=tp2"])
@pytest.mark.parametrize("algorithm", ["sft", "dpo", "grpo"])
def test_a_token_past_the_embedding_is_named_before_any_rank_starts(tmp_path, algorithm, layout):
    words = tiny.tokenizer()
    words.add_tokens([*(f"<spare{n}>" for n in range(6)), "<answer>"])
    folder = tiny.save(tmp_path / "model", "llama", words=words)
    reply = "<spare5>Hi." if algorithm == "grpo" else "<answer>Hi."
    prompt = "Say <answer>." if algorithm == "grpo" else "Say hi."
    file = write_lines(
        tmp_path / "a.jsonl", [{"prompt": prompt, "chosen": reply, "rejected": "No."}]
    )
    overrides = f"algorithm={algorithm}", f"dataset.path={file}", "eval.every=0", layout
    with pytest.raises(UsageError, match="line 1: the token '<answer>' has the id 83, .* only 83"):
        plan(*small(folder, *overrides))
