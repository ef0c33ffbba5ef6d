"""Asks a judge behind an OpenAI-compatible address to score completions."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import openai
from anyio.from_thread import BlockingPortal, start_blocking_portal

from rlexp.config.schema import JudgeConfig
from rlexp.errors import first_line
from rlexp.redaction import redact
from rlexp.rewards.calling import Submission
from rlexp.rewards.judge_text import Rubric
from rlexp.rewards.scorer import NoScore

_NO_KEY = "none"  # The client wants a key, and a local server takes any.


class Judge:
    kinds: tuple[str, ...] = ("unreadable", "failed")

    def __init__(
        self, config: JudgeConfig, timeout: float, portal: BlockingPortal, *, goes_on: bool
    ) -> None:
        """Unless it `goes_on`, it sends no further request after one that failed."""
        self._config, self._rubric = config, Rubric.of(config)
        self._timeout, self._portal, self._goes_on = timeout, portal, goes_on
        self._key = os.environ.get(config.key_variable, "").strip()
        self.client = openai.AsyncOpenAI(
            base_url=config.url,
            api_key=self._key or _NO_KEY,
            timeout=timeout,
            max_retries=config.retries,  # It backs off on 429 and 5xx, and heeds Retry-After.
        )

    def score(self, batch: Sequence[Submission]) -> list[float | NoScore]:
        questions = [self._rubric.question(each.item, each.text, each.between) for each in batch]
        # Equal completions must not get an advantage over each other from the judge's own noise.
        verdicts = self._portal.call(self._ask_all, list(dict.fromkeys(questions)))
        unasked = NoScore("failed", "was not asked about")
        return [verdicts.get(question, unasked) for question in questions]

    async def _ask_all(self, questions: Sequence[str]) -> dict[str, float | NoScore]:
        waiting, verdicts = iter(questions), dict[str, float | NoScore]()

        async def ask_in_turn() -> None:
            for question in waiting:
                verdict = verdicts[question] = await self._ask(question)
                if isinstance(verdict, NoScore) and verdict.is_fault and not self._goes_on:
                    for task in set(tasks) - {asyncio.current_task()}:
                        task.cancel()
                    return

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(ask_in_turn()) for _ in range(self._config.concurrency)]
        return verdicts

    async def _ask(self, question: str) -> float | NoScore:
        arguments = {"temperature": 0} | (self._config.request_args or {})
        try:
            response = await self.client.chat.completions.with_raw_response.create(
                model=str(self._config.model),
                messages=[{"role": "user", "content": question}],
                extra_body={name: value for name, value in arguments.items() if value is not None},
            )
        except openai.APIError as error:
            return NoScore("failed", self._hidden(f"{self._fault(error)} It failed on"), True)
        try:
            choice = response.http_response.json()["choices"][0]
            reply, is_cut = choice["message"]["content"], choice.get("finish_reason") == "length"
        except (ValueError, LookupError, TypeError):
            cause = f"sent {response.http_response.text!r:.200}, which is no chat completion, for"
            return NoScore("unreadable", self._hidden(cause))
        if is_cut:  # A score in unfinished reasoning is no verdict.
            return NoScore("unreadable", "reached its token limit before it had judged")
        if not isinstance(reply, str) or (value := self._rubric.verdict(reply)) is None:
            within = " from {:g} to {:g}".format(*self._rubric.range) if self._rubric.range else ""
            ending = self._hidden(str(reply))[-200:]
            return NoScore("unreadable", f"gave no score{within} in its reply {ending!r} to")
        return value

    def _fault(self, error: openai.APIError) -> str:
        config, tries = self._config, f"in {self._config.retries + 1} tries"
        if isinstance(error, openai.APITimeoutError):
            limit = f"{self._timeout:g} seconds (dataset.reward_timeout)"
            return f"got no answer from {config.url} within {limit}, {tries}."
        if not isinstance(error, openai.APIStatusError):
            return f"could not reach {config.url} {tries}: {first_line(error.__cause__ or error)}."
        state = "set" if self._key else "not set"
        advice = {
            401: f" Its key is read from {config.key_variable}, which is {state}.",
            404: " Check dataset.judge.model, and that dataset.judge.url ends as in /v1.",
            429: " Lower dataset.judge.concurrency, or raise dataset.judge.retries.",
        }.get(error.status_code, "")
        said = self._hidden(error.response.text)[:300]
        return f"got the status {error.status_code} from {config.url}: {said!r}.{advice}"

    def _hidden(self, text: str) -> str:
        """A server may quote the key, and an error's text is stored in the run folder."""
        return redact(text, [self._key] if self._key else [])


@contextmanager
def open_judge(config: JudgeConfig, timeout: float, *, goes_on: bool) -> Iterator[Judge]:
    """The requests have an event loop in a thread of its own, as a notebook's is running."""
    with start_blocking_portal() as portal:
        judge = Judge(config, timeout, portal, goes_on=goes_on)
        with portal.wrap_async_context_manager(judge.client):
            yield judge
