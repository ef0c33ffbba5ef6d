"""What an evaluation scores, which may be a checkpoint, and how it shows the score."""

import filecmp
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rlexp import console
from rlexp.checkpoints.folder import (
    EXPORT_MANIFEST,
    MODEL,
    SOURCE,
    TRAINED_PROMPTS,
    WEIGHTS,
    Checkpoint,
    claim_newest,
    is_checkpoint,
    saved_steps,
    start_model_beside,
)
from rlexp.config.mix import dataset_title, source_settings
from rlexp.config.parse import parse_config
from rlexp.config.schema import Config, DatasetConfig, EnvironmentConfig, ModelConfig
from rlexp.datasets.corpus import HASH_BYTES, has_own_held_out
from rlexp.errors import UsageError
from rlexp.plan.resume import is_saved_run, starting_settings
from rlexp.rewards.recipe import AUTO
from rlexp.tracking.commentary import SET_SCORE
from rlexp.tracking.folder import read_object
from rlexp.types import Metrics

_SPLIT = ("eval_path", "eval_split", "eval_size")
_DATASET_CHOICES = ("dataset", "dataset.path", "dataset.generate", "dataset.mix", "resumed")
TWO_MODELS = "resume= names the model to score, so another cannot be given."


def as_evaluation(config: Config) -> Config:
    """Returns settings that score `model.name`, or the run that `resume` names."""
    if config.resume:
        saved = starting_settings(Path(config.resume).expanduser().resolve())
        if saved["model"]["name"] != config.model.name:
            raise UsageError(TWO_MODELS)
    return replace(
        config,
        model=replace(config.model, name=config.resume or config.model.name),
        train=replace(config.train, steps=0, epochs=None),
        logger=replace(config.logger, samples_per_step=None),
        resume=None,
    )


def for_evaluation(config: Config, chosen: Collection[str]) -> Config:
    """Replaces the defaults that suit only training. `chosen` are the keys that the user set."""
    if is_default_task(config.dataset, chosen):
        config = _with_own_task(config, chosen)
    dataset, own_data = config.dataset, scores_own_data(config)
    other_rows = "dataset.path" in chosen and "resumed" in chosen and not own_data
    if other_rows and "dataset.eval_path" not in chosen:
        dataset = replace(dataset, eval_path=None)  # That is the run's, and not what was asked for.
    # Where held-out rows are split off the training rows, their number defines them.
    is_limit = has_own_held_out(dataset) or (dataset.path and not own_data)
    if is_limit and "dataset.eval_size" not in chosen:
        dataset = replace(dataset, eval_size=None)
    return replace(config, dataset=dataset)


def for_generation(config: Config, chosen: Collection[str]) -> Config:
    """Returns settings under which every row is sampled, in order, and graded only on request."""
    if not config.algorithm.needs.generator:
        raise UsageError(
            f"algorithm={config.algorithm.name} samples nothing. Leave it out, and give a saved "
            "run as model.name."
        )
    dataset, settings = config.dataset, config.eval
    temperature, samples = settings.temperature, settings.samples
    if not (temperature or "eval.temperature" in chosen):
        temperature = config.sampling.temperature
    if "algorithm.group_size" in chosen and "eval.samples" not in chosen:
        samples = config.algorithm.needs.group_size
    reward = None if dataset.reward == AUTO else dataset.reward
    return replace(
        config,
        dataset=replace(dataset, reward=reward, shuffle=False),
        eval=replace(settings, every=0, temperature=temperature, samples=samples, benchmarks=None),
    )


def is_default_task(dataset: DatasetConfig, chosen: Collection[str]) -> bool:
    """Says whether the rows are arithmetic only because nobody named any."""
    is_named = dataset.path or dataset.mix or any(key in chosen for key in _DATASET_CHOICES)
    return dataset.generate == "arithmetic" and not is_named


