"""Rows with an empty prompt, for an environment or an agent that sets its own tasks."""

from collections.abc import Iterator

from rlexp.datasets.rows import Row

_COUNT = 10_000


def blank_rows() -> Iterator[Row]:
    """Each has a seed, by which the episodes of its group can get one task from a server."""
    for seed in range(_COUNT):
        yield Row(
            {"prompt": [{"role": "user", "content": ""}], "seed": seed}, "blank", seed + 1, "row"
        )
