"""The fast path: a model whose attention rlexp owns, so it can be packed and cut across ranks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rlexp.batching.batch import Batch
from rlexp.kernels.copies import fixed_weights
from rlexp.kernels.transfer import Indices, to_device
from rlexp.modeling.attention import IMPLEMENTATION
from rlexp.modeling.base import LanguageModel
from rlexp.modeling.caches.graphed import GraphedCache
from rlexp.modeling.caches.paged import PagedCache
from rlexp.modeling.caches.reads import page_size
from rlexp.modeling.context import zigzag_shard
from rlexp.modeling.decoder import Decoder, PackedDecoder
from rlexp.modeling.fused_layers import fuse_layers
from rlexp.modeling.inputs import PassInputs, during
from rlexp.modeling.logprobs import target_logprobs, tempered
from rlexp.modeling.precision import lowered, using
from rlexp.modeling.recurrent.layers import ADAPTERS, adopt_recurrent_layers
from rlexp.modeling.vision.tower import keep_stock_attention
from rlexp.parallel.collectives import fan_out, stack_parts, sum_parts
from rlexp.parallel.cuts import share
from rlexp.parallel.linear import ParallelLinear
from rlexp.process import heartbeat
from rlexp.types import Distribution

LOGITS_PER_CHUNK = 2**25


def chunk_rows(vocabulary: int, width: int) -> int:
    """Returns for how many tokens logits are made at once, given the head's shape.

    Each chunk reads the whole head and adds to its gradient, so chunks grow with the head.
    """
    return max(1, LOGITS_PER_CHUNK // vocabulary, width // 2)


class PackedModel(LanguageModel):
    recurrences = ADAPTERS
    fuses_layers = True

    def _take_over(self, module: PreTrainedModel) -> None:
        module.set_attn_implementation(IMPLEMENTATION)
        if self.tower:
            keep_stock_attention(module)
        self._is_recurrent = adopt_recurrent_layers(module, self.recurrences)
        if self.fuses_layers:
            fuse_layers(module.get_decoder())

    def _forward(self, batch: Batch, distribution: Distribution, received: Tensor | None) -> Tensor:
        pack, shown = self._pack(batch), self._shown
        shown.check_whole(pack.ids)
        positions = shown.positions(pack.positions, ((pack.ids[r], r) for r in pack.sequence_rows))
        placed = replace(pack, positions=positions)
        own = zigzag_shard(placed, self.mesh.cp, self.device, shown.ahead(pack.ids))
        routing = self.routers.routing(pack, own.rows, self.device)
        inputs = shown.inputs(own.ids, own.positions, self.device)
        hidden = self._hidden(
            replace(inputs, attend=own.attend, received=received, scan=own.scan, routing=routing)
        )
        if not self.mesh.is_last_stage:
            return hidden.to(torch.float32, copy=True)  # FSDP's hooks cannot go on a view
        if self.routers.layers:
            hidden, columns = hidden.tensor_split([-self.routers.width], 1)
            self.routers.note(columns, pack, own.rows, self.mesh.cp)
        wanted = batch.sampled[own.scored]  # An observation's tokens get no logits.
        tokens = own.scored[wanted]
        scored = self._score(
            hidden.index_select(0, self._tensor(own.predicting_rows[wanted])),
            self._tensor(batch.ids[tokens]),
            None if batch.kept is None else batch.kept[tokens],
            distribution,
            self._chunks(tokens, np.flatnonzero(batch.sampled)),
        )
        # A loss may need a whole sequence's sum, so each context-parallel rank gets all tokens.
        whole = scored.new_zeros(len(scored), len(batch.ids))
        return sum_parts(whole.index_copy(1, self._tensor(tokens), scored), self.mesh.cp)

    @contextmanager
    def _decoder(self, prefill_tokens: int, graphs: bool) -> Iterator[Decoder]:
        page = page_size(self.device.type, self.compute_dtype)
        # A graph's padding rows would move the recurrent states of sequences that wait.
        is_graphed = graphs and not self._is_recurrent
        with ExitStack() as stack:
            if is_graphed:
                cache: PagedCache = stack.enter_context(self._graphed(page))
            else:
                cache = PagedCache(self.device, page)
                stack.enter_context(fixed_weights())
            yield PackedDecoder(
                self._relay,
                self._whole_logits,
                self.mesh,
                prefill_tokens,
                cache,
                self.routers,
                lambda: self._shown,
                inference=self._takes_inference_mode(),
            )

    @contextmanager
    def _graphed(self, page: int) -> Iterator[GraphedCache]:
        """Yields the cache that has the last rollout's graphs, with today's weights in place."""
        if not self._keeps_graphs:
            with fixed_weights():
                yield GraphedCache(self.device, page)
            return
        cache = self.graphs = self.graphs or GraphedCache(self.device, page)
        cache.begin()
        with fixed_weights(cache.keep), ExitStack() as stack:
            weights = {each: each for each in self.module.parameters()}
            if self._root.is_sharded:  # FSDP gathers them into new memory each time.
                weights = {p: cache.keep(n, p) for n, p in self.module.named_parameters()}
                for part in self.module.modules():
                    own = part.named_parameters(recurse=False)
                    stack.enter_context(using(part, {name: weights[p] for name, p in own}))
            cache.check_addresses([*weights.values(), *self.module.buffers()], self.mesh.tp)
            yield cache

    @property
    def _keeps_graphs(self) -> bool:
        """Experts are gathered and cast anew for each rollout, and are too large to keep."""
        return not self._experts

    def _takes_inference_mode(self) -> bool:
        """Says whether to decode in inference mode, which makes each operation cheaper.

        Autocast keeps no casts under it, and compiled blocks would need more graphs than allowed.
        """
        return self.compute_dtype == torch.float32 and not self.is_compiled

    def _relay(self, inputs: PassInputs) -> Tensor:
        """Makes one pass through all stages, each in its turn."""
        if (stages := self.mesh.pp).rank > 0:
            inputs = replace(inputs, received=(received := self._blank_input(len(inputs.ids))))
            stages.send_recv(receive=(received, stages.rank - 1))
        if isinstance(cache := inputs.attend, GraphedCache):
            with self._autocast(caches=False):  # A graph would go on reading a cached cast.
                hidden = cache.forward(self._hidden, inputs)
        else:
            hidden = self._hidden(inputs)
        heartbeat.beat()
        if not self.mesh.is_last_stage:
            stages.send_recv(send=(hidden.float().contiguous(), stages.rank + 1))
        return hidden

    def _hidden(self, inputs: PassInputs) -> Tensor:
        """Returns what the model's own forward pass would feed its head, or the next stage.

        The routers' columns come after that, [rows, width].
        """
        stage, received = self._stage, inputs.received
        stage.received = None if received is None else received[:, : stage.width]
        taken: list[Tensor] = []

        def intercept(_head: nn.Module, args: tuple[Any, ...]) -> None:
            taken.append(args[0][0])
            raise _AtHeadError

        hook = self._head.register_forward_pre_hook(intercept)
        with hook, during(inputs), suppress(_AtHeadError):
            ids, positions = inputs.ids[None], inputs.positions.unsqueeze(-2)
            pictures = {"mm_encoder_outputs": inputs.pictures} if inputs.pictures else {}
            self.module(input_ids=ids, position_ids=positions, use_cache=False, **pictures)
        hidden = taken[0] if stage.sent is None else stage.sent
        stage.received = stage.sent = None
        if not self.routers.layers:
            return hidden
        earlier = None if received is None else received[:, stage.width :]
        columns = self.routers.columns(inputs, earlier)
        return torch.cat([hidden.float(), columns], 1)

    def _score(
        self,
        hidden: Tensor,
        targets: Tensor,
        kept: ndarray | None,
        distribution: Distribution,
        chunks: list[slice],
    ) -> Tensor:
        """Returns the fields of TokenLogprobs, [4, rows].

        Logits are made in chunks, and the backward pass recomputes all chunks but the last.
        """

        def score(hidden: Tensor, rows: slice) -> Tensor:
            sizes = None if kept is None else kept[rows]
            with using(self._head, head):
                return self._score_chunk(hidden, targets[rows], sizes, distribution)

        # Autocast would cast the head again for each chunk that is recomputed.
        head, (*earlier, last) = lowered(self._head, self.compute_dtype), chunks
        hidden = fan_out(hidden, self._head.output_group)
        scored = [checkpoint(score, hidden[rows], rows, use_reentrant=False) for rows in earlier]
        return torch.cat([*scored, score(hidden[last], last)], dim=1)

    def _chunks(self, tokens: ndarray, every: ndarray) -> list[slice]:
        """Cuts this rank's scored tokens, which are some of `every`. The last chunk is full.

        It also takes a small remainder, which as a chunk would cost a whole gradient of the head.
        """
        size = chunk_rows(len(self._vocabulary(0)), self._head.in_features)
        last = len(tokens) - size if len(tokens) > size + size // 8 else 0
        return [*(slice(n, min(n + size, last)) for n in range(0, last, size)), slice(last, None)]

    def _score_chunk(
        self, hidden: Tensor, targets: Tensor, kept: ndarray | None, distribution: Distribution
    ) -> Tensor:
        group = self._head.output_group
        first_id = self._vocabulary(group.rank).start
        logits = tempered(self._logits(hidden), distribution, first_id)
        return target_logprobs(logits, targets, kept, distribution, group, first_id)

    def _logits(self, hidden: Tensor) -> Tensor:
        """Returns this rank's logits, with the scaling and soft cap that follow the head."""
        config = self.module.config.get_text_config()
        logits = self._head(hidden).float()
        if factor := getattr(config, "logit_scale", None):
            logits = logits * factor
        if divisor := vars(config).get("logits_scaling"):  # A derived one precedes the head.
            logits = logits / divisor
        if cap := getattr(config, "final_logit_softcapping", None):
            logits = (logits / cap).tanh() * cap
        return logits

    def _whole_logits(self, hidden: Tensor) -> Tensor:
        logits, group = self._logits(hidden), self._head.output_group
        if group.size == 1:
            return logits
        widths = [len(self._vocabulary(rank)) for rank in range(group.size)]
        parts = stack_parts(F.pad(logits, (0, widths[0] - logits.shape[1])), group)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def _vocabulary(self, rank: int) -> range:
        return share(self._head.out_features, rank, self._head.output_group.size)

    @property
    def _head(self) -> ParallelLinear:
        return self.module.get_output_embeddings()

    def _tensor(self, values: Indices) -> Tensor:
        return to_device(values, self.device)


class _AtHeadError(Exception):
    """Leaves the model's own forward pass before it makes any logits."""
