"""What a sweep's job leaves for the later ones in its process."""

from collections.abc import Callable, Hashable
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

from rlexp.config.keys import flatten, has_trait
from rlexp.config.schema import Trait
from rlexp.plan.planner import Plan
from rlexp.runtime.kept_ranks import KeptRanks
from rlexp.types import Once

T = TypeVar("T")
_OF_STEPS = ("seed", "train.steps", "train.epochs", "train.minibatches", "train.optimizer")


@dataclass(frozen=True)
class Leftovers:
    ranks: KeptRanks = field(default_factory=KeptRanks)
    _results: dict[Hashable, Any] = field(default_factory=dict)

    def before_training(self, plan: Plan) -> Once:
        """Returns a function that does some work once for all jobs that start as this one does.

        Their layout is the same too, or one would hide a fault in another's. The seed and the
        sampled prompts are for the work's own key to tell apart.
        """
        unused = (*_OF_STEPS, *["algorithm."] * bool(plan.config.algorithm.needs.generator))
        settings = flatten(asdict(plan.config))
        kept = {
            key: value
            for key, value in settings.items()
            if not (key.startswith(unused) or has_trait(key, Trait.UPDATE))
        }
        start = repr((kept, plan.fingerprints, plan.origin and plan.origin.path))

        def once(key: Hashable, work: Callable[[], T]) -> T:
            if (start, key) not in self._results:
                self._results[start, key] = work()
            return self._results[start, key]

        return once
