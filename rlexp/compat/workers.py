"""The workers as released, whose methods take and return a whole batch."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlexp.checkpoints.folder import Checkpoint
from rlexp.compat.names import COLLECTIVES
from rlexp.compat.protocols import Objective
from rlexp.compat.records import Groups, Outcome
from rlexp.compat.training import WholeBatchEngine, WholeBatchTrainer, score
from rlexp.data.batch import Batch
from rlexp.doctor.worker import InspectedWorker, Trace, tracing
from rlexp.runtime.worker import TrainerWorker, WorkerSpec
from rlexp.training.state import restore_state, save_state
from rlexp.types import Distribution, Example, Logprobs, Progress, Request, Sampling


class _ReleasedGroup:
    """Wraps a group of the caller's own, which has the collectives under their released names."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def __getattr__(self, name: str) -> Any:
        released = {new: old for old, new in COLLECTIVES.items()}
        return getattr(self._group, released.get(name, name))

    def split(self, parts: Sequence[Sequence[int]]) -> Any:
        return _current(self._group.split(parts))


def _current(group: Any) -> Any:
    return group if hasattr(group, "all_reduce") else _ReleasedGroup(group)


class Worker(TrainerWorker):
    def __init__(self, spec: WorkerSpec, group: Any) -> None:
        super().__init__(spec, _current(group))

    def apply(self, work: Callable[[Any, Any], Any], argument: Any) -> Any:
        """Lets the clients reach a worker that can only be called by name."""
        return work(self, argument)

    def complete(self, requests: Sequence[Request], sampling: Sampling) -> Groups:
        """Goes through `generate`, which a subclass may have overridden."""
        mesh = self.engine.model.mesh
        shares = mesh.stage.all_gather_object(list(requests))[:: mesh.tp.size]
        groups = self.generate([request for share in shares for request in share], sampling)
        return groups[sum(map(len, shares[: mesh.data_rank])) :][: len(requests)]

    def version(self) -> int:
        return self.trainer.progress.updates

    def digest(self) -> str:
        return self.trainer.model.sharding.digest()

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Groups:
        return WholeBatchEngine.generate(self.engine, requests, sampling, self.version())

    def train(self, examples: Sequence[Example], objective: Objective, lr: float) -> Outcome:
        return self._released_trainer.step(examples, objective, lr)

    def measure(self, examples: Sequence[Example], objective: Objective) -> Outcome:
        return self._released_trainer.measure(examples, objective)

    def score_reference(
        self, examples: Sequence[Example], distribution: Distribution
    ) -> list[Logprobs]:
        return score(self.reference, examples, distribution, self._spec.train.most_pass_tokens)

    def save(self, folder: Path) -> tuple[dict[str, str], Progress]:
        return save_state(self.trainer, folder), self.trainer.progress

    def restore(self, checkpoint: Checkpoint) -> None:
        restore_state(self.trainer, checkpoint, optimizer=self._spec.train.steps > 0)

    @property
    def _released_trainer(self) -> Any:
        """A Patient's `shorten` does not change which model these methods use."""
        return getattr(self, "_whole", self.trainer)


class Patient(InspectedWorker, Worker):
    def logprobs(self, examples: Sequence[Example], objective: Objective) -> Any:
        return WholeBatchTrainer.measure(self.trainer, examples, objective).logprobs

    def trace(
        self, single: Example, objective: Objective, widths: Mapping[str, int]
    ) -> list[Trace]:
        with tracing(self.trainer.model.module) as self._outputs:
            self.logprobs([single], objective)
        return self.traces(Batch.of([single]).token_count - 1, widths)

    def differentiate(self, examples: Sequence[Example], objective: Objective) -> float:
        _, self._gradients = WholeBatchTrainer.gradients(self.trainer, examples, objective)
        return self.trainer.model.norm(self._gradients).item()
