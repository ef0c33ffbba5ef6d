"""Logs to wandb. Its failures cost a warning and never the run."""

import os
import secrets
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rlexp import console
from rlexp.config.schema import LoggerConfig
from rlexp.errors import first_line
from rlexp.tracking.folder import RunFolder
from rlexp.types import Metrics, Sample

_STEPS_PER_TABLE_UPLOAD = 10
_FINISH_SECONDS = 60  # Left alone, wandb waits out an outage for ever.

Points = Sequence[tuple[str, int, float]]  # each with its curve's name and its step
Tables = Mapping[str, list[list[str]]]  # each with its heading first


class WandbRun:
    """Does nothing until it is started, or after a failure."""

    def __init__(self) -> None:
        self.id: str | None = None  # Under `wandb agent` it is not the one that was asked for.
        self._run: Any = None
        self._working = False
        self._unsent = False
        self._copies: dict[str, str] = {}

    def start(
        self, logger: LoggerConfig, config: Mapping[str, Any], folder: Path, **names: Any
    ) -> None:
        # wandb keeps a copy of each table until it is uploaded, by default in the home folder.
        self._copies = {"WANDB_DATA_DIR": os.environ.get("WANDB_DATA_DIR") or str(folder / "wandb")}
        with self._tolerant():
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            import wandb

            online, variables = logger.mode == "online", os.environ
            # An argument would overrule wandb's variable for it.
            options: dict[str, Any] = {
                "dir": variables.get("WANDB_DIR") or folder,
                "resume": variables.get("WANDB_RESUME") or "allow",  # Offline, it serves the sync.
            }
            settings: dict[str, Any] = {
                "finish_timeout": float(variables.get("WANDB_FINISH_TIMEOUT") or _FINISH_SECONDS),
                "finish_timeout_raises": True,
                # wandb would upload the command line, the script and git's diff with their keys.
                "x_disable_meta": True,
                "disable_git": True,
                "disable_code": True,
                "save_code": False,
            }
            if not online:
                settings |= {"x_disable_stats": True, "x_disable_machine_info": True}
            self._run = wandb.init(
                mode=logger.mode,
                project=logger.project,
                entity=logger.entity,
                config=dict(config),
                reinit="create_new",
                settings=wandb.Settings(silent=True, console="off", login_timeout=60, **settings),
                **options | names,
            )
            self.id = self._run.id
            # wandb drops a step of its own that goes backward, so charts use ours.
            self._run.define_metric("*", step_metric="step")
            columns = ["step", "prompt", "completion", "reward"]
            self._table = wandb.Table(columns=columns, log_mode="INCREMENTAL")
            self._working = True
            if online:
                console.say(f"wandb: {self._run.url}")

    def log(self, step: int, metrics: Metrics, samples: Sequence[Sample]) -> None:
        if not self._working:
            return
        with self._tolerant():
            self._run.log({"step": step, **metrics})
            for sample in samples:
                self._table.add_data(step, sample.prompt, sample.completion, sample.reward)
                self._unsent = True
            if step % _STEPS_PER_TABLE_UPLOAD == 0:
                self._send_table()

    def log_comparison(self, verdict: str, charts: Mapping[str, Points], tables: Tables) -> None:
        if not self._working:
            return
        with self._tolerant():
            import wandb

            logged = {name: wandb.Table(rows[0], rows[1:]) for name, rows in tables.items()}
            for metric, points in charts.items():
                table = wandb.Table(["run", "step", "value"], [list(point) for point in points])
                logged[f"compare/{metric}"] = wandb.plot.line(table, "step", "value", "run", metric)
            self._run.log(logged)
            self._run.summary["verdict"] = verdict

    def finish(self, *, failed: bool) -> None:
        if self._working:
            with self._tolerant():
                self._send_table()
        if self._run is not None:
            with self._tolerant():
                files = Path(self._run.dir).parent
                try:
                    self._run.finish(exit_code=int(failed))
                except TimeoutError:
                    console.warn(
                        "wandb did not take all of the run's data in time. Send the rest later "
                        f"with: wandb sync --include-online {shlex.quote(str(files))}"
                    )

    def _send_table(self) -> None:
        if self._unsent:
            self._run.log({"samples": self._table})
            self._unsent = False

    @contextmanager
    def _tolerant(self) -> Iterator[None]:
        unset = self._copies.keys() - os.environ.keys()
        try:
            os.environ.update(self._copies)
            yield
        except Exception as error:  # noqa: BLE001 - the run folder has everything
            self._working = False
            console.warn(f"wandb failed, and training goes on without it. {first_line(error)}")
            # A scheduler's SIGTERM to the whole job ends wandb's own process.
            if self._run is not None and _is_lost_connection(error):
                import wandb

                self._run = None
                with suppress(Exception):  # Its exit hook would print the failure as a traceback.
                    wandb.teardown()
        finally:
            for name in unset:
                del os.environ[name]


def _is_lost_connection(error: Exception) -> bool:
    return isinstance(error, ConnectionError) or type(error).__name__ == "HandleAbandonedError"


@contextmanager
def open_wandb(
    logger: LoggerConfig, config: Mapping[str, Any], folder: Path, names: Mapping[str, Any]
) -> Iterator[WandbRun]:
    run, failed = WandbRun(), True
    try:
        if logger.name == "wandb" and logger.mode != "disabled":
            group = os.environ.get("WANDB_RUN_GROUP") or names.get("group")
            run.start(logger, config, folder, **{**names, "group": group})
        yield run
        failed = False
    finally:
        run.finish(failed=failed)


@contextmanager
def open_wandb_of_run(
    logger: LoggerConfig, config: Mapping[str, Any], folder: RunFolder
) -> Iterator[WandbRun]:
    names = folder.wandb_names
    if given := os.environ.get("WANDB_NAME"):  # A sweep's jobs still need names of their own.
        names["name"] = f"{given} {names['name']}" if names["group"] else given
    with open_wandb(logger, config, folder.path, names) as run:
        if run.id:
            folder.update_status(wandb_id=run.id)
        yield run


def log_summary(
    logger: LoggerConfig,
    folder: Path,
    group: str,
    verdict: str,
    charts: Mapping[str, Points],
    tables: Tables,
) -> None:
    """Logs a sweep's comparison, as a run of its own in the sweep's group."""
    names = {"name": "summary", "group": group, "job_type": "summary", "id": secrets.token_hex(6)}
    with open_wandb(logger, {}, folder, names) as run:
        run.log_comparison(verdict, charts, tables)
