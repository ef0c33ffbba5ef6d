"""What an evaluation scores, which may be a checkpoint, and how it shows the score."""

from dataclasses import replace
from pathlib import Path

from rlexp import console
from rlexp.checkpoints.folder import (
    MODEL,
    SOURCE,
    WEIGHTS,
    Checkpoint,
    is_checkpoint,
    newest_whole,
    saved_steps,
)
from rlexp.config.schema import Config
from rlexp.errors import UsageError
from rlexp.run.resume import starting_settings
from rlexp.tracking.folder import read_object
from rlexp.types import Metrics

_SPLIT = ("eval_path", "eval_split", "eval_size")
TWO_MODELS = "resume= names the model to score, so another cannot be given."


def as_evaluation(config: Config) -> Config:
    """Returns settings that score `model.name`, or the run that `resume` names."""
    if config.resume:
        saved = starting_settings(Path(config.resume).expanduser().resolve())
        if saved["model"]["name"] != config.model.name:
            raise UsageError(TWO_MODELS)
        limit = config.sampling.max_new_tokens
        other_data = any(
            saved["dataset"][key] != getattr(config.dataset, key) for key in ("path", "generate")
        )
        if other_data and limit == saved["sampling"]["max_new_tokens"]:
            console.warn(
                f"The run's own sampling.max_new_tokens={limit} applies to this other dataset too."
            )
    return replace(
        config,
        model=replace(config.model, name=config.resume or config.model.name),
        train=replace(config.train, steps=0, epochs=None),
        logger=replace(config.logger, samples_per_step=None),
        resume=None,
    )


def with_source_model(config: Config, notes: list[str]) -> tuple[Config, Checkpoint | None]:
    """Where `model.name` is a run or a checkpoint, returns that and the model that it trained."""
    if (path := _saved_path(config)) is None:
        return config, None
    if not (checkpoint := newest_whole(path, notes, check=(WEIGHTS, MODEL))):
        raise UsageError(f"There is no checkpoint in {path}.")
    name = read_object(checkpoint.path / MODEL / SOURCE)["name"]
    saved = checkpoint.manifest.config
    tying = saved["model"]["tie_word_embeddings"]
    split = saved["eval"]["every"] and all(
        saved["dataset"][k] == getattr(config.dataset, k) for k in _SPLIT
    )
    if scores_own_data(config) and not split:
        notes.append("The run did not hold out these same rows, so it may have trained on them.")
    model = replace(config.model, name=name, tie_word_embeddings=tying)
    return replace(config, model=model), checkpoint


def refuse_saved_run(config: Config) -> None:
    """Only an evaluation takes a run or a checkpoint as its model."""
    if _saved_path(config):
        raise UsageError(
            f"model.name={config.model.name} is a run or a checkpoint. Go on with it by resume=, "
            "or `rlexp export` it and train the export."
        )


def scores_own_data(config: Config) -> bool:
    """Says whether a saved run is scored on the dataset that it was trained on."""
    path = _saved_path(config)
    if not (path and (checkpoint := newest_whole(path, [], check=()))):
        return False
    saved, dataset = checkpoint.manifest.config["dataset"], config.dataset
    names = [Path(name or "").name for name in (saved["path"], dataset.path)]  # from any folder
    return names[0] == names[1] and saved["generate"] == dataset.generate


def _saved_path(config: Config) -> Path | None:
    path = Path(config.model.name).expanduser().resolve()
    return path if is_checkpoint(path) or saved_steps(path) else None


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
