"""Runs the command line in a fork of a process that has imported torch, which takes seconds.

The tests of signals, of what is imported when, and of the tutorial start Python anew.
"""

import atexit
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["rlexp.cli.app", "rlexp.run.training_run", "rlexp.report.build"])


def _read_on_import():
    prefixes = ("HF_", "TRANSFORMERS_", "PYTHON", "OMP_", "HOME", "LC_", "LANG", "TMPDIR", "XDG_")
    return {name: value for name, value in os.environ.items() if name.startswith(prefixes)}


_AT_START = _read_on_import()


def applies():
    return _read_on_import() == _AT_START


def run(arguments, cwd):
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "out"), Path(folder, "err")
        given = arguments, os.path.abspath(cwd or "."), dict(os.environ), files
        (process := _CONTEXT.Process(target=_main, args=given)).start()
        try:
            process.join(600)
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, process.exitcode, *map(Path.read_text, files))


def _main(arguments, cwd, variables, files):
    from rlexp.cli.main import main

    for number, file in enumerate(files, start=1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT), number)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(cwd)
    multiprocessing.set_start_method(None, force=True)
    sys.path.insert(0, cwd)
    sys.argv[:] = ["rlexp", *arguments]
    sys.orig_argv[1:] = ["-m", *sys.argv]
    try:
        main()
    finally:  # This is how Python ends. A pool's workers would otherwise be waited for.
        threading._shutdown()
        atexit._run_exitfuncs()
