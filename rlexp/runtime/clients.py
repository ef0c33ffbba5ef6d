"""Starts a run's workers, and hands out the clients through which an algorithm uses them."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Generic, TypeVar

from rlexp.generation.weight_sync.receiver import GeneratorSpec
from rlexp.generation.weight_sync.update import SyncPlan
from rlexp.parallel.groups import Group, SingleGroup
from rlexp.runtime.contention import ContentionWatch
from rlexp.runtime.feature_cache import FeatureCache
from rlexp.runtime.generator_client import GeneratorClient
from rlexp.runtime.generator_worker import build_generator
from rlexp.runtime.kept_ranks import KeptRanks
from rlexp.runtime.launch import Team, launch
from rlexp.runtime.memory import explained_exhaustion
from rlexp.runtime.placement import GeneratorLayout, Placement
from rlexp.runtime.reward_client import RewardClient, RewardSpec, RewardWorker
from rlexp.runtime.trainer_client import ScorerClient, TrainerClient
from rlexp.runtime.weight_sync_client import RemoteWeightSyncClient, WeightSyncClient
from rlexp.runtime.worker import TrainerWorker, WorkerSpec
from rlexp.runtime.worker_group import LocalWorkerGroup, Replicas, WorkerGroup

W = TypeVar("W", bound=TrainerWorker, covariant=True)


class Clients(Generic[W]):
    """The roles of a run: `trainer`, `generator`, `reference`, `reward` and `weight_sync`."""

    def __init__(
        self,
        workers: WorkerGroup[W],
        team: Team | None = None,
        remote: tuple[GeneratorClient, WeightSyncClient] | None = None,
        reward: RewardClient | None = None,
    ) -> None:
        """Without a `remote` generator, the trainer's own ranks generate."""
        self.workers, self.team, self.reward = workers, team, reward
        self.tying, replicas = workers.run(
            lambda worker: (worker.tying(), Replicas.for_generation(worker.trainer.model.mesh))
        )
        no_sync, self._features = WeightSyncClient(workers), FeatureCache()
        own = GeneratorClient(workers, replicas, no_sync, self._features)
        generator, self.weight_sync = remote or (own, no_sync)
        self.trainer = TrainerClient(workers, self.weight_sync, self._features)
        # The trainer must not get features that were computed in a generator's other dtype.
        spec = workers.run(lambda worker: worker.spec)
        is_alike = getattr(spec.backend, "dtype", None) in (None, spec.policy.dtype)
        shared = self._features if is_alike else FeatureCache()
        self.trainer_as_generator = replace(own, trains_tower=self.trainer.trains_tower)
        self.generator = replace(generator, features=shared, trains_tower=self.trainer.trains_tower)

    @cached_property
    def reference(self) -> ScorerClient:
        """The client of the reference model, which exists only if the algorithm asked for one."""
        return ScorerClient(self.workers, self.weight_sync, self._features)


@contextmanager
def start_clients(
    spec: WorkerSpec,
    placement: Placement,
    generator: GeneratorSpec | None,
    worker: Callable[[WorkerSpec, Group], W],
    shared: Path | None = None,
    reward: RewardSpec | None = None,
    kept: KeptRanks | None = None,
) -> Iterator[Clients[W]]:
    """Starts the workers. `worker` builds each trainer rank, and all must see `shared`."""
    if placement.in_process:
        if kept:  # The plan counts on their memory.
            kept.close()
        with explained_exhaustion("load"):
            workers = LocalWorkerGroup(worker(spec, SingleGroup()))
        with closing(workers), closing(ContentionWatch(placement.device)):
            yield Clients(workers)
        return
    with kept.launch(placement) if kept else launch(placement) as team:
        if shared:
            team.check_shared(shared)
        reward_client = None
        if reward and team.reward:  # It loads first, as a generator sizes itself by free memory.
            team.reward.host(partial(RewardWorker, reward))
            reward_client = RewardClient(team.reward, reward)
        team.trainer.host(partial(worker, spec))
        remote = None
        if generator and placement.generator:
            # The checkpoint's tensors have a say in tying, and only the trainer has read them.
            tied = team.trainer.run(lambda worker: worker.tying().tied)
            generator = replace(generator, model=replace(generator.model, tie_word_embeddings=tied))
            team.generator.host(partial(build_generator, generator))
            remote = connect_generator(team, placement.generator, generator)
        yield Clients(team.trainer, team, remote, reward_client)


def connect_generator(
    team: Team, layout: GeneratorLayout, spec: GeneratorSpec
) -> tuple[GeneratorClient, RemoteWeightSyncClient]:
    """Links the generator's ranks to the trainer's, once both host their workers."""
    # The built-in generator keeps float32 weights, as the trainer does. So does any adapter.
    narrows = spec.backend.name == "vllm" and not spec.model.adapter
    plan = SyncPlan(
        team.endpoint,
        team.trainer.names,
        team.generator.names,
        layout.colocated,
        spec.model.dtype if narrows else "float32",
        spec.backend.bucket_mb * 2**20,
        team.trainer.timeout,
    )
    weight_sync = RemoteWeightSyncClient(team.trainer, team.generator, plan)
    replicas = Replicas(layout.replicas, layout.tp_size)
    capacity = spec.backend.max_sequences if spec.on_demand and layout.replicas > 1 else None
    return GeneratorClient(team.generator, replicas, weight_sync, capacity=capacity), weight_sync
