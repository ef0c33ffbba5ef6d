"""Reads the settings that a run stored, which may be those of an earlier release.

A run resumes as it was trained, so where a default has changed, it keeps the old one.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rlexp.config.schema import EnvironmentConfig, JudgeConfig
from rlexp.text_files import read_bytes

# What a run had, if it is older than the key.
_IMPLIED = {
    "numerics": "fast",
    "train.compile": False,
    "train.minibatches": 1,
    "train.epochs": None,
    "train.staleness": 0,
    "algorithm.custom_advantages": None,
    "algorithm.custom_loss": None,
    "dataset.reward_workers": None,
    "dataset.reward_format": "auto",
    "dataset.eval_subset": None,
    "dataset.eval_pick": "unseen",
    "dataset.encoding": None,
    "dataset.mix": None,
    "model.revision": None,
    "model.tokenizer": None,
    "model.chat_template": None,
    "model.chat_template_kwargs": None,
    "sampling.stop": None,
    "cluster.parallel_jobs": 1,
    "checkpoint.keep_best": 0,
    "eval.patience": None,
    "eval.pass_part": None,
    "adapter.name": "none",
    "parallelism.shard_size": None,
    "backend.offload_optimizer": False,
    "backend.cuda_graphs": False,
    "dataset.reward_devices": 1,
    **{f"dataset.judge.{key}": value for key, value in asdict(JudgeConfig()).items()},
    **{f"environment.{key}": value for key, value in asdict(EnvironmentConfig()).items()},
}


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested settings by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= (
            flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


def by_dotted_key(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns stored settings in a form that compares with those of any release."""
    return _IMPLIED | flatten(upgraded(settings))


def upgraded(settings: dict[str, Any], *, read_files: bool = False) -> dict[str, Any]:
    """Writes out what settings from before `dataset.encoding` left to the defaults of their day."""
    if "encoding" in (dataset := settings.get("dataset", {"encoding": None})):
        return settings
    sources = [dataset, *(dataset.get("mix") or ())]
    has_own = any(each.get("eval_path") or each.get("eval_split") for each in sources)
    dataset = dataset | {"eval_pick": "first" if has_own else "unseen"}
    if read_files:
        mix = dataset.get("mix") and list(map(_with_encoding, dataset["mix"]))
        dataset = _with_encoding(dataset) | {"mix": mix}
    if dataset.get("judge", {}).get("key_variable") == "OPENAI_API_KEY":  # Any address got it.
        dataset["judge"] = dataset["judge"] | {"key_variable": None}
    train = {"minibatches": 1} | settings.get("train", {})
    return settings | {"dataset": {"encoding": None} | dataset, "train": train}


def _with_encoding(source: dict[str, Any]) -> dict[str, Any]:
    """Names Windows-1252 for a text file that is no Unicode, since that is how it was read."""
    file = Path(source.get("path") or "").expanduser()
    if not file.is_file() or ".parquet" in file.suffixes:
        return source
    try:
        (data := read_bytes(file)).decode(json.detect_encoding(data))
    except UnicodeError:
        return source | {"encoding": "cp1252"}
    return source
