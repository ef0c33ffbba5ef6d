"""The Python API. Heavy modules are imported by the functions that need them."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlexp import console
from rlexp.checkpoints.export.folder import check_vacant
from rlexp.checkpoints.folder import CHECKPOINTS, MODEL, WEIGHTS, claim_newest, run_of
from rlexp.config.keys import flatten
from rlexp.config.schema import Config
from rlexp.errors import UsageError
from rlexp.files.json_lines import records
from rlexp.process.imports import paused_gc
from rlexp.tracking.folder import METRICS
from rlexp.usercode.functions import Supplied

if TYPE_CHECKING:
    from rlexp.plan.python_inputs import Function, Rewards
    from rlexp.report.report import Report
    from rlexp.run.callbacks import Callbacks

PathLike = str | os.PathLike[str]
_EXPORT_DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class RunResult:
    """A run that has ended. Everything here is read from its folder."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def metrics(self) -> list[dict[str, float | None]]:
        """The rows of metrics.jsonl, one for each step."""
        return list(records(self.path / METRICS))

    @property
    def score(self) -> float:
        """The figure by which a report ranks the run: `eval.metric`, or its usual score.

        It is the last held-out value, or without one the mean of the last quarter of training.
        """
        from rlexp.report.findings import final_value
        from rlexp.report.runs import read_runs

        run = read_runs([self.path])[0]
        if (metric := run.metric) is None:
            raise UsageError(f"{self.path} has logged no reward, accuracy or loss.")
        return final_value(run, metric)


def load_config(
    *overrides: str, config_dir: PathLike | None = None, config_name: str = "config"
) -> Config:
    """Composes the settings that `rlexp OVERRIDES` would run with, and checks them.

    `config_dir` holds configs of your own, as `--config-dir` does, and `config_name` names the one
    to start from, as `--config-name` does.
    """
    from rlexp.plan.compose import compose_unresolved

    if wrong := [each for each in overrides if not isinstance(each, str)]:
        raise UsageError(
            f'Give each override as a string "KEY=VALUE" of its own, not {wrong[0]!r}.'
        )
    if any(each.startswith("hydra.run.dir=") for each in overrides):
        console.warn("hydra.run.dir applies to the command line. Here out= chooses the folder.")
    folders = [Path(config_dir).expanduser()] if config_dir else []
    return compose_unresolved(overrides, folders, config_name)


def train(
    config: Config,
    *,
    out: PathLike | None = None,
    dataset: Any = None,
    rewards: Rewards | None = None,
    loss: Function | None = None,
    advantages: Function | None = None,
    tools: Sequence[Function] | None = None,
    environment_factory: Function | None = None,
    dialogue: Function | None = None,
    agent: Function | None = None,
    eval_dataset: Any = None,
    callbacks: Sequence[Function] = (),
) -> RunResult:
    """Trains as `config` says, in the folder `out` or a new one under outputs/.

    The other arguments take the place of settings: `dataset`, a list of dicts or a
    `datasets.Dataset`, of `dataset.path`; `eval_dataset` of `dataset.eval_path`, or as a dict by
    name of `eval.benchmarks`; `rewards`, a list of functions or of (weight, function), of
    `dataset.reward`; `loss` and `advantages` of `algorithm.custom_loss` and
    `algorithm.custom_advantages`; `tools`, `environment_factory`, `dialogue` and `agent` of the
    settings under `environment`. A config with `resume=` goes on in that run's folder.

    Each of `callbacks` gets every step's metrics, and may return True to end the run there.
    """
    from rlexp.plan.python_inputs import Inputs, with_inputs
    from rlexp.run.callbacks import Callbacks

    watching = Callbacks(callbacks or ())
    functions = rewards, tools, environment_factory, dialogue, agent, loss, advantages
    inputs = Inputs(dataset, *functions, eval_dataset)
    config, supplied = with_inputs(_checked(config), inputs)
    if out is None and config.resume:
        out = run_of(Path(config.resume).expanduser().resolve())
    return _run(config, supplied, out, watching)


def evaluate(
    config: Config,
    *,
    out: PathLike | None = None,
    dataset: Any = None,
    rewards: Rewards | None = None,
    tools: Sequence[Function] | None = None,
    environment_factory: Function | None = None,
    dialogue: Function | None = None,
    agent: Function | None = None,
    eval_dataset: Any = None,
) -> RunResult:
    """Scores `model.name`, which may be a model, a run or a checkpoint, and saves every sample.

    With `resume=` in the config, it scores that run under its own settings. The other arguments
    are those of `train`.
    """
    from rlexp.plan.python_inputs import Inputs, with_inputs

    inputs = Inputs(
        dataset, rewards, tools, environment_factory, dialogue, agent, eval_dataset=eval_dataset
    )
    return _run(*with_inputs(_checked(config), inputs, evaluates=True), out)


