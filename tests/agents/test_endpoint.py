"""The two APIs as OpenAI's client sees them: replies, streams, limits and refusals."""

import json
import socket
from contextlib import closing

import openai
import psutil
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response

from rlexp.endpoint.server import MOST_BYTES, Endpoint
from rlexp.errors import UsageError
from tests.agents.stage import ADD, ASKED, TOOLS, converse, in_turn, reader_of

CALL = '<tool_call>\n{"name": "add", "arguments": {"a": "1"}}\n</tool_call>'
TURN = f"<think>\nHm.\n</think>\n\nSo: é{CALL}{CALL.replace('1', '2')}"
FLAT = [{"type": "function", **ADD}]


def test_a_chat_completion_is_valid_and_its_stream_adds_up_to_it():
    def talk(client):
        asked = {"model": "any", "messages": ASKED, "tools": TOOLS}
        whole, usage = client.chat.completions.create(**asked), {"include_usage": True}
        chunks = list(client.chat.completions.create(**asked, stream=True, stream_options=usage))
        with client.chat.completions.stream(model="any", messages=ASKED, max_tokens=3) as stream:
            cut = [event.chunk for event in stream if event.type == "chunk"]
        return whole, chunks, cut, [model.id for model in client.models.list()]

    found = converse(lambda _: TURN, talk)
    whole, chunks, cut, models = found.result
    (choice,) = ChatCompletion.model_validate(whole.to_dict()).choices
    arguments = [json.loads(call.function.arguments) for call in choice.message.tool_calls]
    assert (choice.message.content, choice.message.reasoning_content) == ("So: é", "Hm.")
    assert (arguments, choice.finish_reason) == ([{"a": 1}, {"a": 2}], "tool_calls")
    sampled = len(found.calls[0].completion.ids)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
        len(found.turns[0].prompt),
        sampled,
    )
    *parts, last = (ChatCompletionChunk.model_validate(each.to_dict()) for each in chunks)
    deltas = [each.choices[0].delta for each in parts]
    assert "".join(each.content or "" for each in deltas) == "So: é" and last.usage == whole.usage
    calls = [(c.id, c.function.arguments) for each in deltas for c in each.tool_calls or ()]
    assert calls == [(call.id, call.function.arguments) for call in choice.message.tool_calls]
    assert (cut[-1].choices[0].finish_reason, models) == ("length", ["the-model"])


def test_a_response_is_valid_streams_and_can_be_named_by_the_next():
    def talk(client):
        asked = {"model": "any", "instructions": "Be brief.", "tools": FLAT}
        with client.responses.stream(**asked, input="Add.") as stream:
            events, first = list(stream), stream.get_final_response()
        calls = [each.call_id for each in first.output if each.type == "function_call"]
        results = [{"type": "function_call_output", "call_id": c, "output": "3"} for c in calls]
        named = client.responses.create(**asked, input=results, previous_response_id=first.id)
        items = [*ASKED, *client.responses.create(**asked, input=ASKED).output, *results]
        listed = client.responses.create(**asked, input=items)
        cut = client.responses.create(model="any", input="Go.", max_output_tokens=2)
        return events, named, listed, cut

    found = converse(in_turn(TURN, "Six.", "Going."), talk)
    events, named, listed, cut = found.result
    kinds = [each.type for each in events[-1].response.output]
    assert kinds == ["reasoning", "message", "function_call", "function_call"]
    assert [e.delta for e in events if e.type == "response.output_text.delta"] == ["So: é"]
    assert Response.model_validate(named.to_dict()).output_text == listed.output_text == "Six."
    assert (cut.output_text, cut.incomplete_details.reason) == ("Go", "max_output_tokens")
    assert sorted(len(each.trajectory.calls) for each in found.contexts) == [1, 2]


