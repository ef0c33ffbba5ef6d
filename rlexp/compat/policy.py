"""The released Policy, which is trainer, generator and reference in one, and blocks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rlexp.checkpoints.folder import Checkpoint
from rlexp.compat.calls import invoke
from rlexp.compat.protocols import Objective
from rlexp.compat.records import Groups, Outcome, as_completions
from rlexp.compat.workers import Worker
from rlexp.generation.receiver import GeneratorSpec
from rlexp.runtime.clients import Clients, connect_generator, start_clients
from rlexp.runtime.futures import Future
from rlexp.runtime.generator_client import GeneratorClient
from rlexp.runtime.generator_worker import build_generator
from rlexp.runtime.launch import Team
from rlexp.runtime.placement import GeneratorLayout, Placement
from rlexp.runtime.worker import WorkerSpec
from rlexp.runtime.worker_group import Replicas, WorkerGroup
from rlexp.types import Distribution, Example, Logprobs, Progress, Request, Sampling

_ROLES = ("workers", "trainer", "generator", "reference", "weight_sync", "trainer_as_generator")


class Generators:
    remote: tuple[Any, Any]  # the generator's client and its weight sync, once connected
    version: int | None = None  # of the weights that it holds

    def __init__(self, team: Team, layout: GeneratorLayout, spec: GeneratorSpec) -> None:
        self._team, self._layout, self._spec = team, layout, spec
        team.generator.host(partial(build_generator, spec))

    @classmethod
    def _running(cls, clients: Clients[Any], layout: GeneratorLayout) -> "Generators":
        self = cls.__new__(cls)
        vars(self).update(_team=clients.team, _layout=layout)
        self.remote = clients.generator, clients.weight_sync
        return self

    def connect(self) -> None:
        self.remote = connect_generator(self._team, self._layout, self._spec)

    def update(self, version: int) -> None:
        self.remote[1].push().result()
        self.version, self._sent = version, self.remote[1].expected_version()

    def sleep(self) -> None:
        self.remote[1].free_devices()
        self.version = self.version if self.remote[1].has_weights else None

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Groups:
        """Samples from the weights that were last sent, however old they are."""
        sync: Any = SimpleNamespace(expected_version=lambda: self._sent)
        replicas = Replicas(self._layout.replicas, self._layout.tp_size)
        client = GeneratorClient(self._team.generator, replicas, sync)
        return as_completions(client.generate(requests, sampling).result())


class _CalledGroup(WorkerGroup[Any]):
    """A single worker, of which only a function that calls its methods by name is known."""

    size = 1

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def scatter(self, work: Any, shares: Iterable[Any], replicas: Replicas, activity: str) -> Any:
        return Future.of([self._call("apply", work, share) for share in shares])


class Policy:
    """It also stands for Clients, where a released function has come to take those."""

    def __init__(self, call: Callable[..., Any], team: Team | None = None) -> None:
        self._call, self.team = call, team
        self.generators: Generators | None = None
        self.tying = call("tying")

    def __getattr__(self, name: str) -> Any:
        if name not in _ROLES:
            raise AttributeError(f"'Policy' object has no attribute {name!r}")
        return getattr(self._clients, name)

    def refit(self) -> None:
        if self.generators:
            self.generators.update(self._call("version"))

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Groups:
        if self.generators is None:
            return self._call("generate", requests, sampling)
        return as_completions(self.generators.remote[0].generate(requests, sampling).result())

    def train(self, examples: Sequence[Example], objective: Objective, lr: float) -> Outcome:
        return self.ask("train", examples, objective, lr)

    def measure(self, examples: Sequence[Example], objective: Objective) -> Outcome:
        return self.ask("measure", examples, objective)

    def score_reference(
        self, examples: Sequence[Example], distribution: Distribution
    ) -> list[Logprobs]:
        return self.ask("score_reference", examples, distribution)

    def release_reference(self) -> None:
        self._call("release_reference")

    def digest(self) -> str:
        return self.ask("digest")

    def ask(self, method: str, *arguments: Any) -> Any:
        if self.generators:
            self.generators.sleep()
        return self._call(method, *arguments)

    def save(self, folder: Path) -> tuple[dict[str, str], Progress]:
        return self._call("save", folder)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.ask("restore", checkpoint)

    @cached_property
    def _clients(self) -> Clients[Any]:
        workers = self.team.trainer if self.team else _CalledGroup(self._call)
        return Clients(workers, self.team, self.generators.remote if self.generators else None)


@contextmanager
def start_policy(
    spec: WorkerSpec,
    placement: Placement,
    generator: GeneratorSpec | None = None,
    shared: Path | None = None,
    worker: type[Worker] = Worker,
) -> Iterator[Policy]:
    with start_clients(spec, placement, generator, worker, shared) as clients:

        def call(method: str, *arguments: Any) -> Any:
            return clients.workers.run(lambda own: invoke(own, method, *arguments)).result()

        policy = Policy(call, clients.team)
        if generator and placement.generator:
            policy.generators = Generators._running(clients, placement.generator)
        yield policy