def _with_own_task(config: Config, chosen: Collection[str]) -> Config:
    """Gives a saved run the data, reward and lengths that it was trained with."""
    if not (checkpoint := saved_checkpoint(config.model.name)):
        _refuse_other_task(config)
        return config
    settings, saved = asdict(config), starting_settings(checkpoint.path)
    # Arithmetic has a reward even where DPO or SFT was trained on it, and other rows may have none.
    is_arithmetic = dataset_title(saved["dataset"]) == "arithmetic"
    if not (is_arithmetic or any(key.partition(".")[0] == "algorithm" for key in chosen)):
        settings["algorithm"] = saved["algorithm"]
    both_distil = all("teacher" in each["algorithm"] for each in (settings, saved))
    if both_distil and "algorithm.teacher" not in chosen:
        settings["algorithm"]["teacher"] = saved["algorithm"]["teacher"]
    if (
        settings["algorithm"]["name"] != saved["algorithm"]["name"]
        and not saved["dataset"]["reward"]
        and not _environment_of(saved).owner
    ):
        del saved["dataset"]["reward"]  # The run did without one, and this algorithm may not.
    judge = saved["dataset"].pop("judge", {})
    for section, given, values in (
        ("dataset", settings["dataset"], saved["dataset"]),
        ("dataset.judge", settings["dataset"]["judge"], judge),
        ("sampling", settings["sampling"], saved["sampling"]),
        ("environment", settings["environment"], saved.get("environment", {})),
    ):
        given |= {
            key: value
            for key, value in values.items()
            if not any(f"{each}.".startswith(f"{section}.{key}.") for each in chosen)
        }
    return parse_config(settings)


def _environment_of(saved: Mapping[str, Any]) -> EnvironmentConfig:
    return EnvironmentConfig(**saved.get("environment", {}))


def saved_checkpoint(name: str, *, verify: bool = False) -> Checkpoint | None:
    """Returns the checkpoint that a model's name stands for, or None for an ordinary model.

    `verify` reads its weights through, and warns of newer checkpoints that are damaged.
    """
    if not is_saved_run(name):
        return None
    path = Path(name).expanduser().resolve()
    if not (checkpoint := claim_newest(path, (WEIGHTS, MODEL) if verify else ())):
        raise UsageError(f"There is no checkpoint in {path}. Give a single run that saved one.")
    for note in checkpoint.notes if verify else ():
        console.warn(note)
    return checkpoint


def with_source_model(config: Config) -> tuple[Config, Checkpoint | None]:
    """Replaces a run or checkpoint in `model.name` by its source, and returns the checkpoint."""
    if not (checkpoint := saved_checkpoint(config.model.name, verify=True)):
        return config, None
    name = read_object(checkpoint.path / MODEL / SOURCE)["name"]
    name = str(start_model_beside(checkpoint.path, name) or name)
    saved = checkpoint.manifest.config
    tying = saved["model"]["tie_word_embeddings"]
    template = config.model.chat_template
    if not template and saved["model"].get("chat_template"):  # The file that it names may be gone.
        template = str(checkpoint.path / MODEL / "chat_template.jinja")
    model = replace(
        with_own_kwargs(config.model, checkpoint),
        name=name,
        revision=saved["model"].get("revision"),
        tokenizer=str(checkpoint.path / MODEL) if saved["model"].get("tokenizer") else None,
        chat_template=template,
        tie_word_embeddings=tying,
        freeze_vision=saved["model"].get("freeze_vision", True),
        quantize=config.model.quantize or saved["model"].get("quantize"),
    )
    if model.quantize != saved["model"].get("quantize") and not checkpoint.manifest.adapter:
        raise UsageError(
            f"{checkpoint.path} is scored as it was saved. For its score in 4 bits, `rlexp export` "
            "it, and give the export as model.name."
        )
    return replace(config, model=model), checkpoint


def warn_of_other_task(config: Config, checkpoint: Checkpoint) -> None:
    """Warns where a run is scored otherwise than it was in its training."""
    saved = checkpoint.manifest.config
    split = saved["eval"]["every"] and all(
        saved["dataset"][k] == getattr(config.dataset, k) for k in _SPLIT
    )
    # Held-out rows of their own are checked against the training rows as they are read.
    is_checked = (
        has_own_held_out(config.dataset) or (checkpoint.path / MODEL / TRAINED_PROMPTS).exists()
    )
    if scores_own_data(config) and not (split or is_checked):
        console.warn("The run did not hold out these same rows, so it may have trained on them.")
    if _environment_of(saved).is_used and not config.environment.is_used:
        console.warn(
            "The run was trained in an environment, and is scored without one. "
            "`rlexp eval resume=RUN` keeps its own."
        )


def warn_of_edited_reward(config: Config, saved: Checkpoint, found: Mapping[str, str]) -> None:
    """Warns where a run is scored by its own reward file, and that is not what it was."""
    reward, before = config.dataset.reward or "", saved.manifest.identity.get("reward")
    is_own = ".py:" in reward and reward == starting_settings(saved.path)["dataset"]["reward"]
    if is_own and before and found.get("reward", before) != before:
        console.warn(f"The reward {reward} has changed since the run was trained with it.")


