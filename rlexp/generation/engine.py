"""The built-in generator. It runs on any layout, so it can use the trainer's own weights."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlexp.config.schema import BackendConfig
from rlexp.data.micro_batches import balance
from rlexp.errors import RunError
from rlexp.generation.sampler import draw, truncate
from rlexp.generation.stopping import has_ended
from rlexp.generation.vllm_limits import kv_bytes_per_token
from rlexp.modeling.base import LanguageModel
from rlexp.modeling.logprobs import tempered
from rlexp.types import Completion, Request, Sampling, Tokens

_CACHE_SHARE = 0.6  # of a GPU's free memory. The rest is for prefills and logits.


@dataclass
class _Draft:
    prompt: Tokens
    stream: np.random.Generator
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    kept: list[int] = field(default_factory=list)
    ended: bool = False

    def finish(self, version: int) -> Completion:
        kept = tuple(self.kept) or None
        return Completion(tuple(self.ids), tuple(self.logprobs), kept, not self.ended, version)


def assign_requests(
    requests: Sequence[Request], sampling: Sampling, replicas: int
) -> list[list[int]]:
    """Returns the indices of each replica's requests, balanced by the tokens that they may take."""
    costs = [len(r.prompt) + r.samples * sampling.max_new_tokens for r in requests]
    return balance(costs, replicas)


def free_bytes(device: torch.device) -> int | None:
    """Returns a GPU's free memory, with what torch holds and does not use. A CPU gives None."""
    if device.type != "cuda":
        return None
    return (
        torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    )


def _drafts(request: Request) -> list[_Draft]:
    streams = (np.random.default_rng([*request.key, i]) for i in range(request.samples))
    return [_Draft(request.prompt, stream) for stream in streams]


@dataclass(frozen=True)
class Engine:
    model: LanguageModel
    config: BackendConfig
    prefill_tokens: int
    tokenizer: Callable[[], Any] | None = None  # is loaded only for stop strings

    def complete(
        self, requests: Sequence[Request], sampling: Sampling, version: int
    ) -> list[list[Completion]]:
        """Samples a group for each of this replica's requests. Only the last stage sees tokens.

        All replicas must call it, even with no requests, since they gather the weights together.
        """
        groups = [_drafts(request) for request in requests]
        with self.model.decoding():
            for wave in self._waves(groups, sampling.max_new_tokens, self._cache_tokens()):
                prompts = [draft.prompt for draft in wave]
                choose = partial(self._choose, wave, sampling)
                self.model.decode(prompts, sampling.max_new_tokens, choose, self.prefill_tokens)
        return [[draft.finish(version) for draft in group] for group in groups]

    def _cache_tokens(self) -> int:
        """Returns the KV cache's size, on which all ranks of a replica must agree."""
        model = self.model
        if self.config.cache_tokens or (free := free_bytes(model.device)) is None:
            return self.config.planned_cache_tokens
        mesh, config, width = model.mesh, model.module.config, model.compute_dtype.itemsize
        free -= model.decoding_bytes()
        token = kv_bytes_per_token(config, mesh.tp.size) * width / mesh.pp.size
        own = int(_CACHE_SHARE * free / token)
        return min(mesh.pp.all_gather_object(min(mesh.tp.all_gather_object(own))))

    def _waves(
        self, groups: Sequence[list[_Draft]], new_tokens: int, cache_tokens: int
    ) -> Iterator[list[_Draft]]:
        """Yields batches that fit the KV cache. A group is split only if it alone does not fit."""

        def capacity(longest: _Draft) -> int:
            fitting = cache_tokens // (len(longest.prompt) + new_tokens)
            return max(1, min(fitting, self.config.max_sequences))

        waiting = sorted(groups, key=lambda group: len(group[0].prompt), reverse=True)
        wave: list[_Draft] = []
        for group in waiting:
            if wave and len(wave) + len(group) > capacity(wave[0]):
                yield wave
                wave = []
            wave += group
            while len(wave) > (size := capacity(wave[0])):
                yield wave[:size]
                wave = wave[size:]
        if wave:
            yield wave

    def _choose(
        self, wave: Sequence[_Draft], sampling: Sampling, live: Sequence[int], logits: Tensor
    ) -> list[int | None]:
        drafts, distribution = [wave[index] for index in live], sampling.distribution
        logits = tempered(logits, distribution)
        if distribution.truncates:
            logits, kept = truncate(logits, distribution)
            for draft, size in zip(drafts, kept.tolist(), strict=True):
                draft.kept.append(size)
        logprobs = self.model.log_softmax(logits)
        if distribution.temperature == 0:
            tokens = logprobs.argmax(-1)
        else:
            tokens = draw(logprobs, [draft.stream for draft in drafts])
        # Ranks that disagreed once would go on to hang in different collectives.
        tokens = self.model.mesh.tp.all_gather(tokens)[0]
        chosen = logprobs.gather(-1, tokens[:, None])[:, 0].tolist()
        if np.isnan(chosen).any():
            raise RunError("The model's logits are not finite. Try a lower train.lr.")

        following: list[int | None] = []
        for draft, token, logprob in zip(drafts, tokens.tolist(), chosen, strict=True):
            draft.ids.append(token)
            draft.logprobs.append(logprob)
            draft.ended = has_ended(draft.ids, sampling, self.tokenizer)
            full = len(draft.ids) == sampling.max_new_tokens
            following.append(None if draft.ended or full else token)
        return following
