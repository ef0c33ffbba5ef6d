"""Looks for the settings nearest to a run's own with which it fits on given hardware."""

import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedConfig

from rlexp.config.limits import check_layout
from rlexp.config.schema import Config, LoraConfig, VllmConfig
from rlexp.console import held_warnings
from rlexp.errors import UsageError
from rlexp.modeling.loading import ModelSpec
from rlexp.plan.adapters import plan_adapter
from rlexp.plan.hardware import place
from rlexp.plan.memory.estimate import Estimator, Hardware, MemoryEstimate
from rlexp.plan.memory.lengths import Lengths
from rlexp.plan.models import fitted, in_four_bits
from rlexp.plan.reward_models import named_reward_models

Changes = dict[str, Any]  # by dotted key

_OFFLOAD: Changes = {"parallelism.cpu_offload": True}
_LORA: Changes = {"adapter": "lora"}
_NF4: Changes = {"model.quantize": "nf4"}
_REWARD_GPU: Changes = {"dataset.reward_devices": 1}
_MOST_RANKS = 1024
_FEWEST_TOKENS = 512  # in a pass. Fewer would leave a GPU idle.


@dataclass(frozen=True)
class Remedy:
    changes: Changes
    estimate: MemoryEstimate

    @property
    def overrides(self) -> list[str]:
        return [
            f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in self.changes.items()
        ]


class FitSearch:
    def __init__(
        self,
        config: Config,
        model: PreTrainedConfig,
        spec: ModelSpec,
        device: str,
        lengths: Lengths,
        hardware: Hardware,
        estimator: Estimator,
    ) -> None:
        self._config, self._model, self._spec, self._device = config, model, spec, device
        self._lengths, self._hardware = lengths, hardware
        self._estimator = estimator

    def remedies(self) -> dict[str, Remedy]:
        """Returns the nearest settings of each kind that fit, by what they cost.

        Settings that cost only time come first, and if there are any, no others are offered.
        """
        if remedy := self._first([{}]):
            return {"the same training": remedy}
        on_gpus, layout = self._device == "cuda", self._config.parallelism
        if on_gpus and (remedy := self._first(self._layouts(layout.ranks))):
            return {"the same training, in another layout": remedy}
        offloads = [_OFFLOAD] if on_gpus and not layout.cpu_offload else []
        kinds: dict[str, Iterable[Changes]] = {"the same training, offloaded": offloads}
        if not self._spec.adapter:
            kinds["an adapter"] = [_LORA, *(_LORA | each for each in offloads)]
        if not self._spec.four_bit:
            four_bits = _NF4 if self._spec.adapter else _LORA | _NF4
            kinds["an adapter on a 4-bit base"] = [four_bits, *(four_bits | o for o in offloads)]
        if on_gpus:
            kinds["the same training, on more GPUs"] = self._more_gpus()
        found = {kind: self._first(choices) for kind, choices in kinds.items()}
        return {kind: remedy for kind, remedy in found.items() if remedy}

    def _first(self, choices: Iterable[Changes]) -> Remedy | None:
        for choice in choices:
            try:
                with held_warnings():  # They are about settings that the user has not chosen.
                    remedy = self._with_savings(choice)
            except UsageError:  # The model or the generator cannot take those settings.
                continue
            if remedy:
                return remedy
        return None

    def _with_savings(self, choice: Changes) -> Remedy | None:
        config, spec = _changed(self._config, choice), self._spec
        layout = config.parallelism
        check_layout(layout)
        if layout.ranks_per_replica != self._config.parallelism.ranks_per_replica:
            spec = fitted(spec, self._model, layout)
        if "adapter" in choice:
            spec = replace(spec, adapter=plan_adapter(config, spec, self._model))
        if "model.quantize" in choice:
            spec = in_four_bits(config, spec, self._model)
        placement = place(config, self._model, spec, self._device)
        for savings in self._savings(config):
            trial = _changed(config, savings)
            estimate = self._estimator.estimate(trial, spec, placement, self._lengths)
            if not estimate.shortfalls(self._hardware):
                return Remedy(choice | savings, estimate)
        return None

    def _savings(self, config: Config) -> list[Changes]:
        """Returns the ways to trade time for memory, those with the fewest changes first."""
        train, backend, options = config.train, config.backend, dict[str, list[Any]]()
        if not train.activation_checkpointing:
            options["train.activation_checkpointing"] = [True]
        options["train.micro_batch_tokens"] = _halvings(train.most_pass_tokens, _FEWEST_TOKENS)
        if isinstance(backend, VllmConfig) and self._device == "cuda":
            options["backend.memory_fraction"] = [n / 20 for n in range(18, 1, -1)]
            if backend.colocated and not (
                backend.offload_optimizer or config.parallelism.cpu_offload
            ):
                options["backend.offload_optimizer"] = [True]
        else:
            tokens = backend.planned_cache_tokens
            options["backend.cache_tokens"] = _halvings(tokens, self._lengths.longest)
        products = itertools.product(*([None, *values] for values in options.values()))
        ways = ({k: v for k, v in zip(options, each, strict=True) if v} for each in products)
        return sorted(ways, key=len)

    def _more_gpus(self) -> Iterator[Changes]:
        """Yields larger layouts, also with a GPU of its own for a reward model that shares one."""
        shares = named_reward_models(self._config) and self._config.dataset.reward_devices == 0
        if shares:
            yield _REWARD_GPU
        for layout in self._larger_layouts():
            yield from (layout, layout | _REWARD_GPU) if shares else (layout,)

    def _larger_layouts(self) -> Iterator[Changes]:
        ranks = self._config.parallelism.ranks
        while (ranks := 2 * ranks) <= _MOST_RANKS:
            yield from self._layouts(ranks)

    def _layouts(self, ranks: int) -> Iterator[Changes]:
        """Tries data, then tensor, then context parallelism on so many GPUs."""
        layout, per_node = self._config.parallelism, self._hardware.gpus_per_node
        tp_sizes = [
            layout.tp_size * n for n in (1, 2, 4, 8) if n == 1 or layout.tp_size * n <= per_node
        ]
        cp_sizes = [layout.cp_size * n for n in (1, 2, 4, 8)]
        for cp_size, tp_size in itertools.product(cp_sizes, tp_sizes):
            sizes = {"world_size": ranks, "tp_size": tp_size, "cp_size": cp_size}
            yield {f"parallelism.{k}": v for k, v in sizes.items() if v != getattr(layout, k)}


def _changed(config: Config, changes: Changes) -> Config:
    for key, value in changes.items():
        section, _, name = key.partition(".")
        new: Any = replace(getattr(config, section), **{name: value}) if name else LoraConfig()
        config = replace(config, **{section: new})
    return config


def _halvings(value: int, least: int) -> list[int]:
    return [value >> times for times in range(1, 6) if value >> times >= least]
