"""Asks a judge behind an OpenAI-compatible address to score completions."""

import asyncio
import os
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

import openai
from anyio.from_thread import BlockingPortal, start_blocking_portal

from rlexp import console
from rlexp.config.schema import JudgeConfig
from rlexp.datasets.picture_marks import carried, url_part, with_parts
from rlexp.errors import first_line
from rlexp.files.redaction import redact
from rlexp.rewards.calling import Submission
from rlexp.rewards.judge_text import Rubric
from rlexp.rewards.scorer import NoScore

_NO_KEY = "none"  # The client wants a key, and a local server takes any.
_REFUSALS = (400, 413, 422)  # of one text, as too long or by a filter
_PASSING = (408, 409, 429)  # as are all from 500 on
# Seconds. A pause doubles from the first to the longest, unless the server asks for another.
_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_ASKED = 1, 60, 3600
_RETRIES_TO_CONNECT = 2  # An address that has never answered is more likely wrong than busy.
_FEWEST_CUT = 100  # tokens; no server has a smaller context


class Judge:
    kinds: tuple[str, ...] = ("unreadable", "refused", "failed")

    def __init__(
        self, config: JudgeConfig, timeout: float, portal: BlockingPortal, *, goes_on: bool
    ) -> None:
        """Unless it `goes_on`, it sends no further request after one that failed."""
        self._config, self._rubric = config, Rubric.of(config)
        self._timeout, self._portal, self._goes_on = timeout, portal, goes_on
        self._defaults: dict[str, Any] = {"temperature": 0}
        self._has_answered, self._warnings = False, console.Warnings()
        is_openai = _is_openai(str(config.url))
        self._key_variable = config.key_variable or ("OPENAI_API_KEY" if is_openai else "")
        self._key = os.environ.get(self._key_variable, "").strip()
        self.client = openai.AsyncOpenAI(
            base_url=config.url, api_key=self._key or _NO_KEY, timeout=None, max_retries=0
        )
        if not is_openai:  # The client has read these from the environment.
            self.client.organization = self.client.project = self.client.admin_api_key = None

    def score(self, batch: Sequence[Submission]) -> list[float | NoScore]:
        questions = [self._rubric.question(each.item, each.graded, each.between) for each in batch]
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
        try:
            response = await self._post_patiently(question)
            if await self._was_cut(question, response):
                return NoScore("refused", "has too short a context, and read only a part of")
        except (openai.APIError, TimeoutError) as error:
            cause = self._hidden(f"{self._fault(error)} It failed on")
            is_refusal = getattr(error, "status_code", None) in _REFUSALS
            return NoScore("refused", cause) if is_refusal else NoScore("failed", cause, True)
        try:
            choice = response.json()["choices"][0]
            reply, is_cut = choice["message"]["content"], choice.get("finish_reason") == "length"
        except (ValueError, LookupError, TypeError):
            cause = f"sent {response.text!r:.200}, which is no chat completion, for"
            return NoScore("unreadable", self._hidden(cause))
        if is_cut:  # A score in unfinished reasoning is no verdict.
            return NoScore("unreadable", "reached its token limit before it had judged")
        if not isinstance(reply, str) or (value := self._rubric.verdict(reply)) is None:
            within = " from {:g} to {:g}".format(*self._rubric.range) if self._rubric.range else ""
            ending = self._hidden(str(reply))[-200:]
            return NoScore("unreadable", f"gave no score{within} in its reply {ending!r} to")
        return value

    async def _post_patiently(self, question: str) -> Any:
        """Tries again after a fault that may pass, with longer and longer pauses."""
        for retry in range(self._config.retries):
            try:
                return await self._post(question)
            except openai.APIStatusError as error:
                if error.status_code < 500 and error.status_code not in _PASSING:
                    raise
                pause = _pause_asked(error.response.headers)
            except (openai.APIConnectionError, TimeoutError):
                if retry >= _RETRIES_TO_CONNECT and not self._has_answered:
                    raise
                pause = None
            if pause is None:
                pause = min(_FIRST_PAUSE * 2**retry, _LONGEST_PAUSE) * random.uniform(0.75, 1)
            if pause > 10:
                self._warnings.once(f"The judge is busy or away. Waiting {pause:.0f} s.", "pause")
            await asyncio.sleep(pause)
        return await self._post(question)

    async def _post(self, question: str) -> Any:
        """Makes one request. Its time limit is on the whole, as a server may trickle bytes."""
        asked = {"role": "user", "content": question}
        messages: Any = with_parts([asked], carried([question]), url_part)
        own = self._config.request_args or {}
        arguments = self._defaults | own
        try:
            async with asyncio.timeout(self._timeout):
                response = await self.client.chat.completions.with_raw_response.create(
                    model=str(self._config.model),
                    messages=messages,
                    extra_body={k: value for k, value in arguments.items() if value is not None},
                )
        except openai.APIStatusError as error:
            is_ours = "temperature" in arguments.keys() - own.keys()
            if not (is_ours and error.status_code == 400 and "temperature" in error.response.text):
                raise
            self._defaults = {}  # Reasoning models take no temperature.
            return await self._post(question)
        self._has_answered = True
        return response.http_response

    async def _was_cut(self, question: str, response: Any) -> bool:
        """Says whether the server cut the question to its context without a word, as Ollama does.

        Its count of tokens is suspect below the count of words, or at a power of two. It was cut
        if a longer question then counts the same.
        """
        count = _prompt_tokens(response)
        is_round = count > 1000 and (count + 8) % 2 ** ((count + 8).bit_length() - 1) <= 16
        if count < _FEWEST_CUT or not (is_round or count < len(question.split())):
            return False
        return 0 < _prompt_tokens(await self._post_patiently(question + " ." * 32)) <= count

    def _fault(self, error: Exception) -> str:
        config = self._config
        if isinstance(error, TimeoutError):
            limit = f"{self._timeout:g} seconds (dataset.reward_timeout)"
            return f"got no answer from {config.url} within {limit}."
        if not isinstance(error, openai.APIStatusError):
            return f"could not reach {config.url}: {first_line(error.__cause__ or error)}."
        about_key = " It was sent no key. dataset.judge.key_variable names a variable that has one."
        if self._key_variable:
            state = "set" if self._key else "not set"
            about_key = f" Its key is read from {self._key_variable}, which is {state}."
        advice = {
            401: about_key,
            404: " Check dataset.judge.model, and that dataset.judge.url ends as in /v1.",
            429: " Lower dataset.judge.concurrency, or raise dataset.judge.retries.",
        }.get(error.status_code, "")
        said = self._hidden(error.response.text)[:300]
        return f"got the status {error.status_code} from {config.url}: {said!r}.{advice}"

    def _hidden(self, text: str) -> str:
        """Redacts a server's text, which may quote the key and is stored in the run folder."""
        return redact(text, [self._key] if self._key else [])


