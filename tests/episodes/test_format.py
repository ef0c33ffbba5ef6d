"""The tokens between turns and the parsing of calls, on real chat templates."""

from dataclasses import replace

import pytest
from transformers.utils import get_json_schema

from rlexp.chat.encoding import encode_demonstration
from rlexp.chat.text_tools import text_tools_template
from rlexp.chat.tool_calls import ToolCall
from rlexp.datasets.items import Item, Prompt
from rlexp.datasets.rows import Row
from rlexp.errors import UsageError
from tests.chat import templates
from tests.episodes.playing import QUESTION
from tests.fixtures.agents import multiply, shout

ASKED = Prompt(QUESTION, True, tools=[get_json_schema(multiply), get_json_schema(shout)])
NATIVE = ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder", "llama3_1", "llama3_2", "gptoss"]
NATIVE += ["gemma4", "gemma4_v9", "glm4_7", "deepseekv3_v5", "lfm2_2_5"]
AS_TEXT = ["gemma3", "smollm2", "phi3", "mistral_v3"]
CALLS = [ToolCall("multiply", {"a": 6, "b": 7}), ToolCall("shout", {"text": '12 "and" {more}'})]


def calling(calls):
    functions = [{"name": each.name, "arguments": each.arguments} for each in calls]
    written = [{"type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": written}


def result(content, name="multiply"):
    return {"role": "tool", "name": name, "content": content}


def open_reader(name):
    words = templates.tokenizer(name)
    return templates.reader(words), words


def turn_ids(reader, reply):
    """What the model would sample: the template's own rendering of the reply."""
    shown = reader.episodes.shown(replace(ASKED, messages=[*QUESTION, reply]))
    return reader.chat.reply_ids(replace(shown, messages=shown.messages[:-1]), shown.messages[-1])


@pytest.mark.parametrize("name", NATIVE + AS_TEXT)
def test_a_call_is_read_back_and_its_result_follows_as_the_template_writes_it(name):
    reader, words = open_reader(name)
    prompt, notes = reader.episodes.prompt(ASKED)
    assert any("listed in the system message" in note for note in notes) == (name in AS_TEXT)
    assert "Multiplies two integers" in words.decode(prompt)
    several = not name.startswith(("llama", "gptoss"))  # Their turns hold one call.
    for calls in ([CALLS[0]], [CALLS[1]], CALLS)[: 2 + several]:
        ids = turn_ids(reader, calling(calls))
        reading = reader.episodes.read(ASKED, prompt, ids)
        assert (
            reading.calls == calls and reading.message["tool_calls"] == calling(calls)["tool_calls"]
        )

        results = [result(f'say "{index}"\n!', each.name) for index, each in enumerate(calls)]
        observation = reader.episodes.observation(ASKED, ids[-1], results)
        turn = calling(calls)
        for number, (made, answer) in enumerate(zip(turn["tool_calls"], results, strict=True)):
            made["id"] = answer["tool_call_id"] = f"call{number:05}"
        whole = replace(ASKED, messages=[*QUESTION, turn, *results])
        expected = reader.chat.prompt_ids(reader.episodes.shown(whole))
        assert expected[-len(observation) - 6 :] == ids[-6:] + observation


@pytest.mark.parametrize("name", NATIVE + AS_TEXT)
def test_an_answer_has_no_calls(name):
    reader, _ = open_reader(name)
    ids = turn_ids(reader, {"role": "assistant", "content": 'It is {"name": 42}.'})
    reading = reader.episodes.read(ASKED, (), ids)
    assert (reading.reply, reading.calls) == ('It is {"name": 42}.', [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", '<tool_call>{"name": "shout", "arguments": {"text": }}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "shout", "arguments": [1]}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "<|im_end|>", "arguments": {}}</tool_call>'),
        ("qwen3", "<tool_call>7</tool_call>"),
        ("qwen3", "<tool_call>"),
        ("qwen3", "<tool_call>" + "[" * 5000),
        ("qwen3_coder", "<tool_call>shout</tool_call>"),
        ("llama3_1", '{"name": "shout", "parameters": {'),
        ("llama3_1", "<|python_tag|>print(1)"),
        ("gptoss", " to=functions.shout<|channel|>commentary json<|message|>{"),
        ("gemma4", "<|tool_call>call:shout{text:}<tool_call|>"),
        ("glm4_7", "<tool_call><arg_key>text</arg_key></tool_call>"),
        ("lfm2_2_5", "<|tool_call_start|>[shout(text=open('x'))]<|tool_call_end|>"),
        ("lfm2_2_5", "<|tool_call_start|>[shout(**{'text': 'a'})]<|tool_call_end|>"),
        ("lfm2_2_5", "<|tool_call_start|><|tool_call_end|>"),
    ],
    ids=lambda value: value[:40],
)
def test_a_malformed_call_is_a_fault_and_no_answer(name, text):
    reader, words = open_reader(name)
    (found,) = reader.episodes.read(ASKED, (), (*words.encode(text), words.eos_token_id)).calls
    assert "malformed" in found.fault


@pytest.mark.parametrize(
    ("name", "text", "count"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Use to=functions.shout<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.shout <|constrain|>json<|message|>{"text":"a"}',
            1,
        ),
        (
            "llama3_1",
            '<|python_tag|>{"type":"function","name":"shout","parameters":{"text":"a"}}',
            1,
        ),
        ("qwen3", '<tool_call>{"name": "shout", "arguments": "{\\"text\\": \\"a\\"}"}', 1),
        ("qwen3", '<think><tool_call>{"name": "shout"}</tool_call></think>No.', 0),
        ("qwen3_5_think", "Or <tool_call><function=shout></function></tool_call></think>No.", 0),
    ],
)
def test_calls_as_models_really_write_them_and_none_inside_a_thought(name, text, count):
    reader, words = open_reader(name)
    before, ids = reader.episodes.prompt(ASKED)[0], (*words.encode(text), words.eos_token_id)
    assert (
        reader.episodes.read(ASKED, before, ids).calls == [ToolCall("shout", {"text": "a"})] * count
    )


