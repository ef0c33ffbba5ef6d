"""The tokens between turns and the parsing of calls, on real chat templates."""

from dataclasses import replace

import pytest
from transformers.utils import get_json_schema

from rlexp.data.chat_templates.tool_calls import Call
from rlexp.data.items import Prompt
from tests.data import templates
from tests.episodes.playing import QUESTION
from tests.fixtures.agents import multiply, shout

ASKED = Prompt(QUESTION, True, tools=[get_json_schema(multiply), get_json_schema(shout)])
NATIVE = ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder", "llama3_1", "llama3_2", "gptoss"]
NATIVE += ["gemma4", "gemma4_v9"]
AS_TEXT = ["gemma3", "smollm2", "phi3", "mistral_v3"]
CALLS = [Call("multiply", {"a": 6, "b": 7}), Call("shout", {"text": '12 "and" {more}'})]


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
        message, found = reader.episodes.read(ASKED, prompt, ids)
        assert found == calls and message["tool_calls"] == calling(calls)["tool_calls"]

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
    message, calls = reader.episodes.read(ASKED, reader.episodes.prompt(ASKED)[0], ids)
    assert (message["content"], calls) == ('It is {"name": 42}.', [])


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
    ],
    ids=lambda value: value[:40],
)
def test_a_malformed_call_is_a_fault_and_no_answer(name, text):
    reader, words = open_reader(name)
    _, (found,) = reader.episodes.read(ASKED, (), (*words.encode(text), words.eos_token_id))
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
    assert reader.episodes.read(ASKED, before, ids)[1] == [Call("shout", {"text": "a"})] * count


def test_a_tokenizers_own_response_template_is_used():
    from trl.chat_template_utils import add_response_schema

    reader = templates.reader(add_response_schema(templates.tokenizer("glm4moe")))
    prompt, notes = reader.episodes.prompt(ASKED)
    assert not any("system message" in note for note in notes)
    assert reader.episodes.read(ASKED, prompt, turn_ids(reader, calling(CALLS)))[1] == CALLS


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
