"""Keeps a sweep's ranks from one job to the next, since Ray and torch take long to start."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from rlexp.runtime.launch import Team, launch, with_logs
from rlexp.runtime.placement import Placement


class KeptRanks:
    """Keeps only a trainer's ranks on a private Ray. vLLM does not start twice in one process, and
    a cluster's devices are for others too."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._kept: tuple[object, Team] | None = None

    @contextmanager
    def launch(self, placement: Placement) -> Iterator[Team]:
        """Yields the last job's ranks if they suit, and else new ones. Neither hosts a worker."""
        try:
            if self._kept and self._kept[0] == _conditions(placement):
                team = with_logs(self._kept[1], placement.logs)
            else:
                self.close()
                team = self._stack.enter_context(launch(placement))
            self._kept = _conditions(placement), team
            yield team
            if placement.address or placement.processes > placement.ranks:
                self.close()
            else:
                team.trainer.dismiss()
        except BaseException:  # A rank may be dead, or in the middle of a collective.
            self.close()
            raise

    def close(self) -> None:
        self._kept = None
        self._stack.close()


def _conditions(placement: Placement) -> object:
    """Returns all that ranks take over when they start. wandb sets variables for each run."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    return replace(placement, logs=None), variables, os.getcwd()
