"""Runs rlexp in a real terminal, and stops it in the ways that people and schedulers do."""

import os
import pty
import shlex
import time
from contextlib import suppress

import psutil

from tests.commands import command


class Terminal:
    def __init__(self, arguments, pipe=""):
        self._master, slave = pty.openpty()
        os.set_blocking(self._master, False)
        line = f"{shlex.join(command(*arguments))} {pipe}"
        # If the tests run under nohup, the shell would otherwise inherit an ignored SIGHUP.
        shell = ["env", "--default-signal=HUP", "setsid", "--ctty", "bash", "-c", line]
        self.shell = psutil.Popen(shell, stdin=slave, stdout=slave, stderr=slave)
        os.close(slave)
        self.family, self.output = {self.shell}, ""

    def wait_for(self, condition, seconds=200):
        deadline = time.monotonic() + seconds
        while not condition():
            running = self.running()
            assert condition() or (running and time.monotonic() < deadline), self.output
            time.sleep(0.05)

    def wait(self):
        """Waits for the command and for everything that it has started."""
        self.wait_for(lambda: not self.running())
        self.hang_up()

    def running(self):
        self.shell.poll()
        with suppress(OSError, TypeError):
            self.output += os.read(self._master, 2**20).decode(errors="replace")
        alive = set()
        for process in self.family:
            with suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.add(process)
        self.family = set(alive)
        for root in (p for p in alive if _parent(p) not in alive):
            with suppress(psutil.Error):
                self.family.update(root.children(recursive=True))
        return self.family

    def named(self, text):
        return sorted(
            (p for p in self.running() if text in _line(p)), key=psutil.Process.create_time
        )

    def press_ctrl_c(self):
        os.write(self._master, b"\x03")

    def hang_up(self):
        if self._master is not None:
            os.close(self._master)
            self._master = None

    def terminate_all(self):
        for process in list(self.running()):
            with suppress(psutil.Error):
                process.terminate()

    def end_head(self):
        self.named("head -n")[-1].kill()


def _parent(process):
    with suppress(psutil.Error):
        return process.parent()


def _line(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


# For each kind of stop, what follows the command in the shell, and what is then done to it.
STOPS = {
    "ctrl_c_with_tee": ("2>&1 | tee /dev/null", Terminal.press_ctrl_c),
    "head": ("| head -n 100000", Terminal.end_head),
    "sigterm_to_all": ("", Terminal.terminate_all),
    "closed_terminal": ("", Terminal.hang_up),
}
