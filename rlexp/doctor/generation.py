"""The generator against the trainer, before and after a real update."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rlexp.algorithms.mismatch import mismatch_metrics
from rlexp.doctor.check import Check
from rlexp.doctor.probes import NEW_TOKENS, Likelihood, Unlikelihood
from rlexp.doctor.stock import Stock
from rlexp.runtime.policy import Policy
from rlexp.types import Completion, Continuation, Distribution, Example, Logprobs, Request, Sampling

Groups = list[list[Completion]]

_MEASURE = "token_mult_prob_error"
RATES = (1e-5, 1e-4, 1e-3, 1e-2)
_VISIBLE = 1.25  # the error that a generator which missed the update would have, at least


@dataclass(frozen=True)
class Drawn:
    examples: list[Example]
    generator: list[Logprobs]
    trainer: list[Logprobs]

    @property
    def error(self) -> float:
        return mismatch_metrics(self.generator, self.trainer)[_MEASURE]


@dataclass(frozen=True)
class Sampler:
    policy: Policy
    stock: Stock | None  # if the whole model fits
    requests: Sequence[Request]
    distribution: Distribution

    def check_decoding(self, threshold: float) -> Check:
        """By the trainer's own ranks, whatever the backend is."""
        whole = replace(self, distribution=replace(self.distribution, top_p=1, top_k=None))
        drawn = whole._draw(lambda *arguments: self.policy.ask("generate", *arguments))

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

    def _generate(self, requests: Sequence[Request], sampling: Sampling) -> Groups:
        self.policy.refit()
        return self.policy.generate(requests, sampling)

    def _draw(self, generate: Callable[[Sequence[Request], Sampling], Groups]) -> Drawn:
        groups = generate(self.requests, Sampling(self.distribution, NEW_TOKENS, frozenset()))
        examples = [
            Example(request.prompt, tuple(Continuation(c.ids, kept=c.kept) for c in group))
            for request, group in zip(self.requests, groups, strict=True)
        ]
        scored = self.policy.measure(examples, Likelihood(self.distribution)).logprobs
        return Drawn(examples, [c.logprobs for group in groups for c in group], scored)

    def _check_stopping(self, drawn: Drawn) -> Check:
        """The same samples again, with tokens that they are known to hold as stop tokens."""
        stops = frozenset(c.ids[1] for example in drawn.examples for c in example.continuations)
        groups = self._generate(self.requests, Sampling(self.distribution, 4, stops))
        late = sum(not stops.isdisjoint(c.ids[:-1]) for group in groups for c in group)
        return Check("generator stops", "overruns", late, 0, "It goes on past a stop token.")

    def _update(self, drawn: Drawn) -> Check:
        """Steps that grow until a generator that missed them could not pass."""
        objective = Unlikelihood(replace(self.distribution, top_p=1, top_k=None))
        start = self.policy.measure(drawn.examples, objective).logprobs
        for rate in RATES:
            self.policy.train(drawn.examples, objective, rate)
            moved = self.policy.measure(drawn.examples, objective).logprobs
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
            "positions, or the key-value cache."
        )
    return "They part at the first new token, so the weights or the prompt's pass differ."
