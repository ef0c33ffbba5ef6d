"""Plays one episode with the user's agent: a process, a key to the endpoint, and its calls."""

from __future__ import annotations

import math
import resource
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from rlexp import console
from rlexp.agents.calls import Call, Responder, Rules
from rlexp.agents.contexts import as_contexts
from rlexp.agents.crowd import Crowd
from rlexp.agents.host import AgentHost, Outcome
from rlexp.agents.messages import in_openai_form
from rlexp.agents.rehearsal import rehearse
from rlexp.chat.encoding import Reader
from rlexp.config.schema import Config
from rlexp.datasets.items import Item
from rlexp.datasets.picture_marks import url_part, with_parts
from rlexp.endpoint.requests import ChatRequest
from rlexp.episodes.player import AgentRun, Episode
from rlexp.episodes.sampler import Sampler, result_of
from rlexp.episodes.spec import EnvironmentSpec
from rlexp.episodes.trajectory import Trajectory
from rlexp.errors import UsageError
from rlexp.rewards.final_state import FinalState
from rlexp.types import FORKS, Key, Sampling
from rlexp.usercode.forks import ForkServer
from rlexp.usercode.processes import ProcessLostError, UserProcess

if TYPE_CHECKING:
    from rlexp.endpoint.server import Line

MOST_CALLS = 100  # in an episode, where environment.max_turns does not say
_OPEN_FILES = 65536
_HOPELESS = 5  # rollouts after which an agent that has never ended an episode well is given up


