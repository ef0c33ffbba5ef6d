"""The server. It runs on a thread of its own, and hands each request to its key's `Line`."""

import asyncio
import json
import secrets
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from aiohttp import web

from rlexp.datasets.messages import Conversation
from rlexp.endpoint.chat_completions import ChatCompletion
from rlexp.endpoint.requests import ChatRequest, Choice, Exchange, Json, RequestError
from rlexp.endpoint.responses import Response, response_id
from rlexp.errors import UsageError

T = TypeVar("T")

HOST = "127.0.0.1"
ANY_KEY = ""
MOST_BYTES = 64 * 2**20  # of a request, which repeats all of a conversation's pictures
_MOST_STORED = 1024  # responses of one key that a later one can name
_BACKLOG = 4096  # connections, which all agents of a step may open at once


class Line:
    """The requests that come with one key. `take` and `close` are for other threads."""

    def __init__(self, endpoint: "Endpoint", key: str) -> None:
        self.key, self._endpoint = key, endpoint
        self.stored: dict[str, Conversation] = {}  # by response id
        self._waiting: list[Exchange] = []
        self._changed, self._is_open = asyncio.Event(), True

    def take(self, seconds: float | None) -> "Future[list[Exchange] | None]":
        """Waits so long for requests, and returns those that came. None means that it is closed."""
        return self._endpoint.run(self._take(seconds))

    def close(self) -> None:
        self._endpoint.run(self._close())

    async def ask(self, request: ChatRequest) -> Sequence[Choice]:
        if not self._is_open:
            raise _wrong_key()
        self._waiting.append(exchange := Exchange(request))
        self._changed.set()
        exchange.reply.set_running_or_notify_cancel()  # So a client that leaves cannot cancel it.
        return await asyncio.wrap_future(exchange.reply)

    async def _take(self, seconds: float | None) -> list[Exchange] | None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), seconds)
        if not self._is_open:
            return None
        taken, self._waiting = self._waiting, []
        self._changed.clear()
        return taken

    async def _close(self) -> None:
        self._is_open = False
        self._endpoint.lines.pop(self.key, None)
        while self._waiting:
            self._waiting.pop().reply.set_exception(_wrong_key())
        self._changed.set()


class Endpoint:
    def __init__(self, model: str, port: int = 0) -> None:
        """Listens on loopback. Port 0 takes a free one."""
        self._model, self._loop = model, asyncio.new_event_loop()
        self.lines: dict[str, Line] = {}  # by key
        self._thread = threading.Thread(target=self._loop.run_forever, name="endpoint", daemon=True)
        self._thread.start()
        try:
            self.url = f"http://{HOST}:{self.run(self._listen(port)).result()}/v1"
        except OSError as error:
            self.close()
            raise UsageError(f"Cannot listen on port {port}: {error.strerror}.") from None

    def open(self, key: str | None = None) -> Line:
        """Accepts a key until its line is closed. By default that is a new, random one."""
        line = Line(self, f"sk-{secrets.token_urlsafe(24)}" if key is None else key)
        self.lines[line.key] = line
        return line

    def run(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self) -> None:
        self.run(self._stop()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _listen(self, port: int) -> int:
        app = web.Application(client_max_size=MOST_BYTES, middlewares=[_as_openai_errors])
        app.router.add_post("/v1/chat/completions", self._chat_completion)
        app.router.add_post("/v1/responses", self._response)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._models)
        # A handler is cancelled when its client leaves, so that its reply counts as undelivered.
        self._runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, HOST, port, backlog=_BACKLOG).start()
        return self._runner.addresses[0][1]

    async def _stop(self) -> None:
        await self._runner.cleanup()
        for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    async def _models(self, http: web.Request) -> web.Response:
        self._line(http)
        model = {"id": self._model, "object": "model", "created": 0, "owned_by": "rlexp"}
        return web.json_response(model if http.match_info else {"object": "list", "data": [model]})

    async def _chat_completion(self, http: web.Request) -> web.Response:
        line, body = self._line(http), ChatCompletion.read(await _read(http))
        return self._deliver(body, await line.ask(body.as_request()))

    async def _response(self, http: web.Request) -> web.Response:
        line, body = self._line(http), Response.read(await _read(http))
        conversation = body.conversation(line.stored)
        (choice,) = await line.ask(body.as_request(conversation))
        line.stored[response_id(choice)] = [*conversation, choice.message]
        if len(line.stored) > _MOST_STORED:
            del line.stored[next(iter(line.stored))]
        return self._deliver(body, [choice])

    def _deliver(self, body: ChatCompletion | Response, choices: Sequence[Choice]) -> web.Response:
        """Sends a stream in one piece too, so that no client acts on part of what was sampled."""
        for choice in choices:
            choice.was_delivered = True
        if not body.stream:
            return web.json_response(body.reply(choices, self._model))
        events = "".join(map(_as_event, body.events(choices, self._model)))
        return web.Response(text=events, content_type="text/event-stream")

    def _line(self, http: web.Request) -> Line:
        # A web page can reach loopback, but only under its own host's name or with its origin.
        if http.host.partition(":")[0] not in (HOST, "localhost") or "Origin" in http.headers:
            raise RequestError("Only programs on this machine are served.", status=403)
        key = http.headers.get("Authorization", "").removeprefix("Bearer ")
        if not (line := self.lines.get(key) or self.lines.get(ANY_KEY)):
            raise _wrong_key()
        return line


def _wrong_key() -> RequestError:
    text = (
        "The API key is wrong, or its episode has ended. An agent finds its own in OPENAI_API_KEY."
    )
    return RequestError(text, code="invalid_api_key", status=401)


async def _read(http: web.Request) -> bytes:
    with suppress(web.HTTPRequestEntityTooLarge):
        if (http.content_length or 0) <= MOST_BYTES:
            return await http.read()
    text = f"The request has more than {MOST_BYTES // 2**20} MiB."
    raise RequestError(text, code="request_too_large", status=413)


def _as_event(event: Json | str) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


@web.middleware
async def _as_openai_errors(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        refusal = error
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
        served = "POST /v1/chat/completions, POST /v1/responses and GET /v1/models"
        text = f"{request.method} {request.path:.80} is not served. There are {served}."
        refusal = RequestError(text, status=error.status)
    return web.json_response(refusal.body, status=refusal.status)
