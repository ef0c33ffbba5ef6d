"""Compares the generator with the trainer, before and after a real update."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rlexp.batching.batch import Batch
from rlexp.doctor.check import Check
from rlexp.doctor.probes import NEW_TOKENS, UnlikelihoodLoss, text_of
from rlexp.doctor.stock import Stock
from rlexp.doctor.training import as_tuples, trainer_logprobs
from rlexp.doctor.worker import InspectedWorker
from rlexp.episodes.sampler import Sampler, result_of
from rlexp.episodes.trajectory import Trajectory, as_batch
from rlexp.rollouts.mismatch import batch_mismatch, mismatch_metrics
from rlexp.rollouts.stored import from_bytes, to_bytes
from rlexp.runtime.clients import Clients
from rlexp.training.loss import NoLoss
from rlexp.types import (
    Continuation,
    Distribution,
    Example,
    Logprobs,
    Request,
    Sampling,
    Tokens,
)

_MEASURE = "token_mult_prob_error"
RATES = (1e-5, 1e-4, 1e-3, 1e-2, 3e-2, 1e-1, 3e-1)  # The last ones are for a small adapter.
_VISIBLE = 1.25  # the error that a generator which missed the update would have, at least
_MOST_FLIPS, _MOST_FLIPS_IN_FLOAT32 = 0.4, 0.01  # Shifted routes differ nearly everywhere.


@dataclass(frozen=True)
class Drawn:
    examples: list[Example]
    generator: list[Logprobs]
    trainer: list[Logprobs]
    flips: float | None  # `route_flips`, where the generator says which experts it chose

    @property
    def error(self) -> float:
        return mismatch_metrics(self.generator, self.trainer)[_MEASURE]


@dataclass(frozen=True)
class GeneratorChecks:
    clients: Clients[InspectedWorker]
    stock: Stock | None  # if the whole model fits
    requests: Sequence[Request]
    distribution: Distribution

    def check_routes(self, *, in_16_bits: bool) -> Iterator[Check]:
        """Compares the generator's choice of experts, if it gives one, with the trainer's own."""
        if (flips := self._draw(self._generate).flips) is not None:
            cause = (
                "The generator's routes are not those of their tokens and layers. Suspect a shift "
                "by a token, layers that are numbered otherwise, or other weights."
            )
            most = _MOST_FLIPS if in_16_bits else _MOST_FLIPS_IN_FLOAT32
            yield Check("generator's routes", "route_flips", flips, most, cause)
            resumed = self._draw(lambda each: from_bytes(to_bytes(self._generate(each)))).flips
            cause = "Rollouts that a checkpoint stores lose their routes, or come back with others."
            change = 1 if resumed is None else abs(resumed - flips)
            yield Check("routes after a resume", "change in route_flips", change, most, cause)

    def check_decoding(self, threshold: float) -> Check:
        """Compares cached decoding with a full pass, both on the trainer's own ranks."""
        whole = replace(self, distribution=replace(self.distribution, top_p=1, top_k=None))
        drawn = whole._draw(self._generate_on_trainer)

        def explain() -> str:
            return whole._wrong_temperature(drawn) or _place_of_fault(drawn, threshold)

        return Check.of("decoding against prefill", _MEASURE, drawn.error, threshold, explain)

    def check_generator(self, threshold: float) -> Iterator[Check]:
        before = self._draw(self._generate)

        def at_rest() -> str:
            return self._wrong_temperature(before) or (
                "It cuts top-p or top-k differently, or its version of the model differs."
                if self.distribution.truncates
                else _place_of_fault(before, threshold)
            )

        yield Check.of("generator before an update", _MEASURE, before.error, threshold, at_rest)
        yield self._check_stopping(before)
        yield self._update(before)
        after = self._draw(self._generate)

        def updated() -> str:
            if not before.error <= threshold:
                return "As before the update."
            same = before.examples == after.examples
            if same and mismatch_metrics(before.generator, after.generator)[_MEASURE] <= threshold:
                return "The generator is stale: it samples just as it did before the update."
            return (
                "The generator is partly stale. Suspect a prefix cache that outlived the update, "
                "a copy of a tied head, or weights that it rounds to 16 bits."
            )

        yield Check.of("generator after an update", _MEASURE, after.error, threshold, updated)

    def check_later_turns(self, threshold: float) -> Check:
        """Plays episodes of two turns. Their second turns start one by one, as after slow tools."""
        size, endings = NEW_TOKENS // 3, list[Future[None]]()

        async def two_turns(prompt: Tokens, sampler: Sampler) -> Trajectory:
            await sampler.sample(prompt, size)
            endings.append(ending := Future[None]())
            if len(endings) > 1:
                await result_of(endings[-2])
            await sampler.sample(sampler.context + text_of(prompt)[:size], size, is_last=True)
            ending.set_result(None)
            return sampler.trajectory

        episodes = [((*each.key, 0), partial(two_turns, each.prompt)) for each in self.requests]
        self.clients.weight_sync.push()
        sampling = Sampling(self.distribution, NEW_TOKENS, frozenset())
        batch = as_batch([[each] for each in self.clients.generator.play(episodes, sampling)])
        scored = self.clients.trainer.logprobs(batch, self.distribution)
        cause = (
            "The generator and the trainer disagree on episodes. Suspect the cached keys of "
            "earlier turns, or the positions after an observation."
        )
        error = batch_mismatch(batch, scored)[_MEASURE]
        return Check("generator over two turns", _MEASURE, error, threshold, cause)

    def _generate(self, sampling: Sampling) -> Batch:
        self.clients.weight_sync.push()
        return self.clients.generator.generate(self.requests, sampling)

    def _generate_on_trainer(self, sampling: Sampling) -> Batch:
        self.clients.weight_sync.free_devices()
        return self.clients.trainer_as_generator.generate(self.requests, sampling)

    def _draw(self, generate: Callable[[Sampling], Batch]) -> Drawn:
        batch = generate(Sampling(self.distribution, NEW_TOKENS, frozenset()))
        ids = as_tuples(batch, batch.ids)
        kept = [None] * len(ids) if batch.kept is None else as_tuples(batch, batch.kept)
        examples = [
            Example(request.prompt, tuple(Continuation(ids[i], kept=kept[i]) for i in group))
            for request, group in zip(self.requests, batch.groups, strict=True)
        ]
        scored = self.clients.trainer.measure(batch, NoLoss(self.distribution))
        both = (as_tuples(batch, each) for each in (batch.generator_logprobs, scored.logprobs))
        return Drawn(examples, next(both), next(both), scored.metrics.get("route_flips"))

    def _check_stopping(self, drawn: Drawn) -> Check:
        """Draws the same samples again, and stops at tokens that they are known to hold."""
        stops = frozenset(c.ids[1] for example in drawn.examples for c in example.continuations)
        batch = self._generate(Sampling(self.distribution, 4, stops))
        late = sum(not stops.isdisjoint(ids[:-1]) for ids in as_tuples(batch, batch.ids))
        return Check("generator stops", "overruns", late, 0, "It goes on past a stop token.")

    def _update(self, drawn: Drawn) -> Check:
        """Trains at growing learning rates, until a stale generator would fail the next check."""
        loss = UnlikelihoodLoss(self.distribution.untruncated)
        start = trainer_logprobs(self.clients, drawn.examples, loss.distribution)
        for rate in RATES:
            self.clients.trainer.train(Batch.of(drawn.examples), loss, rate)
            moved = trainer_logprobs(self.clients, drawn.examples, loss.distribution)
            if (shift := mismatch_metrics(start, moved)[_MEASURE]) > _VISIBLE:
                break
        cause = "The optimizer's steps do not reach the weights, or are skipped as not finite."
        return Check("the update takes effect", "overlap", 1 / shift, 1 / _VISIBLE, cause)

    def _wrong_temperature(self, drawn: Drawn) -> str | None:
        if self.stock is None or self.distribution.truncates:
            return None
        wanted = self.distribution.temperature
        sides = {"generator samples": drawn.generator, "trainer scores": drawn.trainer}
        for side, logprobs in sides.items():
            if used := self.stock.other_temperature(drawn.examples, logprobs, self.distribution):
                return f"The {side} at temperature {used:.3g}, not {wanted:g}."
        return None


def _place_of_fault(drawn: Drawn, threshold: float) -> str:
    errors = np.exp(abs(np.subtract(drawn.generator, drawn.trainer))).mean(0)
    if first := int(np.argmax(~(errors <= threshold))):
        return (
            f"They agree on the prompt, and part at new token {first + 1}. Suspect shifted "
            "positions, the key-value cache, or a recurrent state."
        )
    return "They part at the first new token, so the weights or the prompt's pass differ."