def test_choices_of_tools_and_of_replies_are_honoured():
    def talk(client):
        def create(**options):
            return client.chat.completions.create(model="", messages=ASKED, tools=TOOLS, **options)

        ways = {"tool_choice": "none"}, {"parallel_tool_calls": False}, {"n": 3}, {"seed": 1}
        return [create(**way).choices for way in ways]

    found = converse(in_turn(*[TURN] * 5, "<tool_call>{oops</tool_call>"), talk)
    (none,), (single,), three, (malformed,) = found.result
    assert not none.message.tool_calls and len(single.message.tool_calls) == 1
    assert len({each.message.tool_calls[0].id for each in three}) == 3
    assert "{oops" in malformed.message.content and malformed.finish_reason == "stop"
    assert len({turn.key for turn in found.turns}) == len(found.calls) == 6


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
BAD_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": "{"}}]}
BAD_TOOL = {"type": "function", "function": ADD | {"parameters": {"properties": []}}}
REFUSED_CHATS = {
    "response_format": {"response_format": {"type": "json_object"}},
    "logprobs": {"logprobs": True},
    "logit_bias": {"logit_bias": {"1": 5}},
    "audio": {"audio": {"voice": "x"}},
    "n": {"n": 0},
    "max_tokens": {"max_tokens": -1},
    "stop": {"stop": ""},
    "tool_choice": {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}},
    "tools[0].type": {"tools": [{"type": "custom"}]},
    "tools[0].parameters.properties": {"tools": [BAD_TOOL]},
    "messages[0].content[0]": {"messages": [{"role": "user", "content": [IMAGE]}]},
    "messages[0].role": {"messages": [{"role": "boss", "content": "Hi"}]},
    "messages": {"messages": [*ASKED, BAD_CALL], "tools": TOOLS},
    "chat_template_kwargs.chat_template": {"chat_template_kwargs": {"chat_template": "x"}},
}
REFUSED_RESPONSES = {
    "text.format": {"text": {"format": {"type": "json_schema"}}},
    "previous_response_id": {"previous_response_id": "resp_1"},
    "conversation": {"conversation": "conv_1"},
    "background": {"background": True},
    "truncation": {"truncation": "auto"},
    "tools[0].type": {"tools": [{"type": "web_search"}]},
    "input[0].type": {"input": [{"type": "item_reference", "id": "1"}]},
    "input": {"input": []},
}


def refusal(client, path, body):
    with pytest.raises(openai.APIStatusError) as caught:
        client.post(
            path, cast_to=object, **{"content" if isinstance(body, bytes) else "body": body}
        )
    return caught.value


def test_what_cannot_be_honoured_is_named_in_a_400():
    def talk(client):
        chats = ({"messages": ASKED} | each for each in REFUSED_CHATS.values())
        others = ({"input": "Add."} | each for each in REFUSED_RESPONSES.values())
        return [refusal(client, "/chat/completions", body) for body in chats] + [
            refusal(client, "/responses", body) for body in others
        ]

    found = converse(None, talk)
    assert [each.param for each in found.result] == [*REFUSED_CHATS, *REFUSED_RESPONSES]
    assert {(e.status_code, e.type) for e in found.result} == {(400, "invalid_request_error")}


def test_limits_are_kept_and_the_last_reply_fills_the_context():
    def asking(text):
        return {"messages": [{"role": "user", "content": text}]}

    def talk(client):
        texts = "x" * 100, "x" * 20_000, "x" * MOST_BYTES
        bodies = *map(asking, texts), b"{", b"[" * 5000
        errors = [refusal(client, "/chat/completions", body) for body in bodies]
        errors.append(refusal(client, "/embeddings", {}))
        replies = [client.chat.completions.create(model="", **asking(text)) for text in "aab"]
        return replies[0], [*errors, refusal(client, "/chat/completions", asking("c"))]

    reply, errors = converse(lambda _: "y" * 200, talk, reader_of("qwen3", 100), 2).result
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (100, "length")
    assert [(each.status_code, each.code) for each in errors] == [
        *[(400, "context_length_exceeded")] * 2,
        (413, "request_too_large"),
        *[(400, None)] * 2,
        (404, None),
        (400, "too_many_calls"),
    ]


def test_it_listens_on_loopback_and_takes_only_an_open_lines_key():
    with closing(Endpoint("model")) as endpoint:
        port, (line, other) = int(endpoint.url.split(":")[2][:-3]), (endpoint.open() for _ in "ab")
        listening = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
        assert [each.ip for each in listening if each.port == port] == ["127.0.0.1"]
        client = openai.OpenAI(base_url=endpoint.url, api_key=line.key, max_retries=0)
        assert client.models.retrieve("any/name").id == "model" and line.key != other.key
        for headers in ({"Host": "example.test"}, {"Origin": "http://example.test"}):
            with pytest.raises(openai.PermissionDeniedError):
                client.models.list(extra_headers=headers)
        line.close()
        assert line.take(None).result() is None
        for key in (line.key, "EMPTY"):
            with pytest.raises(openai.AuthenticationError):
                client.copy(api_key=key).models.list()
        with pytest.raises(UsageError, match=f"Cannot listen on port {port}"):
            Endpoint("model", port)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
