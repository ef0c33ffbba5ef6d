"""Saves and restores one rank's part of the weights and the optimizer."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from rlexp.checkpoints.folder import OPTIMIZER, WEIGHTS, Checkpoint, digests
from rlexp.checkpoints.tensors import TensorSlice, read_parts, write_parts
from rlexp.modeling.lora.adapter import factors_in
from rlexp.parallel.sharding import Sharding, Tensors
from rlexp.training.trainer import MOMENTS, Trainer
from rlexp.types import Progress


def save_state(trainer: Trainer, folder: Path, *, flush: bool = True) -> dict[str, str]:
    """Saves weights and optimizer state. Returns every rank's file digests, by relative path.

    Without `flush` it returns none, and leaves the disk and the digests to the driver.
    """
    sharding, world = trainer.model.sharding, trainer.model.mesh.world
    moments: dict[str, TensorSlice] = {}
    for moment in MOMENTS:
        owned = _owned(sharding, trainer.moments(moment))
        moments |= {f"{name}.{moment}": part for name, part in owned.items()}
    files = write_parts(folder / WEIGHTS, _owned(sharding, _stored(sharding)), world, flush=flush)
    files += write_parts(folder / OPTIMIZER, moments, world, flush=flush)
    if not flush:
        return {}
    names = [file.relative_to(folder).as_posix() for file in files]
    by_rank = world.all_gather_object(dict(zip(names, digests(files), strict=True)))
    return {name: value for each in by_rank for name, value in each.items()}


def restore_state(trainer: Trainer, checkpoint: Checkpoint, *, optimizer: bool) -> None:
    sharding = trainer.model.sharding
    load_weights(trainer, checkpoint.path / WEIGHTS, checkpoint.manifest.progress)
    trainer.optimizer.state.clear()  # Its count of steps is made anew, from the progress.
    for moment in MOMENTS if optimizer else ():
        held = _held(sharding, trainer.moments(moment))
        read_parts(checkpoint.path / OPTIMIZER, {f"{n}.{moment}": p for n, p in held.items()})


def load_weights(trainer: Trainer, folder: Path, progress: Progress) -> None:
    sharding, trainer.progress = trainer.model.sharding, progress
    read_parts(folder, _held(sharding, _stored(sharding)))


class WeightCopies:
    """A rank's part of earlier steps' weights, on the host, in case a checkpoint needs them."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._copies: dict[int, tuple[int, dict[str, TensorSlice]]] = {}  # each with its version

    def keep(self, steps: Collection[int], done: int) -> None:
        """Keeps only the weights after these steps. The trainer has those after `done`."""
        self._copies = {step: copy for step, copy in self._copies.items() if step in steps}
        if done in steps:
            sharding = self._trainer.model.sharding
            parts = {
                name: replace(part, values=part.values.to("cpu", copy=True))
                for name, part in _owned(sharding, _stored(sharding)).items()
            }
            self._copies[done] = self._trainer.progress.updates, parts

    def save(self, step: int, folder: Path) -> int:
        """Writes the weights after a step, and returns their version."""
        version, parts = self._copies[step]
        write_parts(folder, parts, self._trainer.model.mesh.world)
        return version


def _stored(sharding: Sharding) -> Tensors:
    """Returns the weights that a checkpoint holds: those of the adapter if there is one."""
    weights = sharding.weights()
    return (
        {n: weights[n] for n in factors_in(weights)} if factors_in(sharding.catalogue) else weights
    )


def _owned(sharding: Sharding, tensors: Tensors) -> dict[str, TensorSlice]:
    return {
        name: TensorSlice(values, sharding.shards[name].owned or (), sharding.catalogue[name].shape)
        for name, values in sharding.owned(tensors).items()
        if values.numel()
    }


def _held(sharding: Sharding, tensors: Tensors) -> dict[str, TensorSlice]:
    return {
        name: TensorSlice(values, sharding.shards[name].held, sharding.catalogue[name].shape)
        for name, values in tensors.items()
        if values.numel()
    }
