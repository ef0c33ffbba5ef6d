"""The packed model, with exact arithmetic in its layers, gradients and optimizer."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from numpy import ndarray
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlexp.batching.micro_batches import Batching
from rlexp.modeling.caches.slots import SlotCache
from rlexp.modeling.exact import functions, gradients
from rlexp.modeling.exact.adamw import ExactAdamW
from rlexp.modeling.exact.arithmetic import Rounded
from rlexp.modeling.exact.attention import ExactAttention
from rlexp.modeling.exact.layers import make_exact
from rlexp.modeling.inputs import PassInputs
from rlexp.modeling.logprobs import tempered
from rlexp.modeling.packed import PackedModel, chunk_rows
from rlexp.modeling.source import context_length
from rlexp.modeling.vision.tower import VisionSpec
from rlexp.parallel.mesh import Mesh
from rlexp.parallel.sharding import Tensors
from rlexp.parallel.tensor import head_share
from rlexp.types import Distribution

PASS_TOKENS = 2048  # where a group is split; another value would give other bits


class ExactModel(PackedModel):
    optimizer = ExactAdamW
    log_softmax = staticmethod(functions.log_softmax)
    _tanh = staticmethod(functions.tanh)

    def __init__(
        self,
        module: PreTrainedModel,
        mesh: Mesh,
        compute_dtype: torch.dtype,
        whole: Collection[str] = (),
        vision: VisionSpec | None = None,
    ) -> None:
        super().__init__(module, mesh, compute_dtype, whole, vision)
        self._accumulator = gradients.GradientAccumulator(self.sharding)
        self._rounded: dict[nn.Module, Rounded] = {}
        make_exact(module, self.sharding, self._accumulator, self._rounded)
        heads = head_share(module.config.get_text_config(), mesh.tp.rank, mesh.tp.size).key_value
        self._exactly = partial(
            ExactAttention, longest=context_length(module.config), kv_heads=heads, group=mesh.tp
        )

    def batching(self, max_tokens: int | None) -> Batching:
        """Gives each example its own pass, so that its rounding does not depend on others."""
        return Batching(PASS_TOKENS, self.mesh.dp_size, isolated=True)

    @contextmanager
    def scoring(self) -> Iterator[None]:
        with super().scoring(), self._steady_weights():
            yield

    @contextmanager
    def decoding(self) -> Iterator[None]:
        with super().decoding(), self._steady_weights():
            yield

    def decoding_bytes(self) -> int:
        return sum(weight.numel() for weight in self.module.parameters()) * torch.float64.itemsize

    def take_gradients(self) -> dict[str, Tensor]:
        return self._accumulator.reduce()

    def norm(self, parts: Tensors) -> Tensor:
        return gradients.norm(self.sharding, parts)

    @contextmanager
    def _steady_weights(self) -> Iterator[None]:
        """Clears the cache of rounded weights on entry and exit, so that an update leaves none."""
        self._rounded.clear()
        yield
        self._rounded.clear()

    def _hidden(self, inputs: PassInputs) -> Tensor:
        assert inputs.attend is not None
        hidden = super()._hidden(replace(inputs, attend=self._exactly(inputs.attend)))
        return hidden.double() if hidden.requires_grad and self.mesh.is_last_stage else hidden

    def _cache(self) -> SlotCache:
        """Returns the only kind of cache that can hand its keys to the exact kernel."""
        return SlotCache(self.device)

    def _chunk_rows(self) -> int:
        """Keeps chunks small, since each rank holds all of a row's logits, in float64."""
        return chunk_rows(self._head.out_features, 0)

    def _score_chunk(
        self, hidden: Tensor, targets: Tensor, kept: ndarray | None, distribution: Distribution
    ) -> Tensor:
        logits = tempered(self._whole_logits(functions.narrowed(hidden)), distribution)
        return functions.token_logprobs(logits, targets, kept, distribution)