def with_own_kwargs(model: ModelConfig, checkpoint: Checkpoint) -> ModelConfig:
    """Returns the model's settings with a checkpoint's arguments for template and processor.

    A saved run keeps those, unless others are given.
    """
    saved, keys = checkpoint.manifest.config["model"], ("chat_template_kwargs", "processor_kwargs")
    return replace(model, **{key: getattr(model, key) or saved.get(key) for key in keys})


def _refuse_other_task(config: Config) -> None:
    """Refuses to give the default task, unasked, to an export that was trained on other rows."""
    manifest = Path(config.model.name, EXPORT_MANIFEST).expanduser()
    if config.dataset.eval_path or not manifest.exists():
        return
    if (trained_on := read_object(manifest).get("dataset", "arithmetic")) != "arithmetic":
        raise UsageError(
            f"{config.model.name} was trained on {trained_on}, so say what to score it on: "
            "dataset=file dataset.path=FILE, or dataset=arithmetic. Or score the run itself."
        )


def scores_own_data(config: Config) -> bool:
    """Says whether a saved run is scored on the dataset that it was trained on."""
    if not (checkpoint := saved_checkpoint(config.model.name)):
        return False
    saved = source_settings(starting_settings(checkpoint.path)["dataset"])
    given = source_settings(asdict(config.dataset))
    return any(_same_rows(ours, theirs) for ours in given for theirs in saved)


def trained_prompts(model: str, config: Config) -> set[bytes]:
    """Returns the hashes of the rows that a run, checkpoint or export, and the config's adapter,
    were trained on."""
    folder = Path(model).expanduser()
    if is_saved_run(model) and (
        saved := [folder] if is_checkpoint(folder) else saved_steps(folder)
    ):
        folder = saved[0] / MODEL
    adapter, hashes = getattr(config.adapter, "path", None), b""
    for each in (folder, *([Path(adapter).expanduser()] if adapter else ())):
        with suppress(OSError):  # Most models have no such file.
            hashes += (each / TRAINED_PROMPTS).read_bytes()
    return {hashes[at : at + HASH_BYTES] for at in range(0, len(hashes), HASH_BYTES)}


def _same_rows(given: Mapping[str, Any], saved: Mapping[str, Any]) -> bool:
    keys = ("generate", "task", "subset", "split")
    if not (saved["path"] and given["path"]):
        return all(saved[key] == given[key] for key in ("path", *keys))
    ours, theirs = (Path(each["path"]).expanduser().resolve() for each in (given, saved))
    if ours.is_file() and theirs.is_file():
        return saved["split"] == given["split"] and filecmp.cmp(ours, theirs, shallow=False)
    moved = not theirs.exists() and ours.name == theirs.name
    return (ours == theirs or moved) and all(saved[key] == given[key] for key in keys[2:])


def show_score(metrics: Metrics, prompts: int) -> None:
    figures = {name.removeprefix("validation/"): value for name, value in metrics.items()}
    if "teacher_kl_stderr" in figures:
        console.say(
            f"KL to the teacher {figures['teacher_kl']:.4f} per token on {prompts:,} prompts; "
            f"standard error {figures['teacher_kl_stderr']:.4f}"
        )
    for match in filter(None, map(SET_SCORE.fullmatch, metrics)):
        if error := metrics.get(f"{match[0]}_stderr"):
            console.say(
                f"{match[1]}: {match[2]} {metrics[match[0]]:.3f}; standard error {error:.3f}"
            )
    if faults := figures.get("agent_faults"):
        if figures.keys().isdisjoint({"reward", "teacher_kl"}):
            raise UsageError("The agent failed in every episode, so there is no score.")
        console.say(f"The agent failed in {faults:,.0f} of the episodes.")
    if "reward_low" not in figures:
        return
    console.say(
        f"Mean reward {figures['reward']:.3f} on {prompts:,} prompts; 95% confidence interval "
        f"{figures['reward_low']:.3f} to {figures['reward_high']:.3f}"
    )
    passes = [f"{name} {value:.3f}" for name, value in figures.items() if name.startswith("pass@")]
    console.say("  ".join([*passes, f"truncated {figures['truncation_rate']:.0%}"]))
