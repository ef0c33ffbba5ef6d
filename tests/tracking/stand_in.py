"""A stand-in for wandb's service on loopback, with as much of it as the real client needs."""

import gzip
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Service(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.runs, self.histories, self.requests = {}, {}, 0
        self.commands = []  # for an agent, one for each of its heartbeats
        self.sweep, self.takes_history = {}, True

    @property
    def environment(self):
        return {
            "WANDB_BASE_URL": f"http://127.0.0.1:{self.server_port}",
            "WANDB_API_KEY": "0" * 40,
            "WANDB_ERROR_REPORTING": "false",
            # The client would otherwise ask whether this is a cloud machine.
            "WANDB_X_DISABLE_STATS": "true",
            "WANDB_X_DISABLE_MACHINE_INFO": "true",
        }

    def history(self, run):
        return [json.loads(line) for line in self.histories.get(run, [])]

    def answer(self, query, variables):
        name = variables.get("name")
        project = {"name": variables.get("project") or "rlexp", "entity": {"name": "team"}}
        if "upsertBucket" in query:
            name = name or variables["id"]
            run = self.runs.setdefault(name, {})
            run |= {key: value for key, value in variables.items() if value is not None}
            bucket = {"id": name, "name": name, "displayName": run.get("displayName")}
            return {"upsertBucket": {"bucket": bucket | {"project": project}, "inserted": True}}
        if "historyLineCount" in query:
            return {"model": {"id": "p", **project, "bucket": self._resumable(name)}}
        if "sweep(" in query:
            sweep = {"id": "s", "name": "search", "state": "RUNNING", "runs": {"edges": []}}
            return {"project": {"sweep": sweep | {"config": json.dumps(self.sweep)}}}
        if "createAgent" in query:
            return {"createAgent": {"agent": {"id": "agent"}}}
        if "agentHeartbeat" in query:
            commands, self.commands = self.commands[:1], self.commands[1:]
            return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        return {"viewer": {"id": "v", "entity": "team", "username": "team", "flags": "{}"}}

    def _resumable(self, name):
        if name not in self.runs:
            return None
        lines = self.histories.get(name, [])
        counts = {"historyLineCount": len(lines), "eventsLineCount": 0, "logLineCount": 0}
        tails = {"historyTail": json.dumps(lines[-1:]), "eventsTail": "[]", "summaryMetrics": "{}"}
        return (
            {"id": name, "name": name, "config": "{}", "wandbConfig": '{"t": 1}'} | counts | tails
        )

    def take_lines(self, run, files):
        """Lines replace those from their offset on, which is how history gets overwritten."""
        if chunk := files.get("wandb-history.jsonl"):
            lines = self.histories.setdefault(run, [])
            lines[chunk["offset"] : chunk["offset"] + len(chunk["content"])] = chunk["content"]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        service, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        service.requests += 1
        asked = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
        status, answer = 200, {}
        if stream := re.search("([^/]+)/file_stream", self.path):
            if service.takes_history:
                service.take_lines(stream[1], asked.get("files") or {})
            else:
                status = 503
        else:
            answer = {"data": service.answer(asked["query"], asked.get("variables") or {})}
        data = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with Service() as service:
        threading.Thread(target=service.serve_forever, daemon=True).start()
        try:
            yield service
        finally:
            service.shutdown()
