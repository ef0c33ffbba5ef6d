"""The entry point: picks the command."""

import argparse
import faulthandler
import io
import sys
from contextlib import ExitStack, suppress
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from rlexp import api, console
from rlexp.config.schema import Config
from rlexp.console import exit_on_error
from rlexp.errors import UsageError, did_you_mean
from rlexp.process.imports import paused_gc
from rlexp.process.signals import interrupt_on_stops, quiet_interrupt_at_exit
from rlexp.process.streams import surviving_console
from rlexp.tracking.git import own_commit

if TYPE_CHECKING:
    from rlexp.plan.resolve import LoadedConfig

_FOR_SERVING = "dataset=none", "environment=none", "algorithm=grpo", "eval.every=0"


def main() -> None:
    api.disable_telemetry()
    faulthandler.enable()  # A single rank runs in this process, and may crash it.
    interrupt_on_stops()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a console that has only ASCII
    with surviving_console(), exit_on_error(), ExitStack() as stack:
        stack.callback(quiet_interrupt_at_exit)
        commands = {
            "report": _report,
            "runs": _runs,
            "diff": _diff,
            "prompts": _prompts,
            "data": _data,
            "plan": _plan,
            "doctor": _doctor,
            "export": _export,
            "eval": _eval,
            "generate": _generate,
            "serve": _serve,
            "dashboard": _dashboard,
            "--version": _version,
        }
        first = "".join(sys.argv[1:2])
        if command := commands.get(first):
            command(sys.argv[2:])
        elif first.isidentifier():
            advice = did_you_mean(first, commands) or " A run takes only settings, as KEY=VALUE."
            raise UsageError(f"There is no command {first}.{advice} `rlexp --help` lists them.")
        else:
            from rlexp.cli.app import run_app

            run_app(sys.argv[1:])


def _version(_: list[str]) -> None:
    commit = own_commit()
    console.say(f"rlexp {metadata.version('rlexp')}{f' ({commit})' if commit else ''}")


def _report(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("rlexp report", description="Compares runs and sweeps.")
    parser.add_argument("folders", metavar="DIR", nargs="+", type=Path, help="a run or a sweep")
    parser.add_argument("--out", metavar="DIR", type=Path, help="where to write (the first DIR)")
    parser.add_argument("--check", action="store_true", help="exit 1 on a failed verdict or job")
    parser.add_argument("--metric", metavar="NAME", help="a held-out metric to compare by")
    options = parser.parse_args(arguments)
    report = api.compare(options.folders, out=options.out, metric=options.metric)
    if options.check and report.failed:
        sys.exit(1)


def _runs(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("rlexp runs", description="Lists runs, the oldest first.")
    parser.add_argument(
        "folder", metavar="DIR", nargs="?", type=Path, default=Path("outputs"), help="(outputs)"
    )
    options = parser.parse_args(arguments)

    from rlexp.report.listing import show_runs

    show_runs(options.folder)


def _diff(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "rlexp diff", description="Says where two runs first part, and why. Exits 1 if they do."
    )
    parser.add_argument("first", metavar="A", type=Path, help="a run")
    parser.add_argument("second", metavar="B", type=Path, help="another run")
    options = parser.parse_args(arguments)

    from rlexp.report.diff import show_diff

    if show_diff(options.first, options.second):
        sys.exit(1)


def _prompts(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "rlexp prompts", description="Lists held-out prompts: never, always or newly solved."
    )
    parser.add_argument("run", metavar="RUN", type=Path)
    parser.add_argument(
        "other", metavar="OTHER", nargs="?", type=Path, help="lists where they differ"
    )
    parser.add_argument("--show", metavar="N", type=int, default=10, help="of each kind (10)")
    parser.add_argument("--follow", metavar="N", type=int, help="that prompt's answers over time")
    parser.add_argument("--benchmark", metavar="NAME", help="in place of the held-out prompts")
    options = parser.parse_intermixed_args(arguments)
    if options.show < 0:
        parser.error("--show cannot be negative")

    from rlexp.report.prompts import show_prompts

    section = f"benchmark/{options.benchmark}/" if options.benchmark else ""
    runs = list(filter(None, (options.run, options.other)))
    show_prompts(runs, options.show, options.follow, section)


def _settings_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"rlexp {command}", description=description)
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="as for a run")
    parser.add_argument("--config-dir", "-cd", metavar="DIR", type=Path, help="your own configs")
    parser.add_argument(
        "--config-name", "-cn", metavar="NAME", default="config", help="the config to start from"
    )
    return parser


def _config_of(options: argparse.Namespace) -> Config:
    from rlexp.plan.compose import compose_config

    folder = options.config_dir and options.config_dir.expanduser()
    return compose_config(options.overrides, folder, options.config_name)


