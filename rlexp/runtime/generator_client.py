"""The generator, as an algorithm sees it from the driver."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from rlexp.batching.batch import Batch
from rlexp.batching.picture_ids import Pictures
from rlexp.episodes.sampler import KeyedEpisode, run_episodes, single_turn
from rlexp.episodes.trajectory import as_batch
from rlexp.generation.session import SessionHost
from rlexp.modeling.vision.features import EncodedPicture
from rlexp.process.background import Stopwatch
from rlexp.runtime.feature_cache import FROZEN, FeatureCache
from rlexp.runtime.generator_session import GeneratorSession, OnDemandSession
from rlexp.runtime.ray_group import RayWorkerGroup
from rlexp.runtime.weight_sync_client import WeightSyncClient
from rlexp.runtime.worker_group import Replicas, WorkerGroup
from rlexp.types import Request, Sampling

T = TypeVar("T")


@dataclass(frozen=True)
class GeneratorClient:
    """Sampling fails unless it is from the trainer's weights, as those are when it starts."""

    workers: WorkerGroup[SessionHost]
    replicas: Replicas
    weight_sync: WeightSyncClient
    features: FeatureCache = field(default_factory=FeatureCache)
    trains_tower: bool = False
    capacity: int | None = None  # If replicas take work on demand, the turns that each decodes.
    version: int | None = None  # of the weights to insist on, in place of the trainer's
    busy: Stopwatch = field(default_factory=Stopwatch)  # It runs while turns are sampled.

    def pinned(self) -> "GeneratorClient":
        """Returns a client that insists on the trainer's present weights, however it trains on."""
        return replace(self, version=self._expected_version())

    def play(
        self, episodes: Sequence[KeyedEpisode[T]], sampling: Sampling, at_once: int | None = None
    ) -> list[T]:
        """Runs the episodes side by side, and returns what each one returned."""
        with self.session(sampling) as session:
            return run_episodes(episodes, session, at_once)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Batch:
        """Plays a group of single turns for each request, as one example of the batch."""
        episodes = [
            ((*each.key, sample), partial(single_turn, each.prompt, sampling.max_new_tokens))
            for each in requests
            for sample in range(each.samples)
        ]
        played = iter(self.play(episodes, sampling))
        return as_batch([list(itertools.islice(played, each.samples)) for each in requests])

    def session(self, sampling: Sampling) -> AbstractContextManager[GeneratorSession]:
        """Opens a session on every rank, in which a rollout's turns are sampled."""
        workers, version = self.workers, self._expected_version()
        workers.run(lambda worker: worker.begin_session(sampling), "generate")
        common = self.replicas, version, self.busy, partial(self._encoded, version)
        if not self.capacity:
            return closing(GeneratorSession(workers, *common))
        assert isinstance(workers, RayWorkerGroup)
        return closing(OnDemandSession(workers, *common, self.capacity))

    def _encoded(self, version: int, pictures: Pictures) -> Mapping[int, EncodedPicture]:
        tower = version if self.trains_tower else FROZEN
        return self.features.encoded(pictures, tower, self.workers, lambda w, own: w.encode(own))

    def _expected_version(self) -> int:
        return self.weight_sync.expected_version() if self.version is None else self.version
