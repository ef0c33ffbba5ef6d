"""The entry point: picks the command."""

import argparse
import os
import signal
import sys
from pathlib import Path

from rlexp.cli.exits import exit_on_error


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # to clean up as after Ctrl-C
    with exit_on_error():
        commands = {"report": _report, "plan": _plan}
        if command := commands.get("".join(sys.argv[1:2])):
            command(sys.argv[2:])
        else:
            from rlexp.cli.app import run_app

            run_app()


def _report(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("rlexp report", description="Compares runs and sweeps.")
    parser.add_argument("folders", metavar="DIR", nargs="+", type=Path, help="a run or a sweep")
    parser.add_argument("--out", metavar="DIR", type=Path, help="where to write (the first DIR)")
    parser.add_argument("--check", action="store_true", help="exit 1 on a failed verdict or job")
    options = parser.parse_args(arguments)

    from rlexp.report.build import write_report

    report = write_report(options.folders, options.out or options.folders[0])
    if options.check and report.failed:
        sys.exit(1)


def _plan(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "rlexp plan", description="Prints a layout and its memory, from the model's config alone."
    )
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="as for a run")
    parser.add_argument("--gpus-per-node", metavar="N", type=int, default=8, help="(8)")
    parser.add_argument("--config-dir", metavar="DIR", type=Path, help="options of your own")
    options = parser.parse_intermixed_args(arguments)

    from rlexp.cli.app import compose_config

    config = compose_config(options.overrides, options.config_dir)

    from rlexp.run.overview import show_plan

    show_plan(config, options.gpus_per_node)
