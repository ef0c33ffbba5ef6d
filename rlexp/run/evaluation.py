"""A run of no steps only scores its model, which may then be a checkpoint."""

from dataclasses import replace
from pathlib import Path

from rlexp import console
from rlexp.checkpoints.folder import (
    CHECKPOINTS,
    MODEL,
    WEIGHTS,
    Checkpoint,
    is_checkpoint,
    newest_whole,
)
from rlexp.checkpoints.source import SourceRecord
from rlexp.config.schema import Config
from rlexp.errors import UsageError
from rlexp.types import Metrics


def with_source_model(config: Config, notes: list[str]) -> tuple[Config, Checkpoint | None]:
    """Where `model.name` is a run or a checkpoint: that, and the model to load its weights into."""
    path = Path(config.model.name).expanduser().resolve()
    if not (is_checkpoint(path) or (path / CHECKPOINTS).is_dir()):
        return config, None
    if config.train.steps:
        raise UsageError(
            f"model.name={config.model.name} is a run or a checkpoint. Go on with it by resume=, "
            "or `rlexp export` it and train the export."
        )
    if not (checkpoint := newest_whole(path, notes, check=(WEIGHTS, MODEL))):
        raise UsageError(f"There is no checkpoint in {path}.")
    name, saved = SourceRecord.read(checkpoint.path / MODEL).name, checkpoint.manifest.config
    tying = saved["model"]["tie_word_embeddings"]
    return replace(
        config, model=replace(config.model, name=name, tie_word_embeddings=tying)
    ), checkpoint


def show_score(metrics: Metrics, prompts: int) -> None:
    figures = {name.removeprefix("validation/"): value for name, value in metrics.items()}
    if "reward_low" not in figures:
        return
    console.say(
        f"Mean reward {figures['reward']:.3f} on {prompts:,} prompts; 95% confidence interval "
        f"{figures['reward_low']:.3f} to {figures['reward_high']:.3f}"
    )
    passes = [f"{name} {value:.3f}" for name, value in figures.items() if name.startswith("pass@")]
    console.say("  ".join([*passes, f"truncated {figures['truncation_rate']:.0%}"]))
