"""The packed model, with exact arithmetic in its layers, loss, gradients and optimizer."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from transformers import PreTrainedModel

from rlexp import console
from rlexp.batching.micro_batches import Batching
from rlexp.files.pictures import Picture
from rlexp.kernels.nf4 import value_count
from rlexp.kernels.transfer import Indices, to_device
from rlexp.modeling.decoder import Decoder
from rlexp.modeling.exact import gradients
from rlexp.modeling.exact.adamw import ExactAdamW
from rlexp.modeling.exact.attention import ExactAttention, TowerAttention
from rlexp.modeling.exact.experts import ExactExperts
from rlexp.modeling.exact.layers import make_exact
from rlexp.modeling.exact.linear import Arithmetic
from rlexp.modeling.exact.operations import ExactOperations
from rlexp.modeling.exact.products import SLICES
from rlexp.modeling.exact.recurrence import ADAPTERS
from rlexp.modeling.inputs import PassInputs
from rlexp.modeling.logprobs import EXCLUDED, pool_total, tempered, with_pool
from rlexp.modeling.packed import PackedModel, chunk_rows
from rlexp.modeling.vision.features import EncodedPicture
from rlexp.modeling.vision.tower import VisionSpec
from rlexp.parallel.mesh import Mesh
from rlexp.parallel.sharding import Tensors
from rlexp.types import Distribution

# Other values would give other bits.
PASSES = Batching(768, stretch=2048, fixed=True)
_PROBABILITY_BITS = 16  # The routers' probabilities then add up exactly, over 256 layers.


class ExactModel(PackedModel):
    optimizer = ExactAdamW
    experts = ExactExperts
    recurrences = ADAPTERS
    fuses_layers = False

    def __init__(
        self,
        module: PreTrainedModel,
        mesh: Mesh,
        dtype: str,
        whole: Collection[str] = (),
        vision: VisionSpec | None = None,
    ) -> None:
        """`dtype` is the precision of the linear layers' products. All else is in float32."""
        self.operations, self._is_watched = ExactOperations(), False
        super().__init__(module, mesh, torch.float32, whole, vision)
        self._accumulator = gradients.GradientAccumulator(self.sharding)
        self._arithmetic = Arithmetic(SLICES[dtype], self._accumulator)
        self.routers.rounding = _rounded_probabilities
        make_exact(module, self._arithmetic)

    def batching(self, max_tokens: int | None) -> Batching:
        """Fixes the passes, since a weight's gradient is rounded once for each."""
        return replace(PASSES, replicas=self.mesh.dp_size)

    @contextmanager
    def scoring(self) -> Iterator[None]:
        known = set(self.operations.strangers)
        with super().scoring(), self.numerics():
            yield
        if new := sorted(self.operations.strangers - known):
            console.warn(
                f"numerics=exact has no form of {', '.join(new)}, so this run's last bits may "
                "differ on another processor."
            )

    def encode(self, pictures: Sequence[Picture]) -> list[EncodedPicture]:
        with TowerAttention():
            return super().encode(pictures)

    @contextmanager
    def decoder(self, prefill_tokens: int, *, graphs: bool = False) -> Iterator[Decoder]:
        """Keeps the weights' slices. A graph cannot wait for the sizes of the experts' products."""
        self._arithmetic.cache = {}
        try:
            with super().decoder(prefill_tokens, graphs=graphs and not self._experts) as decoder:
                yield decoder
        finally:
            self._arithmetic.cache = None

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.float64

    def decoding_bytes(self) -> int:
        own = sum(map(value_count, self.module.parameters()))
        return own * self._arithmetic.slices + super().decoding_bytes()

    def take_gradients(self) -> dict[str, Tensor]:
        return self._accumulator.reduce()

    def norm(self, parts: Tensors) -> Tensor:
        return gradients.norm(self.sharding, parts)

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right.mT

    @contextmanager
    def numerics(self) -> Iterator[Any]:
        if self._is_watched:
            yield
            return
        self._is_watched = True
        try:
            with self.operations:
                yield
        finally:
            self._is_watched = False

    def _takes_inference_mode(self) -> bool:
        """Inference mode would hand `ExactOperations` composite operations, which it lacks."""
        return False

    def _hidden(self, inputs: PassInputs) -> Tensor:
        assert inputs.attend is not None
        return super()._hidden(replace(inputs, attend=ExactAttention(inputs.attend, self.mesh.tp)))

    @property
    def _keeps_graphs(self) -> bool:
        """The weights' slices are made anew for each rollout."""
        return False

    def _chunks(self, tokens: ndarray, every: ndarray) -> list[slice]:
        """Cuts the pass's tokens alike under any layout. A rank holds all of a row's logits."""
        size = chunk_rows(self._head.out_features, 0)
        edges = [0, *tokens.searchsorted(every[size::size]).tolist(), len(tokens)]
        return [slice(*pair) for pair in itertools.pairwise(edges)]

    def _score_chunk(
        self, hidden: Tensor, targets: Tensor, kept: ndarray | None, distribution: Distribution
    ) -> Tensor:
        logits = tempered(self._whole_logits(hidden), distribution)
        return _token_logprobs(logits, targets, kept, distribution)


def _token_logprobs(
    logits: Tensor, targets: Tensor, kept: Indices | None, distribution: Distribution
) -> Tensor:
    """Returns the fields of TokenLogprobs, [4, rows], by the operations that the sampler uses."""
    logprobs, columns = logits.log_softmax(-1), targets[:, None]
    sampled = untruncated = logprobs.gather(-1, columns)
    if pool := distribution.pooled:
        untruncated = with_pool(sampled, pool_total(logprobs, pool), columns, pool)
    forced = entropy = torch.zeros_like(sampled)
    if distribution.with_entropy:
        entropy = -(logprobs.exp() * logprobs).sum(-1, keepdim=True)
    if distribution.truncates and kept is not None and len(kept):
        most = int(np.max(kept))
        rivals = logits.detach().scatter(-1, columns, EXCLUDED).topk(most).indices
        places = torch.arange(1, most + 1, device=logits.device)
        inside = places < to_device(kept, logits.device)[:, None]
        allowed = torch.zeros_like(logits, dtype=torch.bool).scatter_(-1, rivals, inside)
        allowed.scatter_(-1, columns, True)
        sampled = logits.masked_fill(~allowed, EXCLUDED).log_softmax(-1).gather(-1, columns)
    return torch.stack([sampled, untruncated, forced, entropy])[..., 0]


def _rounded_probabilities(values: Tensor) -> Tensor:
    """Rounds the values, and leaves their gradient as it is."""
    coarse = (values.detach() * 2.0**_PROBABILITY_BITS).round() * 2.0**-_PROBABILITY_BITS
    return coarse + (values - values.detach())
