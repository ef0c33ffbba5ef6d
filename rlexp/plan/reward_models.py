"""Opens and checks the reward models that `dataset.reward` names, before any weight is loaded."""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedConfig,
)

from rlexp import console
from rlexp.chat.encoding import Problem
from rlexp.checkpoints.source import sample_hash, sample_of
from rlexp.config.mix import benchmarks_of, is_graded, sources_of
from rlexp.config.schema import Config
from rlexp.datasets.dataset import Dataset
from rlexp.errors import UsageError, did_you_mean
from rlexp.modeling.lora.peft_folder import PEFT_CONFIG
from rlexp.modeling.reward_model import RewardModelSpec, adapter_tensors
from rlexp.modeling.source import context_length, explained_failure, fetch_weights
from rlexp.modeling.stored import TensorFiles
from rlexp.rewards.model_scorer import RewardReader
from rlexp.rewards.recipe import ModelName, read_recipe
from rlexp.tracking.folder import read_object

_CLASSIFIER = "ForSequenceClassification"
_HEAD = r"(score|classifier(\.out_proj)?)\.weight"


@dataclass(frozen=True)
class RewardSource:
    spec: RewardModelSpec
    config: PreTrainedConfig
    now: datetime  # at which its template's clock stands

    @cached_property
    def reader(self) -> RewardReader:
        name, trust = self.spec.name, self.spec.trust_remote_code
        if (adapter := self.spec.adapter) and _find(adapter, "tokenizer_config.json"):
            name = adapter
        with explained_failure(name):
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust)
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise UsageError(f"The reward model {name} has no tokenizer files.")
        limit = min(context_length(self.config), tokenizer.model_max_length)
        return RewardReader(tokenizer, limit, self.now)

    @cached_property
    def parameters(self) -> int:
        with torch.device("meta"):
            return AutoModelForSequenceClassification.from_config(
                self.config, trust_remote_code=self.spec.trust_remote_code
            ).num_parameters()

    def fingerprint(self) -> str:
        """Hashes its template, its label and a sample of its weights, but not its location."""
        files = TensorFiles(fetch_weights(self.spec.name))
        weights = {key: sample_of(files, key) for key in files.blanks}
        added = adapter_tensors(self.spec.adapter) if self.spec.adapter else {}
        weights |= {f"adapter {key}": sample_hash(tensor) for key, tensor in added.items()}
        facts = weights, self.spec.label, self.reader.tokenizer.chat_template
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def named_reward_models(config: Config) -> list[ModelName]:
    graded = filter(is_graded, (config, *benchmarks_of(config).values()))
    sources = (source for each in graded for source in sources_of(each.dataset))
    parts = (part for each in sources for part in read_recipe(each.dataset, 1).parts)
    return list(dict.fromkeys(part.model for part in parts if part.model))


def open_reward_models(config: Config, dtype: str, now: datetime) -> dict[ModelName, RewardSource]:
    trust = config.model.trust_remote_code
    return {model: _open(model, dtype, trust, now) for model in named_reward_models(config)}


def check_lengths(config: Config, models: Iterable[RewardSource], dataset: Dataset[Any]) -> None:
    """Tries each model's template on the longest prompt, and warns if its context is short."""
    new = config.sampling.max_new_tokens
    for model in models:
        rows = (row for row in dataset.rows() if isinstance(row, Problem))
        if not (longest := max(rows, key=lambda row: len(row.ids), default=None)):
            return
        reader = model.reader
        if (length := len(reader.encode(longest.item.prompt, "").ids)) + new > reader.max_length:
            console.warn(
                f"The reward model {model.spec.name} reads {reader.max_length:,} tokens, and a "
                f"prompt has {length:,} before up to {new:,} new ones. A sequence that is too long "
                "for it gets the lowest reward, or dataset.reward_fallback."
            )


def _open(model: ModelName, dtype: str, trust: bool, now: datetime) -> RewardSource:
    if model.name.startswith(("/", ".", "~")) and not Path(model.name).is_dir():
        raise UsageError(f"dataset.reward: there is no model folder {model.name}.")
    with explained_failure(model.name):
        if not _find(model.name, "config.json") and (file := _find(model.name, PEFT_CONFIG)):
            return _open_adapter(model, read_object(Path(file)), dtype, trust, now)
        config = AutoConfig.from_pretrained(model.name, trust_remote_code=trust)
    classes = [*(config.architectures or ()), *getattr(config, "auto_map", ())]
    if classes and not any(name.endswith(_CLASSIFIER) for name in classes):
        raise UsageError(
            f"The reward model {model.name} is a {classes[0]}, which has no head that scores a "
            f"text. Give one that was saved as a ...{_CLASSIFIER}, or serve this one as a judge."
        )
    spec = RewardModelSpec(model.name, _label(model, config), dtype, trust)
    return RewardSource(spec, config, now)


def _open_adapter(
    model: ModelName, stated: dict[str, Any], dtype: str, trust: bool, now: datetime
) -> RewardSource:
    """Opens a reward model saved as an adapter, whose head sets the number of outputs."""
    base, tensors = stated.get("base_model_name_or_path") or "", adapter_tensors(model.name)
    heads = [len(t) for name, t in tensors.items() if re.fullmatch(_HEAD, name)]
    with explained_failure(base):
        config = AutoConfig.from_pretrained(base, trust_remote_code=trust)
    if heads and heads[0] != config.num_labels:
        config.num_labels = heads[0]
    label = _label(model, config)
    return RewardSource(
        RewardModelSpec(base, label, dtype, trust, model.name, config.num_labels), config, now
    )


def _find(name: str, file: str) -> str | None:
    """Returns the path of one of a model's files, if it has that."""
    with suppress(OSError):
        return transformers.utils.cached_file(name, file)
    return None


def _label(model: ModelName, config: PreTrainedConfig) -> int | None:
    labels = {str(name): int(index) for index, name in config.id2label.items()}
    if len(labels) == 1:
        if model.label:
            raise UsageError(
                f"The reward model {model.name} has one score. Leave @{model.label} out."
            )
        return None
    if model.label not in labels:
        raise UsageError(
            f"The reward model {model.name} has the labels {', '.join(labels)}. Name the one whose "
            f"output is the reward: model:{model.name}@LABEL."
            + did_you_mean(model.label or "", labels)
        )
    return labels[model.label]
