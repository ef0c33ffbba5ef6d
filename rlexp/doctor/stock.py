"""The doctor's baseline: stock transformers, unsharded, in float32, one sequence at a time.

An adapter is put on it by PEFT.
"""

import copy
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlexp.batching.picture_ids import codes_in, pictures_in
from rlexp.doctor.worker import tracing
from rlexp.kernels.nf4 import bitsandbytes
from rlexp.modeling.four_bit import FourBitSpec
from rlexp.modeling.loading import freeze_towers, skeleton
from rlexp.modeling.lora.adapter import is_factor, renamed
from rlexp.modeling.lora.peft_folder import in_own_form, peft_names, write_adapter
from rlexp.modeling.miniature import keep_layers
from rlexp.modeling.source import auto_class, fetch_weights
from rlexp.modeling.stored import quantisation
from rlexp.modeling.tying import set_tying
from rlexp.plan.models import Model
from rlexp.types import Distribution, Example, Logprobs, Tokens, singles

_SEARCH_STEPS = 40


class Bfloat16Products(TorchFunctionMode):
    """Rounds as autocast does, but multiplies in float32, which most CPUs do far faster."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (F.linear, torch.addmm, torch.matmul):
            return _rounded(func(*map(_rounded, args), **(kwargs or {})))
        return func(*args, **(kwargs or {}))


def _rounded(value: Tensor | None) -> Tensor | None:
    return None if value is None else value.bfloat16().float()


class Stock:
    def __init__(self, policy: Model, *, tied: bool, layers: int | None) -> None:
        config = copy.deepcopy(policy.source.config)
        if layers:
            keep_layers(config.get_text_config(), layers)
        if method := quantisation(fetch_weights(policy.source.name, policy.source.revision)):
            config.quantization_config = method | {"dequantize": True}
        self._model = auto_class(config).from_pretrained(
            policy.source.name,
            config=config,
            revision=policy.source.revision,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            trust_remote_code=policy.spec.trust_remote_code,
        )
        _dequantise_layers(self._model)
        self._model.float().eval()  # MXFP4 is dequantised to bfloat16, whatever was asked for.
        if four_bit := policy.spec.four_bit:
            _round_to_nf4(self._model, four_bit)
        if policy.spec.tie_word_embeddings is not None:
            set_tying(self._model, tied=tied)
        self._factors = _add_adapter(self._model, policy) if policy.spec.adapter else {}
        self._vision = policy.spec.vision
        if not (self._vision and self._vision.trains):
            freeze_towers(self._model, ())

    def logprobs(self, examples: Sequence[Example], distribution: Distribution) -> list[Tensor]:
        return [
            _pick(self._logits(one, distribution), one, distribution.temperature)
            for one in singles(examples)
        ]

    def gradients(
        self, examples: Sequence[Example], distribution: Distribution
    ) -> dict[str, Tensor]:
        """Returns the gradients of the mean negative log-probability, in parameter order."""
        count = sum(len(one.continuations[0].ids) for one in singles(examples))
        for one in singles(examples):
            (-self.logprobs([one], distribution)[0].sum() / count).backward()
        named = self._model.named_parameters()  # PEFT names its one adapter "default".
        trained = {n.replace(".default.", "."): p for n, p in named if p.requires_grad}
        found = {n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in trained.items()}
        self._model.zero_grad()
        for ours, (theirs, shape) in self._factors.items():
            if theirs in found:
                found[ours] = in_own_form(ours, found.pop(theirs), shape)
        return found

    @torch.no_grad()
    def trace(self, single: Example) -> dict[str, Tensor]:
        with tracing(self._model) as outputs:
            self._logits(single, Distribution())
        return outputs

    @torch.no_grad()
    def other_temperature(
        self, examples: Sequence[Example], found: Sequence[Logprobs], wanted: Distribution
    ) -> float | None:
        """Returns another temperature if that fits `found` far better than the wanted one."""
        ones = singles(examples)[:2]
        logits = [self._logits(one, wanted) for one in ones]
        target = torch.tensor([value for sequence in found[:2] for value in sequence])

        def misfit(temperature: float) -> float:
            picked = [_pick(rows, one, temperature) for rows, one in zip(logits, ones, strict=True)]
            return (torch.cat(picked) - target).square().mean().item()

        best, factor = wanted.temperature, 2.0
        for _ in range(_SEARCH_STEPS):
            best, factor = min((best, best * factor, best / factor), key=misfit), factor**0.8
        return best if misfit(best) < misfit(wanted.temperature) / 100 else None

    def _logits(self, single: Example, distribution: Distribution) -> Tensor:
        inputs = self._inputs(single.prompt + single.continuations[0].ids[:-1])
        logits = self._model(**inputs, use_cache=False).logits[0, len(single.prompt) - 1 :]
        banned = torch.tensor(distribution.banned, dtype=torch.long)
        return logits.index_fill(1, banned, -torch.inf)[:, : distribution.vocab_size]

    def _inputs(self, sequence: Tokens) -> dict[str, Tensor]:
        ids = torch.tensor([sequence])
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if not (self._vision and (pictures := pictures_in([sequence]))):
            return inputs
        processor, is_feature = self._vision.processor, ids < 0
        images = [pictures[code].decode() for code in codes_in(ids[0].numpy())]
        pixels = processor(processor.token * len(images), images)
        types = {name: is_feature.long() for name in pixels if name.endswith("token_type_ids")}
        return (
            pixels | types | inputs | {"input_ids": ids.where(~is_feature, processor.placeholder)}
        )


def _dequantise_layers(model: Any) -> None:
    """Puts plain layers in the place of bitsandbytes' own, which on a CPU compute in 16 bits."""
    for name, layer in list(model.named_modules()):
        if state := getattr(getattr(layer, "weight", None), "quant_state", None):
            plain = nn.Linear(layer.in_features, layer.out_features, device="meta")
            state.dtype = torch.float32
            values = bitsandbytes().functional.dequantize_4bit(layer.weight.data, state)
            plain.weight, plain.bias = nn.Parameter(values), layer.bias
            model.set_submodule(name, plain)
            model.is_loaded_in_4bit = model.is_quantized = False


def _round_to_nf4(model: Any, four_bit: FourBitSpec) -> None:
    for name, weight in model.named_parameters():
        weight.data = four_bit.values(name, weight.data).contiguous()


def _add_adapter(model: Any, policy: Model) -> dict[str, tuple[str, torch.Size]]:
    """Has PEFT load the run's starting adapter into the model, through a folder as a user would.

    Returns the name that PEFT gives each factor, and its shape in rlexp.
    """
    from peft import PeftModel

    adapter = policy.spec.adapter
    assert adapter is not None
    blanks = skeleton(policy.spec, policy.source.config).named_parameters()
    shapes = {name: blank.shape for name, blank in blanks if is_factor(name)}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        if not adapter.path:
            factors = {name: adapter.seeded(name, shape) for name, shape in shapes.items()}
            write_adapter(Path(folder), adapter, factors, policy.source.name)
        PeftModel.from_pretrained(model, adapter.path or folder, is_trainable=True).eval()
    names = peft_names(adapter)
    return {name: (renamed(name, names), shape) for name, shape in shapes.items()}


def _pick(logits: Tensor, single: Example, temperature: float) -> Tensor:
    ids = torch.tensor(single.continuations[0].ids)
    return (logits / temperature).log_softmax(-1).gather(-1, ids[:, None])[:, 0]