class AgentPlayer:
    def __init__(
        self, spec: EnvironmentSpec, reader: Reader, config: Config, *, shares_cores: bool
    ) -> None:
        """`shares_cores` says whether the generator computes where the agents do."""
        from rlexp.endpoint.server import Endpoint  # aiohttp is slow to import.

        assert spec.agent is not None
        self._spec, self._name, self._reader = spec, spec.agent.name, reader
        self._most_calls, self.at_once = config.environment.max_turns or MOST_CALLS, spec.workers
        files, allowed = resource.getrlimit(resource.RLIMIT_NOFILE)  # Each call is a connection.
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(files, _OPEN_FILES), allowed), allowed))
        self._server = ForkServer(partial(AgentHost, spec.agent), "environment")
        self._server.warm_up(rehearse)
        self._threads, self._endpoint = (
            ThreadPoolExecutor(spec.workers),
            Endpoint(config.model.name),
        )
        self._warnings, self._overruled = console.Warnings(), set[str]()
        self._imported: dict[str, None] = {}
        self._rollouts, self._has_worked, self._last_fault = 0, False, ""
        self._crowd, self._shares_cores = Crowd(), shares_cores

    async def play(self, item: Item, sampling: Sampling, sampler: Sampler) -> Episode:
        sampler.give_way(lambda: self._shares_cores and self._crowd.is_busy())
        process = await result_of(self._threads.submit(self._server.fork))
        (on_reply := partial(self._crowd.note, process.pid))()
        overrule = partial(self._overrule, sampling)
        rules = Rules(self._reader, item.prompt, overrule, self._most_calls, self._warnings)
        line, responder = self._endpoint.open(), Responder(rules, sampler, on_reply)
        # A group's agents draw the same random numbers, as a task may come from those.
        running = self._threads.submit(self._run, process, line, item, sampler.key[:-1])
        if has_hung := await self._answer(line, responder):
            process.kill()
        outcome = await result_of(running)
        await responder.finish()
        self._crowd.forget(process.pid)
        if has_hung:
            late = f"made no new call for {self._spec.timeout:g} seconds (environment.timeout)"
            outcome = Outcome(fault=late, kind="hung")
        return self._episode(item, responder, outcome)

    def set_aside(self) -> Callable[[], object]:
        """Ends a rollout. Later ones' processes start with the libraries that these loaded."""
        self._rollouts += 1
        if self._rollouts >= _HOPELESS and not self._has_worked:
            raise UsageError(
                f"The agent {self._name} has failed in every episode of {self._rollouts} batches, "
                f"so there is nothing to learn from. The last time, it {self._last_fault}"
            )
        self._server.preload(list(self._imported))
        return lambda: None

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._server.close()
        self._threads.shutdown()
        self._endpoint.close()

    def _run(self, process: UserProcess[AgentHost], line: Line, item: Item, key: Key) -> Outcome:
        address = {"base_url": self._endpoint.url, "api_key": line.key}
        try:
            return process.ask(math.inf, AgentHost.run, _arguments(item) | address, key)
        except ProcessLostError as error:
            return Outcome(fault=str(error), kind="lost")
        except UsageError as error:
            raise item.row.error(str(error)) from None
        finally:
            line.close()
            process.kill()

    async def _answer(self, line: Line, responder: Responder) -> bool:
        """Answers requests until the agent has ended, or returns True if it has been idle too long.

        The time that it waits for the model is not its own.
        """
        timeout = self._spec.timeout
        while True:
            since = responder.idle_since
            left = max(since + timeout - time.monotonic(), 0) if since else timeout
            if (exchanges := await result_of(line.take(left))) is None:
                return False
            responder.accept(exchanges)
            if since and since == responder.idle_since and not (exchanges and left):
                return True

    def _overrule(self, sampling: Sampling, request: ChatRequest) -> Sampling:
        limit, own = sampling.max_new_tokens, vars(sampling.distribution)
        other = {name: value for name, value in request.settings.items() if value != own.get(name)}
        if (asked := request.max_tokens or limit) > limit:
            other["max_tokens"] = asked
        if new := [f"{name}={other[name]}" for name in other if name not in self._overruled]:
            self._overruled |= other.keys()
            console.warn(
                f"The agent asks for {', '.join(new)}. The run's own settings overrule that: "
                "sampling.*, eval.temperature and dataset.chat_template_kwargs."
            )
        return replace(sampling, max_new_tokens=min(asked, limit))

    def _episode(self, item: Item, responder: Responder, outcome: Outcome) -> Episode:
        self._imported |= dict.fromkeys(outcome.imported)
        calls = [call for call in responder.finished if call.choice.was_delivered]
        if not (calls or outcome.fault):
            outcome = Outcome(fault="never called the model at base_url", kind="silent")
        truncated = responder.ran_out or any(call.ran_out for call in calls)
        contexts = as_contexts(calls, truncated=truncated)
        self._report(item, outcome, calls, [each.fork for each in contexts[1:]])
        returned, agent = outcome.returned, AgentRun(contexts, outcome.fault)
        state = FinalState(self._name, is_agents=True, is_lost=bool(outcome.fault and calls))
        if calls:
            last = next(c for c in contexts if calls[-1].completion in c.trajectory.turns)
            answer = returned if isinstance(returned, str) else last.messages[-1]["content"]
            agent = replace(agent, last=last, answer=answer, is_returned=isinstance(returned, str))
        if isinstance(returned, float):
            state = replace(state, reward=returned)
        elif not outcome.fault:
            state = replace(state, wants_grading=True)
        return Episode(
            item.prompt,
            Trajectory(),
            tool_calls=sum(len(call.reading.calls) + call.bad_calls for call in calls),
            tool_errors=sum(call.bad_calls for call in calls),
            final_state=state,
            agent=agent,
        )

    def _report(self, item: Item, outcome: Outcome, calls: list[Call], forks: list[str]) -> None:
        self._has_worked |= not outcome.fault
        if outcome.fault:
            self._last_fault = f"{outcome.fault}, in an episode of {item.row.place}."
            if any(call.ran_out for call in calls):  # Frameworks raise on that.
                self._last_fault += " A reply had been cut off: see sampling.max_new_tokens."
            fate = "gets the lowest reward of its batch" if calls else "has no reward"
            self._warnings.once(
                f"The agent {self._name} {self._last_fault} Such an episode {fate}, and "
                "train/agent_faults counts it.",
                outcome.kind,
            )
        for fork in forks:
            self._warnings.once(
                f"An episode has a further context, as {FORKS[fork]} ({item.row.place}). Each "
                f"context is trained on, and train/forks/{fork} counts these.",
                fork,
            )


def _arguments(item: Item) -> dict[str, Any]:
    prompt = item.prompt
    is_text = len(prompt.messages) == 1 and not (prompt.conversational and prompt.question)
    messages = with_parts(in_openai_form(prompt.messages), prompt.pictures, url_part)
    given = prompt.question if is_text and not prompt.pictures else messages
    return {"answer": item.answer} | item.row.columns | {"prompt": given}
