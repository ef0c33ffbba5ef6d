"""Warms the `openai` package in the fork server, so that no episode's process has to.

Its first request resolves type hints and builds pydantic schemas, which takes most of the time of
a short episode. Nearly every framework calls through it.
"""

import sys
from typing import Any

from rlexp.endpoint.chat_completions import ChatCompletion
from rlexp.endpoint.requests import Choice, Json
from rlexp.endpoint.responses import Response

_FUNCTION = {"name": "tool", "arguments": "{}"}
_TURN = {
    "role": "assistant",
    "content": "Text.",
    "reasoning_content": "Text.",
    "tool_calls": [{"type": "function", "id": "1", "function": _FUNCTION}],
}
_ASKED = {"role": "user", "content": "Text."}


def rehearse() -> None:
    """Makes a request of each API with a client that sends nothing, if the agent uses it."""
    if not (openai := sys.modules.get("openai")):
        return
    if anyio := sys.modules.get("anyio"):  # The async client would import its backend.
        anyio.run(anyio.sleep, 0)
    choices = [Choice("1", _TURN, False, 1, 1)]

    class Silent(openai.OpenAI):  # type: ignore[name-defined]
        def request(self, cast_to: Any, options: Any, **_: Any) -> Any:
            kind = Response if options.url == "/responses" else ChatCompletion
            body = kind.model_construct(tools=options.json_data.get("tools"))
            return cast_to.construct(**body.reply(choices, "model"))

    schema: Json = {"name": "tool", "description": "Text.", "parameters": {}, "strict": True}
    with Silent(api_key="none") as client:
        messages = [_ASKED, _TURN, {"role": "tool", "tool_call_id": "1", "content": "Text."}]
        tools = [{"type": "function", "function": schema}]
        client.chat.completions.create(model="model", messages=messages, tools=tools).to_dict()
        items = [item.to_dict() for item in client.responses.create(model="model").output]
        result = {"type": "function_call_output", "call_id": "1", "output": "Text."}
        settings = {"reasoning": {"effort": "low"}, "text": {"verbosity": "low"}}
        tools = [{"type": "function", **schema}]
        client.responses.create(
            model="model", input=[_ASKED, *items, result], tools=tools, **settings
        )
