"""Has each picture encoded once, and keeps its features in the driver for every model that can
use them. While the tower is frozen, that is the generator, the trainer and the reference."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

from rlexp.batching.picture_ids import Pictures
from rlexp.files.pictures import Picture
from rlexp.modeling.vision.features import EncodedPicture
from rlexp.runtime.worker_group import Replicas, WorkerGroup

W = TypeVar("W")
Encode = Callable[[W, Sequence[Picture]], list[EncodedPicture]]

SPARE_BYTES = 2**29  # that are kept beside the features which were last asked for
FROZEN = "frozen"  # names the policy's tower if it never changes


class FeatureCache:
    """The least recently used features go first. A generator's thread may use it too."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Hashable, str], EncodedPicture] = {}
        self._lock = threading.Lock()

    def encoded(
        self, pictures: Pictures, tower: Hashable, workers: WorkerGroup[W], encode: Encode[W]
    ) -> Mapping[int, EncodedPicture]:
        """Returns pictures' features by code. All the ranks share out those that are not kept.

        `tower` names the weights that `encode` uses, and must change when those do.
        """
        with self._lock:
            found = {code: self._kept.get((tower, each.digest)) for code, each in pictures.items()}
        missing, size = [code for code, each in found.items() if each is None], workers.size
        if missing:
            shares = (
                [pictures[c].in_memory() for c in missing[rank::size]] for rank in range(size)
            )
            for rank, own in enumerate(workers.scatter(encode, shares, Replicas(size), "encode")):
                found.update(zip(missing[rank::size], own, strict=True))
        whole = {code: each for code, each in found.items() if each}
        with self._lock:
            for code, each in whole.items():
                self._kept.pop(key := (tower, pictures[code].digest), None)
                self._kept[key] = each
            if missing:
                self._evict(list(self._kept)[: -len(whole)])
        return whole

    def clear(self) -> None:
        with self._lock:
            self._kept.clear()

    def _evict(self, keys: Sequence[tuple[Hashable, str]]) -> None:
        room = SPARE_BYTES
        for key in reversed(keys):
            if (room := room - self._kept[key].features.nbytes) < 0:
                del self._kept[key]
