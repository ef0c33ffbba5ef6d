"""Decoding a step at a time, so that sequences can join, pause for a tool, and go on."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rlexp.batching.batch import Batch
from rlexp.batching.micro_batches import fill
from rlexp.batching.packing import Segment, pack_batch, rows_of
from rlexp.kernels.transfer import to_device
from rlexp.modeling.caches.paged import PagedCache
from rlexp.modeling.caches.starts import FedTokens
from rlexp.modeling.caches.states import StateCache
from rlexp.modeling.inputs import PassInputs
from rlexp.modeling.pack_attention import PackAttention
from rlexp.modeling.routing import Routers
from rlexp.modeling.vision.features import Shown
from rlexp.parallel.mesh import Mesh
from rlexp.types import Example, Tokens

# Takes the numbers of the running sequences and their next-token logits, [sequences, vocabulary].
# Returns each one's next token, or None where its turn has ended.
Choose = Callable[[Sequence[int], Tensor], Sequence[int | None]]
Group = tuple[Tokens, list[int]]  # a prompt, and the sequences that begin with it
Prefilled = Iterator[tuple[list[int], Tensor]]  # sequences, and their last tokens' hidden states


class Decoder(Protocol):
    page: int | None  # Its cache has pages of so many tokens, and a group shares the full ones.

    def reserve(self, tokens: int, longest: int) -> None:
        """Makes room for so many tokens, of which one sequence has up to `longest`."""

    def step(self, arrivals: Mapping[int, Tokens], choose: Choose) -> list[int]:
        """Starts a turn for each arrival, and gives all running sequences at least one more token.

        An arrival is a whole sequence so far. `choose` is called on the last stage, and every stage
        returns the sequences whose turns have ended. They are held until they are dropped.
        """

    def drop(self, sequences: Iterable[int]) -> None: ...

    def routes(self, sequence: int) -> np.ndarray | None:
        """Returns the experts of each token that was fed, [tokens, layers, top_k], if known."""


class PackedDecoder:
    def __init__(
        self,
        relay: Callable[[PassInputs], Tensor],
        logits: Callable[[Tensor], Tensor],
        mesh: Mesh,
        prefill_tokens: int,
        cache: PagedCache,
        routers: Routers,
        shown: Callable[[], Shown],
        *,
        inference: bool,
    ) -> None:
        """`relay` takes the inputs of a pass to hidden states, and `logits` takes those further.

        `shown` returns the pictures of a step's arrivals.
        """
        self._relay, self._logits, self._mesh, self._budget = relay, logits, mesh, prefill_tokens
        self._cache, self._inference = cache, inference
        self.page: int | None = cache.page
        self._next: dict[int, int] = {}  # each running sequence's newest token
        self._states, self._routers = StateCache(mesh.device), routers
        self._routes = defaultdict[int, list[np.ndarray]](list)
        self._fed, self._shown = FedTokens(), shown
        self._shifts: dict[int, int] = {}  # how far pictures have moved each sequence's positions

    def reserve(self, tokens: int, longest: int) -> None:
        self._cache.reserve(tokens)

    def drop(self, sequences: Iterable[int]) -> None:
        self._cache.drop(dropped := list(sequences))
        self._states.drop(dropped)
        for sequence in dropped:
            self._routes.pop(sequence, None)
            self._fed.forget(sequence)
            self._shifts.pop(sequence, None)

    def routes(self, sequence: int) -> np.ndarray | None:
        return np.concatenate(self._routes[sequence]) if sequence in self._routes else None

    def step(self, arrivals: Mapping[int, Tokens], choose: Choose) -> list[int]:
        with torch.inference_mode() if self._inference else nullcontext():
            return self._step(arrivals, choose)

    def _step(self, arrivals: Mapping[int, Tokens], choose: Choose) -> list[int]:
        new = {each: ids for each, ids in arrivals.items() if each not in self._cache.lengths}
        resumed = {each: ids for each, ids in arrivals.items() if each not in new}
        groups = [(ids, list(same)) for ids, same in itertools.groupby(new, new.__getitem__)]
        self._arrivals, borrowers = arrivals, self._borrow_starts(groups)
        self._shifts |= {each: self._shown().shift(ids) for each, ids in arrivals.items()}
        passes = [
            *self._feed_running(),
            *self._feed_prompts([each for each in groups if each[1][0] not in borrowers]),
            *self._feed_borrowers(borrowers, arrivals),
            *self._feed_more(resumed),
        ]
        self._fed.update(arrivals, self._next)
        running = [sequence for sequences, _ in passes for sequence in sequences]
        chosen: Sequence[int | None] = []
        if self._mesh.is_last_stage:
            chosen = choose(running, self._logits(torch.cat([hidden for _, hidden in passes])))
        chosen = self._mesh.pp.all_gather_object(chosen)[-1]
        self._next = {
            s: token for s, token in zip(running, chosen, strict=True) if token is not None
        }
        return [sequence for sequence in running if sequence not in self._next]

    def _feed_running(self) -> Prefilled:
        if self._next:
            positions = self._cache.advance(order := list(self._next))
            ids = to_device([self._next[each] for each in order], self._mesh.device)
            if any(shifts := [self._shifts[each] for each in order]):
                positions = positions + to_device(shifts, self._mesh.device)
            inputs = PassInputs(ids, positions, self._cache, scan=self._states.advance(order))
            yield order, self._pass(inputs, {s: slice(row, row + 1) for row, s in enumerate(order)})

    def _borrow_starts(self, groups: Sequence[Group]) -> dict[int, list[int]]:
        """Gives a group's first sequence what another has cached of its prompt.

        Returns those groups by their first sequences. A recurrent state has no earlier part.
        """
        if not groups or self._states.is_used:
            return {}
        borrowers = {}
        for (_, same), found in zip(groups, self._fed.lenders([g[0] for g in groups]), strict=True):
            if found:
                self._copy(*found, same[0])
                borrowers[same[0]] = same
        return borrowers

    def _copy(self, source: int, length: int, target: int) -> None:
        self._cache.copy(source, length, target)
        if (routes := self.routes(source)) is not None:
            self._routes[target] = [routes[:length]]

    def _feed_borrowers(
        self, groups: Mapping[int, list[int]], prompts: Mapping[int, Tokens]
    ) -> Prefilled:
        """Feeds the rest of each group's prompt to its first sequence, and copies that."""
        for firsts, hidden in self._feed_more({first: prompts[first] for first in groups}):
            for first in firsts:
                for other in groups[first][1:]:
                    self._copy(first, len(prompts[first]), other)
            rows = [row for row, first in enumerate(firsts) for _ in groups[first]]
            sequences = [each for first in firsts for each in groups[first]]
            yield sequences, hidden[to_device(rows, self._mesh.device)]

    def _feed_prompts(self, groups: Sequence[Group]) -> Prefilled:
        """Neighbours with the same prompt, or the same start of one, share its rows."""
        for indices in fill([len(ids) for ids, _ in groups], self._budget):
            pack = pack_batch(Batch.of([Example(groups[index][0], ()) for index in indices]))
            rows = {
                sequence: own
                for index, own in zip(indices, pack.prompt_rows, strict=True)
                for sequence in groups[index][1]
            }
            yield self._prefill(pack.ids, pack.segments, rows)

    def _feed_more(self, whole: Mapping[int, Tokens]) -> Prefilled:
        """Feeds only what the cache lacks: a turn's last token, and the observation after it."""
        tails = [(each, ids[self._cache.lengths[each] :]) for each, ids in whole.items()]
        for indices in fill([len(tail) for _, tail in tails], self._budget):
            chosen = dict(tails[index] for index in indices)
            cached = sum(self._cache.lengths[each] for each in chosen)
            segments, context, rows = [], range(0), range(cached, cached)
            for sequence, tail in chosen.items():
                context = range(context.stop, context.stop + self._cache.lengths[sequence])
                rows = range(rows.stop, rows.stop + len(tail))
                segments.append(Segment(rows, (context,), shift=cached))
            own = {s: rows_of([each.local_rows]) for s, each in zip(chosen, segments, strict=True)}
            yield self._prefill(rows_of(list(chosen.values())), segments, own)

    def _prefill(
        self, ids: np.ndarray, segments: Sequence[Segment], rows: Mapping[int, np.ndarray]
    ) -> tuple[list[int], Tensor]:
        device, sequences, shown = self._mesh.device, list(rows), self._shown()
        within = PackAttention(segments, device, shown.ahead(ids))
        attend = self._cache.recording(within, sequences, [*rows.values()])
        plain = rows_of([range(each.first_position, each.end_position) for each in segments])
        positions = shown.positions(plain, ((self._arrivals[s], own) for s, own in rows.items()))
        ends = [int(own[-1]) for own in rows.values()]
        scan = self._states.recording(segments, sequences, ends)
        inputs = replace(shown.inputs(ids, positions, device), attend=attend, scan=scan)
        return sequences, self._pass(inputs, rows)[to_device(ends, device)]

    def _pass(self, inputs: PassInputs, rows: Mapping[int, np.ndarray | slice]) -> Tensor:
        """Makes a pass, and notes the routes of each sequence's rows."""
        hidden = self._relay(inputs)
        if self._routers.layers and self._mesh.is_last_stage:
            hidden, columns = hidden.tensor_split([-self._routers.width], 1)
            routes = self._routers.choices(columns).short().cpu().numpy()
            for sequence, own in rows.items():
                self._routes[sequence].append(routes[own])
        return hidden