def _data(arguments: list[str]) -> None:
    parser = _settings_parser("data", "Shows rows as the model will see them. Loads no weights.")
    parser.add_argument("--rows", metavar="N", type=int, default=3, help="how many to show (3)")
    parser.add_argument("--all", action="store_true", help="tokenise and check every row")
    options = parser.parse_intermixed_args(arguments)
    if options.rows < 0:
        parser.error("--rows cannot be negative")
    config = _config_of(options)

    from rlexp.plan.rows import read_training_rows

    corpus = read_training_rows(config)  # A bad file is reported before torch is imported.
    with paused_gc():
        from rlexp.plan.preview import show_data

    show_data(config, corpus, options.rows, every_row=options.all)


def _plan(arguments: list[str]) -> None:
    parser = _settings_parser("plan", "Prints a layout and its memory. Exits 1 if it does not fit.")
    parser.add_argument("--gpus-per-node", metavar="N", type=int, default=8, help="(8)")
    parser.add_argument("--gpu-memory", metavar="GB", type=float, help="of one GPU")
    parser.add_argument("--host-memory", metavar="GB", type=float, help="of one node")
    parser.add_argument(
        "--tokens", metavar="N", type=int, help="of a row, before any are sampled (the dataset's)"
    )
    options = parser.parse_intermixed_args(arguments)
    sizes = {
        key: vars(options)[key] for key in ("gpus_per_node", "gpu_memory", "host_memory", "tokens")
    }
    for key, value in sizes.items():
        if value is not None and not 0 < value < 10**9:
            parser.error(f"--{key.replace('_', '-')} must be above 0, and below a billion")
    config = _config_of(options)

    with paused_gc():
        from rlexp.plan.memory.summary import show_plan

    if not show_plan(config, **sizes):
        sys.exit(1)


def _doctor(arguments: list[str]) -> None:
    parser = _settings_parser("doctor", "Checks a model, layout and backend against transformers.")
    parser.add_argument(
        "--layers", metavar="N", type=int, help="compare gradients on the first N (all that fit)"
    )
    options = parser.parse_intermixed_args(arguments)
    config = _config_of(options)

    with paused_gc():
        from rlexp.doctor.examination import show_checks

    if not show_checks(config, options.layers):
        sys.exit(1)


def _export(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("rlexp export", description="Writes a Hugging Face model.")
    parser.add_argument("saved", metavar="RUN_OR_CHECKPOINT", type=Path)
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="(float32, or after a run in bfloat16 the source's)",
    )
    parser.add_argument(
        "--adapter", action="store_true", help="a PEFT folder, not the merged model"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export")
    parser.add_argument("--strict", action="store_true", help="fail if a source tensor is missing")
    parser.add_argument("--source", metavar="DIR", type=Path, help="the source model, if it moved")
    parser.add_argument("--shard-mb", metavar="N", type=float, default=2048, help="(2048)")
    options = parser.parse_args(arguments)
    api.export_model(
        options.saved,
        options.out,
        dtype=options.dtype,
        strict=options.strict,
        source=options.source,
        shard_mb=options.shard_mb,
        adapter=options.adapter,
        overwrite=options.overwrite,
    )


def _eval(arguments: list[str]) -> None:
    from rlexp.cli.app import run_evaluation

    run_evaluation(arguments)


def _generate(arguments: list[str]) -> None:
    parser = _settings_parser("generate", "Samples for every row. Run it again to go on.")
    parser.add_argument("--out", metavar="FILE", type=Path, required=True, help="a JSONL file")
    options = parser.parse_intermixed_args(arguments)
    api.generate(_config_for_sampling(options), out=options.out)


def _serve(arguments: list[str]) -> None:
    parser = _settings_parser("serve", "Serves a model, run or checkpoint through OpenAI's API.")
    parser.add_argument("--port", metavar="N", type=int, default=8000, help="(8000; 0 is any)")
    options = parser.parse_intermixed_args(arguments)
    if not 0 <= options.port < 2**16:
        parser.error("--port must be from 0 to 65535")
    config = _config_for_sampling(options, *_FOR_SERVING)

    from rlexp.run.serving import serve

    with suppress(KeyboardInterrupt):  # That is how it is meant to end.
        serve(config, options.port)


def _config_for_sampling(options: argparse.Namespace, *first: str) -> "LoadedConfig":
    from rlexp.plan.compose import compose_unresolved

    folders = [options.config_dir.expanduser()] if options.config_dir else []
    overrides = [*first, *options.overrides]
    return compose_unresolved(overrides, folders, options.config_name, generates=True)


def _dashboard(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "rlexp dashboard", description="Saves a workspace to your wandb account."
    )
    parser.add_argument("entity", metavar="ENTITY", help="your wandb user or team")
    parser.add_argument("--project", default="rlexp", help="(rlexp)")
    parser.add_argument("--by", metavar="KEY", default="parallelism.tp_size", help="(tp_size)")
    options = parser.parse_args(arguments)

    from rlexp.config.keys import all_keys, unknown_key
    from rlexp.tracking.wandb_dashboard import publish_dashboard

    if options.by not in all_keys():
        raise UsageError(unknown_key(options.by))
    console.say(publish_dashboard(options.entity, options.project, options.by))
