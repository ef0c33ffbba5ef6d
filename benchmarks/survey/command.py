"""Times each feature in a fresh process, on an input and on ten times that."""

import argparse
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import requests

from benchmarks.survey.features import FEATURES, Command
from benchmarks.survey.inputs import Inputs
from rlexp import console
from rlexp.console import exit_on_error
from rlexp.errors import RunError
from rlexp.modeling.source import silence_libraries

_CLIENTS = 16


def measure(command: Command, folder: Path) -> tuple[float, int]:
    """Returns the seconds, and the most bytes that the process and its children held together."""
    start, peaks, ended = time.perf_counter(), [0], threading.Event()
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with psutil.Popen(command.words, cwd=folder, text=True, **output) as process:

        def watch() -> None:
            while not ended.wait(0.25):
                with suppress(psutil.Error):
                    family = process, *process.children(recursive=True)
                    peaks.append(sum(m.rss - m.shared for m in (p.memory_info() for p in family)))

        threading.Thread(target=watch, daemon=True).start()
        lines, is_reached = [], False
        for line in process.stdout:
            lines.append(line)
            if is_reached := bool(command.until and command.until in line):
                _ask(line, command.requests)
                break
        failed = not is_reached and process.wait()
        seconds = time.perf_counter() - start
        ended.set()
        if is_reached:
            process.send_signal(signal.SIGINT)
            process.communicate()
    if failed:
        raise RunError("".join(lines[-5:]))
    return seconds, max(peaks)


def _ask(announcement: str, count: int) -> None:
    def ask(number: int) -> None:
        (address,) = re.findall(r"http://[\d.:]+", announcement)[:1]
        messages = [{"role": "user", "content": f"What is {number} + 1?"}]
        body = {"model": "any", "messages": messages, "max_tokens": 16}
        requests.post(f"{address}/v1/chat/completions", json=body, timeout=60).raise_for_status()

    with ThreadPoolExecutor(_CLIENTS) as clients:
        list(clients.map(ask, range(count)))


def main() -> None:
    parser = argparse.ArgumentParser("make bench-survey ARGS=", description=__doc__)
    parser.add_argument("names", nargs="*", help="the starts of some features' names (all)")
    starts = tuple(parser.parse_args().names or [""])
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    silence_libraries()
    with exit_on_error(), tempfile.TemporaryDirectory() as folder:
        console.say(f"{'':36}{'seconds':>8}{'10 x':>8}{'GiB':>8}{'10 x':>8}")
        for name in (name for name in FEATURES if name.startswith(starts)):
            commands = [FEATURES[name](Inputs(Path(folder)), scale) for scale in (1, 10)]
            try:
                small, large = (measure(command, Path(folder)) for command in commands)
            except RunError as error:  # The others may have taken many minutes.
                console.warn(f"Left out {name}: {error}")
                continue
            figures = small[0], large[0], small[1] / 2**30, large[1] / 2**30
            console.say(f"{name:36}" + "".join(f"{each:8.1f}" for each in figures))
