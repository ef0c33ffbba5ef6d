"""The task `lookup`, played by an agent on OpenAI's client."""

import json
from typing import Any

import openai

from rlexp.datasets.tasks.lookup import lookup

ITEM = {"type": "string", "description": "Its colour and name."}
FUNCTION = {
    "name": "lookup",
    "description": "Finds the shelf that an item is on.",
    "parameters": {"type": "object", "properties": {"item": ITEM}, "required": ["item"]},
    "return": {"type": "integer"},
}
TOOLS, TURNS = [{"type": "function", "function": FUNCTION}], 3


def solve(prompt: list[Any]) -> str:
    client, messages = openai.OpenAI(), list(prompt)
    for _ in range(TURNS):
        reply = client.chat.completions.create(model="any", messages=messages, tools=TOOLS)
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            try:
                result = lookup(**json.loads(call.function.arguments))
            except (TypeError, ValueError) as error:
                result = {"error": str(error)}
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
    return ""
