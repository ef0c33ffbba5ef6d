"""The workers of a run, behind the calls that an algorithm makes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rlexp.checkpoints.folder import Checkpoint
from rlexp.errors import RunError
from rlexp.generation.receiver import GeneratorSpec
from rlexp.modeling.tying import Tying
from rlexp.parallel.groups import Alone
from rlexp.runtime.generators import Generators
from rlexp.runtime.host import invoke
from rlexp.runtime.launch import Team, launch
from rlexp.runtime.memory import explained_exhaustion, release_memory
from rlexp.runtime.placement import Placement
from rlexp.runtime.worker import Worker, WorkerSpec
from rlexp.types import (
    Completion,
    Distribution,
    Example,
    Logprobs,
    Objective,
    Outcome,
    Progress,
    Request,
    Sampling,
)


class Policy:
    """A model being trained, wherever its ranks are."""

    def __init__(self, call: Callable[..., Any], team: Team | None = None) -> None:
        self._call, self.team = call, team
        self.generators: Generators | None = None  # None where the trainer generates
        self.tying: Tying = call("tying")

    def refit(self) -> None:
        """Brings the generator's weights up to date."""
        if self.generators and self.generators.version != (version := self._call("version")):
            self.generators.update(version)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        if self.generators is None:
            return self._call("generate", requests, sampling)
        current = self._call("version")
        if self.generators.version is None:
            raise RunError(f"The generator has no weights: update {current} was skipped.")
        groups = self.generators.generate(requests, sampling)
        if stale := {c.version for group in groups for c in group} - {current}:
            raise RunError(
                f"The generator sampled from weights of version {min(stale)}, and the trainer's "
                f"are of version {current}: a weight update was skipped."
            )
        return groups

    def train(self, examples: Sequence[Example], objective: Objective, lr: float) -> Outcome:
        return self._work("train", examples, objective, lr)

    def measure(self, examples: Sequence[Example], objective: Objective) -> Outcome:
        return self._work("measure", examples, objective)

    def score_reference(
        self, examples: Sequence[Example], distribution: Distribution
    ) -> list[Logprobs]:
        return self._work("score_reference", examples, distribution)

    def release_reference(self) -> None:
        self._call("release_reference")

    def digest(self) -> str:
        return self._work("digest")

    def ask(self, method: str, *arguments: Any) -> Any:
        """For what only a subclass of Worker can do."""
        return self._work(method, *arguments)

    def save(self, folder: Path) -> tuple[dict[str, str], Progress]:
        """Returns the digests of the files written."""
        return self._call("save", folder)

    def restore(self, checkpoint: Checkpoint) -> None:
        self._work("restore", checkpoint)

    def _work(self, method: str, *arguments: Any) -> Any:
        """Has the trainer do something that needs the devices' memory."""
        if self.generators:
            self.generators.sleep()
        return self._call(method, *arguments)


@contextmanager
def start_policy(
    spec: WorkerSpec,
    placement: Placement,
    generator: GeneratorSpec | None = None,
    shared: Path | None = None,
    worker: type[Worker] = Worker,
) -> Iterator[Policy]:
    """`shared` is a folder that every trainer rank must see."""
    if placement.in_process:
        with explained_exhaustion("load"):
            workers = [worker(spec, Alone())]
        try:
            yield Policy(lambda method, *args: invoke(workers[0], method, *args))
        finally:
            workers.clear()  # the next job of a sweep needs the memory, whoever holds the policy
            release_memory()
        return
    with launch(placement) as team:
        if shared:
            team.check_shared(shared)
        team.trainer.host(partial(worker, spec))
        policy = Policy(team.trainer.call, team)
        if generator and placement.generator:
            # The checkpoint's tensors have a say in tying, and only the trainer has read them.
            model = replace(generator.model, tie_word_embeddings=policy.tying.tied)
            policy.generators = Generators(
                team, placement.generator, replace(generator, model=model)
            )
            policy.generators.connect()
        yield policy
