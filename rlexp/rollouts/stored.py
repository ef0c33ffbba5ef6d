"""Graded rollouts in a checkpoint. Their rows are not stored, but drawn from the dataset again."""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

from rlexp.batching.batch import Batch
from rlexp.chat.encoding import Problem
from rlexp.checkpoints.folder import InFlight, Manifest
from rlexp.datasets.dataset import Dataset
from rlexp.datasets.fingerprints import tokens_hash
from rlexp.errors import UsageError
from rlexp.files.pictures import Picture
from rlexp.rollouts.records import EpisodeSummary, Rollouts
from rlexp.types import Distribution

_ARRAYS, _REST = "batch.safetensors", "rollouts.json"
_PICTURE = "picture "


def to_bytes(batch: Batch) -> bytes:
    """Serialises a batch's columns, and each picture's file as an array of bytes."""
    arrays = {name: np.ascontiguousarray(values) for name, values in batch.columns.items()}
    files = {f"{_PICTURE}{each.digest}": each.content() for each in batch.pictures.values()}
    return save(arrays | {name: np.frombuffer(file, np.uint8) for name, file in files.items()})


def from_bytes(stored: bytes) -> Batch:
    arrays = load(stored)
    names = [name for name in arrays if name.startswith(_PICTURE)]
    pictures = [Picture(name.removeprefix(_PICTURE), arrays.pop(name).tobytes()) for name in names]
    return Batch(**arrays, pictures={each.code: each for each in pictures})


def write_rollouts(folder: Path, rollouts: Rollouts) -> None:
    if not (distribution := asdict(rollouts.distribution))["banned"]:
        del distribution["banned"]  # It came with format 5.
    rest = {
        "distribution": distribution,
        "texts": rollouts.texts,
        "rewards": rollouts.rewards,
        "extras": rollouts.extras,
        "gradings": rollouts.gradings,
        "episodes": list(map(asdict, rollouts.episodes)),
        "parts": rollouts.parts,
    }
    folder.mkdir(parents=True)
    (folder / _ARRAYS).write_bytes(to_bytes(rollouts.batch))
    (folder / _REST).write_text(json.dumps(rest))


def read_rollouts(folder: Path, problems: list[Problem]) -> Rollouts:
    rest = json.loads((folder / _REST).read_bytes())
    distribution = Distribution(**rest["distribution"])
    return Rollouts(
        problems,
        from_bytes((folder / _ARRAYS).read_bytes()),
        replace(distribution, banned=tuple(distribution.banned)),
        rest["texts"],
        rest["rewards"],
        rest["extras"],
        [(groups, metrics) for groups, metrics in rest["gradings"]],
        list(map(EpisodeSummary.read, rest["episodes"])),
        rest.get("parts", [{} for _ in rest["texts"]]),  # Format 3 has none.
    )


def stored_rows(
    manifest: Manifest, dataset: Dataset[Problem]
) -> Iterator[tuple[InFlight, list[Problem]]]:
    """Yields the rows of each stored step. They are the next ones that the dataset gives."""
    first = manifest.rows_drawn
    for record in (each for each in manifest.in_flight if each.token_hashes):
        draws = range(first, first := first + len(record.token_hashes))
        problems = [dataset.train[dataset.drawn(number)] for number in draws]
        if [tokens_hash(each.examples) for each in problems] != record.token_hashes:
            raise UsageError(
                f"The checkpoint has step {record.step}'s rollouts in flight, and these settings "
                "give that step other prompts. Keep the seed, the order of the rows and the limits "
                "on length, or start a new run with the checkpoint as model.name."
            )
        yield record, problems
