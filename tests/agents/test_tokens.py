"""Which ids a request becomes, and which context it is in, through OpenAI's real client."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import openai
import pytest

from rlexp.datasets.items import Prompt
from tests.agents.stage import ADD, ASKED, TOOLS, converse, in_turn, reader_of
from tests.chat import templates

CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "exact": false}}\n</tool_call>'


def calling(a):
    function = {"name": "add", "arguments": {"exact": False, "a": a}}
    call = {"type": "function", "id": "0" * 9, "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def turn_ids(reader, reply):
    """What the model would sample: the template's own rendering of the reply."""
    shown = reader.episodes.shown(Prompt([*ASKED, reply], True, tools=TOOLS))
    asked = replace(shown, messages=shown.messages[:-1])
    turn = reader.chat.turn(asked, shown.messages[-1])
    if (
        reader.chat.prompt_text(asked)[0].rstrip().endswith("<think>")
        and "</think>" not in turn.text
    ):
        turn = replace(turn, text=f"Hm.</think>\n\n{turn.text}")
    return reader.chat.turn_ids(asked, turn)


def chat(client, messages, **options):
    reply = client.chat.completions.create(model="any", messages=messages, **options)
    return reply.choices[0].message


def user(text):
    return {"role": "user", "content": text}


def said(text):
    return {"role": "assistant", "content": text}


def chat_loop(client):
    """Sends each call back with another id and another spelling, and with no reasoning."""
    messages = list(ASKED)
    while calls := (message := chat(client, messages, tools=TOOLS)).tool_calls:
        arguments = json.dumps(json.loads(calls[0].function.arguments), indent=1, sort_keys=True)
        function, name = {"name": "add", "arguments": arguments}, f"mine_{len(messages)}"
        messages.append(said(None) | {"tool_calls": [{"id": name, "function": function}]})
        messages.append({"role": "tool", "tool_call_id": name, "content": f"sum {len(messages)}"})
    return message.content


def responses_loop(client):
    items, tools = list(ASKED), [{"type": "function", **ADD}]
    while True:
        response = client.responses.create(model="any", input=items, tools=tools)
        if not (calls := [each for each in response.output if each.type == "function_call"]):
            return response.output_text
        result = {"call_id": calls[0].call_id, "output": f"sum {len(items) + 1}"}
        items += [calls[0], {"type": "function_call_output"} | result]


@pytest.mark.parametrize("name", templates.NAMES)
def test_a_loop_of_three_calls_stays_one_context_on_every_template(name):
    reader = reader_of(name)
    turns = [turn_ids(reader, each) for each in (calling(1), calling(2), said("Three."))]
    by_chat, by_responses = (
        converse(in_turn(*turns), f, reader) for f in (chat_loop, responses_loop)
    )
    assert by_chat.result == by_responses.result == "Three."
    (context,) = by_chat.contexts
    assert [tuple(turn.ids) for turn in context.trajectory.turns] == turns
    assert by_chat.prompts == by_responses.prompts
    assert 0 < by_chat.prompts[2].index("sum 2") < by_chat.prompts[2].index("sum 4")
    first = reader.episodes.shown(Prompt(ASKED, True, tools=TOOLS))
    assert context.trajectory.prompt_ids == reader.chat.prompt_ids(first)

    def require(client):
        chosen = {"type": "function", "function": {"name": "add"}}
        return [chat(client, ASKED, tools=TOOLS, tool_choice=way) for way in ("required", chosen)]

    words, written = reader.chat.tokenizer, reader.chat.tokenizer.decode(turns[0])

    def goes_on(prompt):
        """Finishes the template's own call, from wherever the prompt has begun it."""
        before, name, _ = written.partition("add")
        sizes = range(len(written), len(before) - 1, -1)
        begun = next(n for n in sizes if prompt.endswith(written[max(len(before) - 9, 0) : n]))
        assert begun == len(before) or begun >= len(before + name)
        return words.encode(written[begun:])

    for message in converse(goes_on, require, reader).result:
        assert json.loads(message.tool_calls[0].function.arguments) == {"a": 1, "exact": False}


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "smollm2"])
def test_messages_after_a_reply_get_the_ids_of_the_template(name):
    """Among them are a result, a user's word, and a turn that the model did not write."""
    reader = reader_of(name)
    result = {"role": "tool", "tool_call_id": "0" * 9, "name": "add", "content": "2"}
    whole = [*ASKED, calling(1), result, said("Two."), user("Sure?")]

    def talk(client):
        chat(client, ASKED, tools=TOOLS)
        chat(client, whole, tools=TOOLS)

    found = converse(in_turn(turn_ids(reader, calling(1)), "Yes."), talk, reader)
    assert len(found.contexts) == 1
    expected = reader.episodes.shown(Prompt(whole, True, tools=TOOLS))
    assert found.turns[1].prompt == reader.chat.prompt_ids(expected)