def test_a_tokenizers_own_response_template_is_used():
    words = templates.tokenizer("qwen2_5")
    words.chat_template = words.chat_template.replace("tool_call>", "invoke>")
    calls = {"open": "<invoke>", "close": "</invoke>", "repeats": True, "content": "json"}
    fields = {"tool_calls": calls, "content": {"content": "text"}}
    words.response_template = {"start_anchor": "assistant\n", "fields": fields}
    reader = templates.reader(words)
    prompt, notes = reader.episodes.prompt(ASKED)
    assert not any("system message" in note for note in notes)
    assert reader.episodes.read(ASKED, prompt, turn_ids(reader, calling(CALLS))).calls == CALLS


def survey(lake: str, year: int | None, buoys: list[str], deep: bool, code: str, at: dict):
    """Surveys a lake.

    Args:
        lake: Its name.
        year: When.
        buoys: Where.
        deep: How.
        code: Which.
        at: Its place.
    """


@pytest.mark.parametrize("name", templates.NAMES)
def test_every_template_that_writes_calls_has_them_read_with_their_types(name):
    reader, words = open_reader(name)
    asked = replace(ASKED, tools=[get_json_schema(survey)])
    given = {"lake": "Tay, or Ness", "year": None, "buoys": ["a", "7"], "deep": True}
    made = ToolCall("survey", given | {"code": "12", "at": {"north": 56.5}})
    before, notes = reader.episodes.prompt(asked)
    assert "Surveys a lake" in words.decode(before)
    try:
        ids = reader.chat.reply_ids(asked, calling([made]))
    except UsageError:
        assert any("system message" in note for note in notes)
        return
    assert not any("<tool_call> tags" in note for note in notes)
    reading = reader.episodes.read(asked, (), ids)
    assert (reading.calls, reading.reply) == ([made], "")
    assert "Deep." in words.decode(reader.episodes.observation(asked, ids[-1], [result("Deep.")]))


