"""The fast path: a model whose attention rlexp owns, so it can be packed and cut across ranks."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlexp.data.packing import micro_batches, pack
from rlexp.modeling.attention import Attend
from rlexp.modeling.base import Choose, LanguageModel
from rlexp.modeling.kv_cache import KVCache
from rlexp.modeling.logprobs import target_logprobs, tempered
from rlexp.modeling.pack_attention import PackAttention
from rlexp.parallel.collectives import fan_out
from rlexp.parallel.shares import share
from rlexp.types import Distribution, Example, TokenLogprobs, Tokens, continuations_of

LOGITS_PER_CHUNK = 2**25


class PackedModel(LanguageModel):
    def logprobs(self, examples: Sequence[Example], distribution: Distribution) -> TokenLogprobs:
        tokens = pack(examples)
        attend = PackAttention(tokens.segments, self.device)
        kept = [size for c in continuations_of(examples) for size in c.kept or ()]
        with self._precision():
            hidden = self._hidden(tokens.ids, self._tensor(tokens.positions), attend)
            hidden = hidden.index_select(0, self._tensor(tokens.predicting_rows))
            scored = self._score(hidden, self._tensor(tokens.targets), kept, distribution)
        return TokenLogprobs(*scored)

    @torch.no_grad()
    def decode(
        self, prompts: Sequence[Tokens], max_new_tokens: int, choose: Choose, prefill_tokens: int
    ) -> None:
        cache = KVCache([len(prompt) for prompt in prompts], max_new_tokens, self.device)
        live = list(range(len(prompts)))
        with self._precision():
            hidden = self._prefill(prompts, cache, prefill_tokens)
            while True:
                chosen = choose(live, self._whole_logits(hidden))
                tokens = {slot: token for slot, token in enumerate(chosen) if token is not None}
                if not tokens:
                    return
                slots = cache.keep(list(tokens))
                live = [live[slot] for slot in slots]
                hidden = self._hidden([tokens[slot] for slot in slots], cache.advance(), cache)

    def _prefill(self, prompts: Sequence[Tokens], cache: KVCache, budget: int) -> Tensor:
        """Fills the cache, and returns the hidden state of each sequence's last prompt token."""
        groups = [(prompt, len(list(same))) for prompt, same in itertools.groupby(prompts)]
        sizes = (size for _, size in groups)
        last: list[Tensor] = []
        for batch in micro_batches([Example(p, ()) for p, _ in groups], budget, split=False):
            tokens = pack(batch)
            rows = [copy for prompt in tokens.prompt_rows for copy in [prompt] * next(sizes)]
            attend: Attend = PackAttention(tokens.segments, self.device)
            attend = cache.recording(attend, sum(map(len, last)), rows)
            hidden = self._hidden(tokens.ids, self._tensor(tokens.positions), attend)
            last.append(hidden[[prompt[-1] for prompt in rows]])
        return torch.cat(last)

    def _hidden(self, ids: Sequence[int], positions: Tensor, attend: Attend) -> Tensor:
        """[tokens, width]: what the model's own forward pass would feed its head."""
        taken: list[Tensor] = []

        def intercept(_head: nn.Module, args: tuple[Any, ...]) -> Tensor:
            taken.append(args[0][0])
            return args[0][:, :0]  # no rows, so that no logits are made

        with self._head.register_forward_pre_hook(intercept):
            self.module(
                input_ids=self._tensor(ids)[None],
                position_ids=positions[None],
                use_cache=False,
                attend=attend,
            )
        return taken[0]

    def _score(
        self, hidden: Tensor, targets: Tensor, kept: list[int], distribution: Distribution
    ) -> Tensor:
        """[2, rows], in chunks whose logits are made again for the backward pass."""
        group, first_id = self.sharding.group, self._vocabulary(self.sharding.group.rank).start

        def score(hidden: Tensor, rows: slice) -> Tensor:
            logits = tempered(self._logits(hidden), distribution, first_id)
            return target_logprobs(logits, targets[rows] - first_id, kept[rows] or None, group)

        hidden = fan_out(hidden, group)
        size = max(1, LOGITS_PER_CHUNK // len(self._vocabulary(0)))
        if len(hidden) <= size:
            return score(hidden, slice(None))
        chunks = [
            checkpoint(score, chunk, slice(i * size, (i + 1) * size), use_reentrant=False)
            for i, chunk in enumerate(hidden.split(size))
        ]
        return torch.cat(chunks, dim=1)

    def _logits(self, hidden: Tensor) -> Tensor:
        """This rank's logits. What models do after the head is redone here; the probe checks it."""
        config = self.module.config.get_text_config()
        logits = self._head(hidden).float()
        if factor := getattr(config, "logit_scale", None):
            logits = logits * factor
        if divisor := getattr(config, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(config, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        return logits

    def _whole_logits(self, hidden: Tensor) -> Tensor:
        logits, group = self._logits(hidden), self.sharding.group
        if group.size == 1:
            return logits
        widths = [len(self._vocabulary(rank)) for rank in range(group.size)]
        parts = group.stack(F.pad(logits, (0, widths[0] - logits.shape[1])))
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def _vocabulary(self, rank: int) -> range:
        shard = self.sharding.shards.get(self._head.weight)
        total = shard.cut.total if shard else len(self._head.weight)
        return share(total, rank, self.sharding.group.size)

    @property
    def _head(self) -> nn.Linear:
        return self.module.get_output_embeddings()

    def _tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, device=self.device)
