"""Agents written as their frameworks' docs show, each in its processes, with a scripted model."""

import pytest

from tests.agents.stage import FIXTURES, agent_stage

CALL = '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'


def counting(prompt):
    """Adds one to 70 and then to the result, and answers."""
    turns = prompt.count("<|im_start|>assistant") - 1
    assert turns == 0 or str(70 + turns) in prompt.rpartition("<|im_start|>user")[2]
    is_forced = prompt.endswith('{"name": "')
    if "<code>" in prompt:
        code = f"print(add(a={70 + turns}))" if turns < 2 else "final_answer('It is 72.')"
        return f"Thought: Go.\n<code>\n{code}\n</code> and more"
    if turns < 2:
        call = CALL % ("add", f'{{"a":{70 + turns}}}')
        return call.partition('{"name": "')[2] if is_forced else f"<think>Hm.</think>{call}"
    answer = CALL % ("final_answer", '{"answer": "It is 72."}')
    return answer.partition('{"name": "')[2] if is_forced else "It is 72."


@pytest.mark.slow
@pytest.mark.parametrize(
    "agent",
    [
        "on_openai.py:plain",
        "on_openai.py:streaming",
        "on_agents_sdk.py:plain",
        "on_agents_sdk.py:streaming",
        "on_pydantic_ai.py:plain",
        "on_pydantic_ai.py:chat",
        "on_smolagents.py:calling",
        "on_smolagents.py:coding",
    ],
)
def test_a_loop_of_three_calls_needs_no_change(agent, monkeypatch):
    """Some make their client as they are imported. None may use a proxy, or send a trace."""
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:0")
    with agent_stage(FIXTURES / "frameworks" / agent) as play:
        episodes = [*play(counting, {}, {}), *play(counting)]
    for episode in episodes:
        assert (episode.agent.fault, episode.agent.answer) == ("", "It is 72.")
        contexts = [(len(each.trajectory.calls), each.fork) for each in episode.agent.contexts]
        # smolagents writes each reply anew, with a description of its calls in prose.
        assert contexts == ([(1, ""), *[(1, "reply")] * 2] if "smol" in agent else [(3, "")])