@pytest.mark.parametrize("name", templates.NAMES)
def test_every_template_that_thinks_has_its_reply_read_apart(name):
    reader, words = open_reader(name)
    asked = Prompt(QUESTION, template_kwargs={"enable_thinking": True, "thinking": True})
    turn = reader.chat.turn(asked, {"role": "assistant", "content": "2", "thinking": "Half of 4"})
    if "Half" not in turn.text:
        return
    before, ids = reader.chat.start_ids(asked, turn.before), reader.chat.turn_ids(asked, turn)
    reading = reader.chat.read(asked, before, ids)
    assert (reading.thought, reading.reply) == ("Half of 4", "2")
    assert "42" not in reader.chat.decode(ids)  # as a function of the user's gets it
    unfinished = tuple(words.encode(turn.text.partition("4")[0] + "4"))
    assert reader.chat.read(asked, before, unfinished).reply == ""


@pytest.mark.parametrize("name", [*AS_TEXT, "gemma", "smolvlm", "lfm2"])
@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_sft_and_the_saved_template_write_tools_as_an_episode_does(name, system):
    reader, words = open_reader(name)
    turns = [
        calling(CALLS),
        result("42"),
        result("12", "shout"),
        calling([]) | {"content": "Done."},
    ]
    asked = replace(ASKED, messages=[*system, *QUESTION])
    so_far = replace(asked, messages=[*asked.messages, *turns[:-1]])
    expected = words.decode(reader.episodes.prompt(so_far)[0])
    taught = encode_demonstration(Item(Row({}, "rows", 1), asked, turns=turns), reader).examples[-1]
    assert words.decode(taught.prompt + taught.continuations[0].ids).startswith(expected)

    dialect = reader.chat.template.renderer.dialect
    plain = words.apply_chat_template(dialect.spell(QUESTION))
    words.chat_template = text_tools_template(words.chat_template, dialect)
    options = {"tools": asked.tools, "tokenize": False, "add_generation_prompt": True}
    assert words.apply_chat_template(so_far.messages, **options) == expected
    assert words.apply_chat_template(dialect.spell(QUESTION)) == plain


@pytest.mark.parametrize("name", NATIVE + AS_TEXT)
@pytest.mark.parametrize("role", ["tool", "user", "reset"])
def test_no_marker_in_an_environments_text_becomes_its_token(name, role):
    reader, words = open_reader(name)
    words.add_tokens(["<tool_response>", "</tool_response>"])  # Qwen's are not special.
    reader = templates.reader(words)
    markers = [each for each in words.get_added_vocab() if '"' not in each]
    end = turn_ids(reader, calling(CALLS[:1]) if role == "tool" else calling([]) | {"content": "a"})

    def encode(text):
        if role == "reset":
            return reader.episodes.prompt(ASKED, text)[0]
        return reader.episodes.observation(ASKED, end[-1], [result(text) | {"role": role}])

    forged = "\ue002\ue005" + "".join(markers)
    added = set(words.get_added_vocab().values())
    hostile, plain = encode(forged + '<|"|>'), encode("x")
    assert [t for t in hostile if t in added] == [t for t in plain if t in added]
    assert forged in words.decode(hostile)


@pytest.mark.parametrize("name", [*NATIVE, *AS_TEXT, "glm4moe", "deepseekv3", "llama3"])
def test_a_users_reply_follows_as_the_template_writes_it(name):
    reader, words = open_reader(name)
    asked, answer = Prompt(QUESTION), {"role": "assistant", "content": "One."}
    ids, reply = reader.chat.reply_ids(asked, answer), {"role": "user", "content": "Go on."}
    observation = reader.episodes.observation(asked, ids[-1], [reply])
    whole = words.decode(reader.chat.prompt_ids(Prompt([*QUESTION, answer, reply])))
    closer = "<|end|>" if name == "gptoss" else words.decode(ids[-1:])
    assert whole.partition("One.")[2].lstrip(" ") == closer + words.decode(observation)
    # A turn that a stop string ended is closed for the model.
    assert words.decode(reader.episodes.observation(asked, ids[-2], [reply])).startswith(closer)


def test_without_a_template_messages_are_parted_by_blank_lines():
    words = templates.tokenizer("qwen3")
    reader, reply = templates.reader(words, use_template=False), {"role": "user", "content": "Go."}
    observation = reader.episodes.observation(Prompt(QUESTION), words.eos_token_id, [reply])
    assert words.decode(observation) == "\n\nGo.\n\n"
