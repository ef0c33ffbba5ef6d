"""Runs a sweep's jobs side by side, each in a process of its own (`cluster.parallel_jobs`)."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import cloudpickle

from rlexp import console
from rlexp.errors import RunError
from rlexp.process.signals import handling, heeded_signals, stops_blocked
from rlexp.process.streams import reader_left
from rlexp.sweeps.jobs import Member
from rlexp.tracking.folder import read_status

if TYPE_CHECKING:
    from rlexp.run.leftovers import Leftovers
    from rlexp.sweeps.sharing import Allotment, Demand

_POLL_SECONDS = 0.05
_LONGEST_TAG = 40


@dataclass(frozen=True)
class _Waiting:
    member: Member
    demand: Demand
    environment: Mapping[str, str]  # Hydra may set variables and a directory for each job.
    cwd: Path


class Pool:
    """Takes jobs in the order of the sweep. One at a time, it runs each as it is added."""

    def __init__(self, parallel_jobs: int | str) -> None:
        self._wanted, self._waiting = parallel_jobs, deque[_Waiting]()
        self._running: list[_Process] = []
        self._stopping = False
        self._leftovers: Leftovers | None = None

    def close(self) -> None:
        if self._leftovers:
            self._leftovers.ranks.close()

    def add(self, member: Member) -> None:
        if self._wanted == 1:
            from rlexp.run.leftovers import Leftovers

            self._leftovers = self._leftovers or Leftovers()
            member.run(self._leftovers)
            return
        from rlexp.sweeps.sharing import Demand

        with member.recording_failure():
            run = member.plan()
            member = replace(member, planned=member.planned or (lambda: run))
            self._waiting.append(_Waiting(member, Demand.of(run.plan), {**os.environ}, Path.cwd()))

    def drain(self) -> None:
        """Runs the waiting jobs. After a stop signal it starts no more, and lets the rest save."""
        if not self._waiting:
            return
        from rlexp.plan.hardware import find_nodes
        from rlexp.sweeps.sharing import Allocator

        nodes = find_nodes(self._waiting[0].member.job.config)
        allocator = Allocator(nodes, self._wanted, [each.demand for each in self._waiting])
        self._announce(allocator.at_a_time, allocator.threads)
        with handling(heeded_signals(), self._stop):
            while self._running or (self._waiting and not self._stopping):
                if self._waiting and not self._stopping:
                    taken = [process.share for process in self._running]
                    if share := allocator.share(self._waiting[0].demand, taken):
                        self._start(self._waiting.popleft(), share)
                time.sleep(_POLL_SECONDS)
                self._running = [process for process in self._running if not process.reap()]
                if reader_left() and not self._stopping:
                    self._stop(signal.SIGINT)
        if self._stopping:
            raise KeyboardInterrupt

    def _announce(self, at_a_time: int, threads: int) -> None:
        placement, count = self._waiting[0].demand.placement, len(self._waiting)
        cores = f", each with {threads} thread{'s' * (threads > 1)}"
        on_cores = placement.device == "cpu" and not placement.address
        console.say(f"\nJobs run {at_a_time} at a time{cores if on_cores else ''}.")
        if isinstance(self._wanted, int) and at_a_time < min(self._wanted, count):
            console.warn(f"The devices or the memory hold no {self._wanted} of these jobs at once.")

    def _start(self, waiting: _Waiting, share: Allotment) -> None:
        console.say(waiting.member.title)
        with waiting.member.recording_failure(), stops_blocked():
            self._running.append(process := _Process(waiting, share))
            if self._stopping:  # The signal came while it started.
                process.send(signal.SIGINT)

    def _stop(self, number: int, _: Any = None) -> None:
        self._stopping = True
        for process in self._running:
            process.send(number)


class _Process:
    def __init__(self, waiting: _Waiting, share: Allotment) -> None:
        self._member, self.share = waiting.member, share
        run = self._member.plan()
        run.plan = replace(run.plan, placement=share.placement)
        with tempfile.TemporaryFile() as file:
            cloudpickle.dump(sys.path, file)
            cloudpickle.dump(replace(self._member, planned=lambda: run), file)
            file.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-uP", "-m", "rlexp.sweeps.pooled_job", str(file.fileno())],
                stdin=subprocess.PIPE,  # It closes when this process ends, however that happens.
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[file.fileno()],
                cwd=waiting.cwd,
                env={**waiting.environment, **share.environment, "PYTHONIOENCODING": "utf-8"},
                start_new_session=True,  # Ctrl-C then reaches it once, through us.
            )
        pipes = ((self._process.stdout, console.say), (self._process.stderr, console.say_aside))
        self._relays = [threading.Thread(target=self._relay, args=p, daemon=True) for p in pipes]
        for relay in self._relays:
            relay.start()

    def send(self, number: int) -> None:
        self._process.send_signal(number)

    def reap(self) -> bool:
        """Says whether the job has ended, and records a death that it could not record itself."""
        if (code := self._process.poll()) is None:
            return False
        assert self._process.stdin is not None
        self._process.stdin.close()
        for relay in self._relays:
            relay.join(5)  # A process that the job has left behind may hold the pipe open.
        state = read_status(self._member.job.folder).get("state", "running")
        if code and state == "running":
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            hint = " It may have run out of memory." if code == -signal.SIGKILL else ""
            with self._member.recording_failure():
                raise RunError(f"The process of {self._member.job.name} died ({cause}).{hint}")
        return True

    def _relay(self, pipe: IO[bytes], write: Callable[[str], None]) -> None:
        tag = console.shortened(self._member.job.name, _LONGEST_TAG)
        with pipe:
            for line in pipe:
                if text := line.decode(errors="backslashreplace").rstrip():
                    write(f"[{tag}] {text}")
