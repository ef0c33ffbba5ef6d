"""The packed model, with exact arithmetic in each of its seams."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlexp.data.batching import MicroBatch, deal, parts_of
from rlexp.modeling.attention import Attend
from rlexp.modeling.exact import functions, gradients
from rlexp.modeling.exact.adamw import ExactAdamW
from rlexp.modeling.exact.arithmetic import Rounded
from rlexp.modeling.exact.attention import ExactAttention
from rlexp.modeling.exact.layers import make_exact
from rlexp.modeling.logprobs import tempered
from rlexp.modeling.packed import PackedModel
from rlexp.modeling.source import context_length
from rlexp.parallel.mesh import Mesh
from rlexp.parallel.sharding import Tensors
from rlexp.parallel.tensor import head_share
from rlexp.types import Distribution, Example

PASS_TOKENS = 2048  # where a group is split; another value would give other bits


class ExactModel(PackedModel):
    optimizer = ExactAdamW
    log_softmax = staticmethod(functions.log_softmax)
    _tanh = staticmethod(functions.tanh)

    def __init__(self, module: PreTrainedModel, mesh: Mesh, compute_dtype: torch.dtype) -> None:
        super().__init__(module, mesh, compute_dtype)
        self._ledger = gradients.Ledger(self.sharding)
        self._rounded: dict[nn.Module, Rounded] = {}
        make_exact(module, self.sharding, self._ledger, self._rounded)
        heads = head_share(module.config.get_text_config(), mesh.tp.rank, mesh.tp.size).key_value
        self._exactly = partial(
            ExactAttention, longest=context_length(module.config), kv_heads=heads, group=mesh.tp
        )

    def run(self, *args: Any, **options: Any) -> None:
        with self._steady_weights():
            super().run(*args, **options)

    @contextmanager
    def decoding(self) -> Iterator[None]:
        with super().decoding(), self._steady_weights():
            yield

    def take_gradients(self) -> dict[str, Tensor]:
        return self._ledger.close()

    def norm(self, parts: Tensors) -> Tensor:
        return gradients.norm(self.sharding, parts)

    @contextmanager
    def _steady_weights(self) -> Iterator[None]:
        """Rounded copies last only while no update can come."""
        self._rounded.clear()
        yield
        self._rounded.clear()

    def _deal(
        self, examples: Sequence[Example], budget: int, *, split: bool
    ) -> list[list[MicroBatch]]:
        """One example in each pass, or its gradient's rounding would depend on its neighbours."""
        parts = parts_of(examples, PASS_TOKENS, split=split)
        return deal(parts, 1, split=False, ranks=self.mesh.dp_size)

    def _hidden(
        self, ids: Sequence[int], positions: Tensor, attend: Attend, received: Tensor | None
    ) -> Tensor:
        hidden = super()._hidden(ids, positions, self._exactly(attend), received)
        return hidden.double() if hidden.requires_grad and self.mesh.is_last_stage else hidden

    def _logits_per_row(self) -> int:
        return self._head.out_features

    def _score_chunk(
        self, hidden: Tensor, targets: Tensor, kept: list[int] | None, distribution: Distribution
    ) -> Tensor:
        logits = tempered(self._whole_logits(functions.narrowed(hidden)), distribution)
        return functions.token_logprobs(logits, targets, kept, distribution)