def _is_openai(url: str) -> bool:
    address = urlsplit(url)
    return address.scheme == "https" and f".{address.hostname}".endswith(".api.openai.com")


def _pause_asked(headers: Mapping[str, str]) -> float | None:
    """Reads Retry-After, which holds seconds or a date, or OpenAI's form in milliseconds."""
    text, seconds = headers.get("retry-after", ""), None
    with suppress(ValueError, TypeError):
        seconds = (parsedate_to_datetime(text) - datetime.now(UTC)).total_seconds()
    with suppress(ValueError):
        seconds = float(text)
    with suppress(KeyError, ValueError):
        seconds = float(headers["retry-after-ms"]) / 1000
    return min(seconds, _LONGEST_ASKED) if seconds and seconds > 0 else None


def _prompt_tokens(response: Any) -> int:
    with suppress(ValueError, LookupError, TypeError):
        return int(response.json()["usage"]["prompt_tokens"])
    return 0


@contextmanager
def open_judge(config: JudgeConfig, timeout: float, *, goes_on: bool) -> Iterator[Judge]:
    """Opens a judge, with an event loop on a thread of its own, as a notebook's is running."""
    with start_blocking_portal() as portal:
        judge = Judge(config, timeout, portal, goes_on=goes_on)
        with portal.wrap_async_context_manager(judge.client):
            yield judge
