"""The task `lookup`, played by an agent of OpenAI's Agents SDK."""

from collections.abc import Iterator
from typing import Any

from agents import Agent, MaxTurnsExceeded, ModelBehaviorError, Runner, function_tool

from rlexp.datasets.tasks.lookup import lookup

clerk = Agent(name="Clerk", tools=[function_tool(lookup)])


async def solve(prompt: list[Any]) -> str:
    try:
        return (await Runner.run(clerk, list(as_items(prompt)), max_turns=3)).final_output
    except (MaxTurnsExceeded, ModelBehaviorError):
        return ""


def as_items(messages: list[Any]) -> Iterator[Any]:
    """Spells the row's worked example as the Responses API does."""
    for message in messages:
        if message["role"] == "tool":
            result = {"call_id": message["tool_call_id"], "output": message["content"]}
            yield {"type": "function_call_output"} | result
        elif calls := message.get("tool_calls"):
            yield from (
                {"type": "function_call", "call_id": c["id"]} | c["function"] for c in calls
            )
        else:
            yield message
