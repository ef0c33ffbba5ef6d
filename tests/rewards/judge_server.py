"""An OpenAI-compatible server on loopback, whose replies a test chooses."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass(frozen=True)
class Raw:
    status: int
    body: str = "{}"
    headers: dict = field(default_factory=dict)


def said(text, finish_reason="stop", **usage):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    return Raw(200, json.dumps({"choices": [choice], "usage": usage}))


@dataclass
class Served:
    url: str = ""
    requests: list = field(default_factory=list)  # bodies, each with its `authorization`
    closing: threading.Event = field(default_factory=threading.Event)

    @property
    def questions(self):
        return [request["messages"][0]["content"] for request in self.requests]

    @property
    def overrides(self):
        return f"dataset.judge.url={self.url}", "dataset.judge.model=wise"


STALL, HANG_UP, TRICKLE = object(), object(), object()


@contextmanager
def serving(reply):
    """`reply(question, earlier)` is told how often the question has been asked before."""
    served = Served()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            earlier = served.questions.count(question := body["messages"][0]["content"])
            served.requests.append(body | {"authorization": self.headers["Authorization"]})
            found = reply(question, earlier) if self.path == "/v1/chat/completions" else Raw(404)
            if found is STALL:
                served.closing.wait()
            elif found is TRICKLE:
                with suppress(ConnectionError):
                    self.send(Raw(200, ""))
                    while not served.closing.wait(0.05):
                        self.wfile.write(b" ")
            elif found is not HANG_UP:
                with suppress(ConnectionError):
                    self.send(found if isinstance(found, Raw) else said(found))

        def send(self, raw):
            self.send_response(raw.status)
            self.send_header("Content-Type", "application/json")
            for name, value in raw.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(raw.body.encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        served.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield served
        finally:
            served.closing.set()
            server.shutdown()