def generate(
    config: Config,
    *,
    out: PathLike,
    dataset: Any = None,
    rewards: Rewards | None = None,
    tools: Sequence[Function] | None = None,
    environment_factory: Function | None = None,
    dialogue: Function | None = None,
    agent: Function | None = None,
) -> Path:
    """Writes `eval.samples` completions of every row to the JSONL file `out`, which SFT can read.

    They are graded if there is a reward. Called again after a stop, it goes on. The other arguments
    are those of `train`.
    """
    from rlexp.plan.python_inputs import Inputs, with_inputs
    from rlexp.run.generation import write_samples

    disable_telemetry()
    inputs = Inputs(dataset, rewards, tools, environment_factory, dialogue, agent)
    settled = with_inputs(_checked(config), inputs, evaluates=True, generates=True)
    write_samples(*settled, file := _absolute(out))
    return file


def export_model(
    run: PathLike,
    out: PathLike,
    *,
    dtype: str | None = None,
    strict: bool = False,
    source: PathLike | None = None,
    shard_mb: float = 2048,
    adapter: bool = False,
    overwrite: bool = False,
) -> Path:
    """Writes a checkpoint, or a run's newest one, as a Hugging Face model folder.

    `dtype` defaults to float32, or after a run in bfloat16 to the source's if that keeps most of
    the training. `strict` fails if a tensor of the source is missing, and `source` says where that
    model is if it has moved. A LoRA run gives the merged model, or with `adapter` a PEFT folder.
    `overwrite` replaces an earlier export.
    """
    disable_telemetry()
    saved, folder = _absolute(run), _absolute(out)
    if dtype not in (None, *_EXPORT_DTYPES):
        raise UsageError(f"dtype={dtype!r} is not one of {', '.join(map(repr, _EXPORT_DTYPES))}.")
    check_vacant(folder, overwrite=overwrite)
    if not (checkpoint := claim_newest(saved, (WEIGHTS, MODEL))):
        jobs = ", ".join(sorted(str(found.parent) for found in saved.glob(f"*/{CHECKPOINTS}")))
        hint = f"Choose one of its runs: {jobs}." if jobs else "Give a run that saved one."
        raise UsageError(f"There is no checkpoint at {saved}. {hint}")
    for note in checkpoint.notes:
        console.warn(note)

    _spare_inputs(checkpoint.path, folder)

    with paused_gc():
        from rlexp.checkpoints.export.adapter import export_adapter
        from rlexp.checkpoints.export.model import ExportOptions, export
        from rlexp.report.model_card import model_card

    moved = _absolute(source) if source else None
    card = model_card(checkpoint, folder.name, is_adapter=adapter)
    if adapter:
        export_adapter(checkpoint, folder, dtype, moved, card)
    else:
        export(checkpoint, folder, ExportOptions(dtype, strict, moved, shard_mb, card))
    checkpoint.release()
    return folder


def compare(
    runs: Iterable[PathLike] | PathLike, *, out: PathLike | None = None, metric: str | None = None
) -> Report:
    """Writes the report of some runs or sweeps into `out`, or into the first of them.

    The report's `result` is "pass", "fail" or "cannot tell", and its `verdicts` say why. Its
    `answers` say which settings are better, by `metric` if that is given.
    """
    from rlexp.report.build import write_report

    given = [runs] if isinstance(runs, str | os.PathLike) else runs
    if not (folders := [Path(each).expanduser() for each in given]):
        raise UsageError("There is nothing to compare. Give the folders of some runs.")
    return write_report(folders, Path(out).expanduser() if out else folders[0], metric)


def disable_telemetry() -> None:
    """Turns the hub's telemetry off, unless the user has chosen.

    The hub's client reads its switch when it is imported, which a notebook may have done.
    """
    name = "HF_HUB_DISABLE_TELEMETRY"
    if name not in os.environ:
        os.environ[name] = "1"
        if constants := sys.modules.get("huggingface_hub.constants"):
            setattr(constants, name, True)


def _spare_inputs(checkpoint: Path, out: Path) -> None:
    from rlexp.plan.resume import starting_settings

    settings = flatten(starting_settings(checkpoint))
    for key in ("adapter.path", "algorithm.reference", "algorithm.teacher"):
        if settings.get(key) and _absolute(settings[key]) == out:
            raise UsageError(f"{out} is this run's {key}, which it needs to resume or be scored.")


def _run(
    config: Config, supplied: Supplied, out: PathLike | None, callbacks: Callbacks | None = None
) -> RunResult:
    from rlexp.run.start import Job, plan_run

    disable_telemetry()
    folder = _absolute(out or datetime.now().strftime("outputs/%Y-%m-%d/%H-%M-%S_%f"))
    run = plan_run(Job("", config, folder), "out=", supplied)
    run.callbacks = callbacks or run.callbacks
    run.execute(folder, folder.name)
    return RunResult(folder)


def _checked(config: Any) -> Config:
    if not isinstance(config, Config):
        raise UsageError(f"config must come from rlexp.load_config, and is {config!r:.80}.")
    return config


def _absolute(path: PathLike) -> Path:
    return Path(path).expanduser().resolve()
