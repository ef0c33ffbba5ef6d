"""The built-in generator. It runs on any layout, so it can use the trainer's own weights."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlexp.config.schema import BackendConfig
from rlexp.errors import RunError
from rlexp.generation.admission import AdmissionQueue
from rlexp.generation.session import Completion, Session, TurnRequest
from rlexp.generation.token_choice import draw, has_ended, truncate
from rlexp.generation.vllm.limits import kv_values_per_token
from rlexp.modeling.base import LanguageModel
from rlexp.modeling.decoder import Decoder
from rlexp.modeling.logprobs import tempered
from rlexp.modeling.recurrent.layers import state_values
from rlexp.types import Distribution, Sampling

_CACHE_SHARE = 0.6  # of a GPU's free memory. The rest is for prefills and logits.


@dataclass
class _Draft:
    turn: TurnRequest
    sampling: Sampling
    stream: np.random.Generator
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    kept: list[int] = field(default_factory=list)
    ended: bool = False

    @property
    def next_token(self) -> int | None:
        """The token to feed, or None once the turn is over."""
        return None if self.ended or len(self.ids) == self.turn.max_tokens else self.ids[-1]

    def finish(self, version: int, routes: np.ndarray | None) -> Completion:
        truncated = not self.ended
        return Completion.of(
            self.ids, self.logprobs, self.kept, truncated=truncated, version=version, routes=routes
        )


def free_bytes(device: torch.device) -> int | None:
    """Returns a GPU's free memory, with what torch holds and does not use. A CPU gives None."""
    if device.type != "cuda":
        return None
    return (
        torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    )


@dataclass(frozen=True)
class Engine:
    model: LanguageModel
    config: BackendConfig
    prefill_tokens: int
    tokenizer: Callable[[], Any] | None = None  # is loaded only for stop strings

    @contextmanager
    def session(self, sampling: Sampling, version: int) -> Iterator[Session]:
        """Opens a rollout's session on this rank.

        All replicas must open one, even with no turns, since they gather the weights together. Only
        the last stage sees tokens.
        """
        with self.model.decoding():
            room = self._room()
            with self.model.decoder(self.prefill_tokens, graphs=self.config.cuda_graphs) as decoder:
                queue = AdmissionQueue(decoder, *room, sampling.max_new_tokens)
                yield _Session(self, decoder, queue, sampling, version)

    def _room(self) -> tuple[int, int]:
        """Returns the cache's tokens and sequences, on which all ranks of a replica must agree."""
        model, sequences = self.model, self.config.max_sequences
        # Graphs keep their cache while the trainer needs the memory that is now free.
        is_fixed = self.config.cache_tokens or self.config.cuda_graphs
        if is_fixed or (free := free_bytes(model.device)) is None:
            return self.config.planned_cache_tokens, sequences
        mesh, config, width = model.mesh, model.module.config, model.cache_dtype.itemsize
        room = int(_CACHE_SHARE * (free - model.decoding_bytes()))
        if state := state_values(model.module) * torch.float32.itemsize:  # They get up to half.
            sequences = max(1, min(sequences, room // 2 // state))
        token = kv_values_per_token(config, mesh.tp.size) * width / mesh.pp.size
        own = int((room - sequences * state) / token), sequences
        stages = mesh.pp.all_gather_object(mesh.tp.all_gather_object(own))
        tokens, sequences = np.min(stages, (0, 1)).tolist()
        return tokens, sequences


@dataclass
class _Session:
    """Continuous batching: waiting turns join the running ones as the cache has room."""

    engine: Engine
    decoder: Decoder
    queue: AdmissionQueue
    sampling: Sampling
    version: int
    _running: dict[int, _Draft] = field(default_factory=dict)

    def advance(
        self, turns: Sequence[TurnRequest], ended: Sequence[int], passes: int | None
    ) -> dict[int, Completion]:
        self.queue.release(ended)
        self.queue.add(turns)
        return self.engine.model.call(self._run, passes)

    def _run(self, passes: int | None) -> dict[int, Completion]:
        finished: dict[int, Completion] = {}
        for _ in itertools.islice(itertools.count(), passes):
            for turn in (arrivals := self.queue.admit()):
                stream = np.random.default_rng(turn.key)
                self._running[turn.context] = _Draft(turn, turn.sampling or self.sampling, stream)
            if not self._running:
                break
            prompts = {turn.context: turn.prompt for turn in arrivals}
            pictures = {code: each for turn in arrivals for code, each in turn.pictures.items()}
            with self.engine.model.showing(pictures):
                ended = self.decoder.step(prompts, self._choose)
            done = list(map(self._running.pop, ended))
            for draft in done:
                routes = self.decoder.routes(draft.turn.context)
                finished[draft.turn.context] = draft.finish(self.version, routes)
            self.queue.finish([draft.turn for draft in done])
        return finished

    def _choose(self, running: Sequence[int], logits: Tensor) -> list[int | None]:
        drafts = [self._running[context] for context in running]
        rows = defaultdict[Distribution, list[int]](list)
        for row, draft in enumerate(drafts):
            rows[draft.sampling.distribution].append(row)
        for distribution, own in rows.items():
            own_logits = logits if len(rows) == 1 else logits[own]
            self._extend([drafts[row] for row in own], own_logits, distribution)
        return [draft.next_token for draft in drafts]

    def _extend(self, drafts: list[_Draft], logits: Tensor, distribution: Distribution) -> None:
        """Draws one more token for each draft."""
        model = self.engine.model
        logits = tempered(logits, distribution)
        if distribution.truncates:
            logits, kept = truncate(logits, distribution)
            for draft, size in zip(drafts, kept.tolist(), strict=True):
                draft.kept.append(size)
        logprobs = logits.log_softmax(-1)
        if distribution.temperature == 0:
            tokens = logprobs.argmax(-1)
        else:
            tokens = draw(logprobs, [draft.stream for draft in drafts])
        # Ranks that disagreed once would go on to hang in different collectives.
        tokens = model.mesh.tp.all_gather(tokens)[0]
        chosen = logprobs.gather(-1, tokens[:, None])[:, 0].tolist()
        if np.isnan(chosen).any():
            raise RunError("The model's logits are not finite. Try a lower train.lr.")
        for draft, token, logprob in zip(drafts, tokens.tolist(), chosen, strict=True):
            draft.ids.append(token)
            draft.logprobs.append(logprob)
            draft.ended = has_ended(draft.ids, draft.sampling, self.engine.tokenizer)