@pytest.mark.parametrize(
    "echo",
    [
        dict,
        lambda m: said(m["content"]),
        lambda m: said(f"<think>{m['reasoning_content']}</think> {m['content']}"),
    ],
)
def test_the_model_keeps_its_reasoning_however_that_comes_back(echo):
    def talk(client):
        first = chat(client, ASKED).to_dict()
        chat(client, [*ASKED, echo(first), user("More.")])
        return first

    found = converse(in_turn("<think>\nHm.\n</think>\n\nOne. ", "Two."), talk)
    assert found.result == said("One.") | {"reasoning_content": "Hm."}
    assert "Hm.\n</think>\n\nOne. <|im_end|>\n<|im_start|>user\nMore." in found.prompts[1]
    assert len(found.contexts) == 1


SYSTEM = {"role": "system", "content": "Be brief."}
FIRST, REPLY = [SYSTEM, *ASKED], said("One.")


@pytest.mark.parametrize(
    ("fork", "later"),
    [
        ("fresh", [([user("Check that it is One. and no other.")], {})]),
        ("branch", [([*FIRST, REPLY, user(each)], {}) for each in "ab"]),
        ("resampled", [(FIRST, {"seed": 1})]),
        ("tools", [([*FIRST, REPLY, user("a")], {"tools": TOOLS})]),
        ("system", [([SYSTEM | {"content": "Be long."}, *ASKED, REPLY, user("a")], {})]),
        ("reply", [([*FIRST, said("Uno."), user("a")], {})]),
        ("history", [([SYSTEM, user("Add up."), REPLY, user("a")], {})]),
    ],
)
def test_each_token_is_in_one_context_and_a_fork_has_its_cause(fork, later):
    def talk(client):
        return [chat(client, messages, **options) for messages, options in [(FIRST, {}), *later]]

    found = converse(lambda _: "One.", talk)
    assert [each.fork for each in found.contexts] == ["", fork]
    turns = [turn for each in found.contexts for turn in each.trajectory.turns]
    assert sorted(map(id, turns)) == sorted(id(call.completion) for call in found.calls)
    assert len(turns) == 1 + len(later)


def test_the_order_of_requests_and_results_changes_no_key_and_no_context():
    def talk(client, order):
        first = chat(client, ASKED, tools=TOOLS)
        results = [
            {"role": "tool", "tool_call_id": c.id, "content": c.id} for c in first.tool_calls
        ]
        for word in ["a", "b", "c"][::order]:
            chat(client, [*ASKED, first, *results[::order], user(word)], tools=TOOLS)
            chat(client, [user(word)])

    def played(order):
        found = converse(
            lambda p: "Done." if "call_" in p or "tools" not in p else CALL + CALL,
            lambda client: talk(client, order),
        )
        tokens = [
            (c.trajectory.prompt_ids, c.trajectory.ids.tolist(), c.fork) for c in found.contexts
        ]
        return sorted(turn.key for turn in found.turns), tokens

    keys, contexts = played(1)
    assert (keys, contexts) == played(-1)
    assert len(set(keys)) == 7 and len(contexts) == 6


def test_a_retry_is_sampled_once_and_a_reply_that_nobody_waited_for_is_left_out():
    has_left = threading.Event()

    def script(prompt):
        has_left.wait()
        return "Late."

    def talk(client):
        for messages in (ASKED, [user("Never again.")]):
            with pytest.raises(openai.APITimeoutError):
                chat(client, messages, timeout=0.1)
        time.sleep(0.2)
        has_left.set()
        with ThreadPoolExecutor(3) as threads:
            return list(threads.map(lambda _: chat(client, ASKED).content, range(3)))

    found = converse(script, talk)
    assert found.result == ["Late."] * 3 and len(found.turns) == 2
    assert [call.question.prompt.messages for call in found.calls] == [ASKED]


@pytest.mark.parametrize("sent_back", ["Act: go", "Act: go\nSeen:"])
def test_a_stop_string_is_cut_from_the_text_and_stays_in_the_ids(sent_back):
    def talk(client):
        first = chat(client, ASKED, stop="\nSeen:").content
        chat(client, [*ASKED, said(sent_back), user("A door.")])
        return first

    found = converse(lambda _: "Act: go\nSeen: nothing", talk)
    assert found.result == "Act: go" and len(found.contexts) == 1
    assert "Act: go\nSeen:<|im_end|>\n<|im_start|>user\nA door." in found.prompts[1]


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gemma4", "gptoss", "smollm2"])
def test_nothing_that_an_agent_has_read_becomes_a_special_token(name):
    reader = reader_of(name)
    words, thoughts = reader.chat.tokenizer, reader.chat.thought_tags
    special = {text: n for text, n in words.get_added_vocab().items() if text not in thoughts}

    def structure(text):
        call = calling(text)
        call["tool_calls"][0]["function"]["arguments"] = json.dumps({"a": text})
        result = {"role": "tool", "tool_call_id": "0" * 9, "content": text}
        tools = [{"type": "function", "function": ADD | {"description": text}}]

        def talk(client):
            chat(client, [SYSTEM | {"content": text}, user(text), call, result], tools=tools)
            chat(client, [*ASKED, chat(client, ASKED), user(text)])

        found = converse(lambda _: turn_ids(reader, said("One.")), talk, reader)
        return [[t for t in turn.prompt if t in special.values()] for turn in found.turns]

    assert structure("".join(each for each in special if '"' not in each)) == structure("x")
