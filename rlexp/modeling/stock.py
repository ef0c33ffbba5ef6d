"""The plain path, for models that cannot be packed: their own attention, cache and head."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from rlexp.batching.batch import Batch
from rlexp.batching.micro_batches import Batching
from rlexp.kernels.copies import fixed_weights
from rlexp.kernels.transfer import to_device
from rlexp.modeling.base import LanguageModel
from rlexp.modeling.decoder import Choose, Decoder
from rlexp.modeling.inputs import PassInputs, during
from rlexp.modeling.logprobs import target_logprobs, tempered
from rlexp.parallel.groups import SingleGroup
from rlexp.parallel.tensor import VOCABULARY
from rlexp.process import heartbeat
from rlexp.types import Distribution, Tokens


class StockModel(LanguageModel):
    uncut_kinds = (VOCABULARY,)  # Its own pass makes the logits.

    def batching(self, max_tokens: int | None) -> Batching:
        """Asks for the smallest micro-batches, as all replicas must make equally many passes."""
        return super().batching(1)

    def _forward(self, batch: Batch, distribution: Distribution, received: Tensor | None) -> Tensor:
        singles = (batch.take([range(index, index + 1)]) for index in range(len(batch.lengths)))
        return torch.cat([self._score(single, distribution) for single in singles], dim=1)

    @contextmanager
    def _decoder(self, prefill_tokens: int, graphs: bool) -> Iterator[Decoder]:
        with fixed_weights():
            yield _StockDecoder(self._decode_group)

    def _score(self, single: Batch, distribution: Distribution) -> Tensor:
        pack = self._pack(single)  # The pack of one sequence is the plain sequence.
        (tokens,) = single.sampled.nonzero()
        ids, rows, targets = (
            to_device(each, self.device)
            for each in (pack.ids, pack.predicting_rows[tokens], single.ids[tokens])
        )
        mask = torch.ones_like(ids[None])
        every = np.arange(len(ids))
        routing = self.routers.routing(pack, every, self.device)
        with during(inputs := PassInputs(ids, to_device(every, self.device), routing=routing)):
            output = self.module(input_ids=ids[None], attention_mask=mask, use_cache=False)
        if self.routers.layers:
            self.routers.note(self.routers.columns(inputs), pack, every, self.mesh.cp)
        logits = tempered(output.logits[0, rows], distribution)
        kept = None if single.kept is None else single.kept[tokens]
        scored = target_logprobs(logits, targets, kept, distribution, SingleGroup())
        whole = scored.new_zeros(len(scored), len(single.ids))
        return whole.index_copy(1, to_device(tokens, self.device), scored)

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


class _StockDecoder:
    """Runs each turn to its end, from the sequence's start, since `generate` cannot pause."""

    page: int | None = None

    def __init__(self, decode_group: Callable[[Tokens, list[int], int, Choose], None]) -> None:
        self._decode_group, self._tokens = decode_group, 0

    def reserve(self, tokens: int, longest: int) -> None:
        self._tokens = longest

    def step(self, arrivals: Mapping[int, Tokens], choose: Choose) -> list[int]:
        # One prompt at a time needs no padding, which recurrent layers would read as text.
        for prompt, same in itertools.groupby(arrivals, arrivals.__getitem__):
            self._decode_group(prompt, list(same), self._tokens - len(prompt), choose)
        return list(arrivals)

    def drop(self, sequences: Iterable[int]) -> None:
        """Does nothing, since this decoder holds no state between turns."""

    def routes(self, sequence: int) -> None:
        """Returns None, since `generate` does not say where tokens went."""


class _AllEndedError(Exception):
    """Leaves `generate` as soon as no sequence is left."""
