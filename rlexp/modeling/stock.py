"""The plain path, for models that cannot be packed: their own attention, cache and head."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from rlexp import heartbeat
from rlexp.data.batch import Batch
from rlexp.data.micro_batches import Batching
from rlexp.data.packing import pack_batch
from rlexp.kernels.transfer import to_device
from rlexp.modeling.base import Choose, LanguageModel
from rlexp.modeling.logprobs import target_logprobs, tempered
from rlexp.types import Distribution, Tokens


class StockModel(LanguageModel):
    def batching(self, max_tokens: int) -> Batching:
        """Asks for the smallest micro-batches, as all replicas must make equally many passes."""
        return super().batching(1)

    def _forward(self, batch: Batch, distribution: Distribution, received: Tensor | None) -> Tensor:
        singles = (batch.take([range(index, index + 1)]) for index in range(len(batch.lengths)))
        return torch.cat([self._score(single, distribution) for single in singles], dim=1)

    def _decode(
        self, prompts: Sequence[Tokens], max_new_tokens: int, choose: Choose, prefill_tokens: int
    ) -> None:
        # One prompt at a time needs no padding, which recurrent layers would read as text.
        for prompt, same in itertools.groupby(range(len(prompts)), key=prompts.__getitem__):
            self._decode_group(prompt, list(same), max_new_tokens, choose)

    def _score(self, single: Batch, distribution: Distribution) -> Tensor:
        pack = pack_batch(single)  # The pack of one sequence is the plain sequence.
        ids, rows = to_device(pack.ids, self.device), to_device(pack.predicting_rows, self.device)
        mask = torch.ones_like(ids[None])
        output = self.module(input_ids=ids[None], attention_mask=mask, use_cache=False)
        logits = tempered(output.logits[0, rows], distribution)
        targets = to_device(single.ids, self.device)
        return target_logprobs(logits, targets, single.kept, distribution, self.mesh.tp)

    def _decode_group(
        self, prompt: Tokens, sequences: list[int], max_new_tokens: int, choose: Choose
    ) -> None:
        """Forces `choose`'s tokens on `generate`, since only that knows every kind of cache."""
        live = list(range(len(sequences)))

        def dictate(_ids: Tensor, logits: Tensor) -> Tensor:
            chosen = choose([sequences[row] for row in live], logits[live])
            tokens = {row: t for row, t in zip(live, chosen, strict=True) if t is not None}
            live[:] = tokens
            if not live:
                raise _AllEndedError
            forced = [tokens.get(row, 0) for row in range(len(sequences))]
            heartbeat.beat()
            return torch.zeros_like(logits).scatter_(1, to_device(forced, self.device)[:, None], 1)

        ids = torch.tensor([prompt] * len(sequences), device=self.device)
        self.module.generation_config = GenerationConfig()  # no penalty or stop of the model's own
        try:
            self.module.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=max_new_tokens,
                do_sample=False,
                synced_gpus=False,
                logits_processor=LogitsProcessorList([dictate]),
            )
        except _AllEndedError:
            return


class _AllEndedError(Exception):
    """Leaves `generate` as soon as no sequence is left."""
