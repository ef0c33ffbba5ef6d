"""Logs to TensorBoard's event files."""

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from rlexp.types import Metrics, Sample

_SAMPLES_PER_STEP = 4


class TensorBoardRun:
    def __init__(self, writer: Any) -> None:
        self._writer = writer

    def log(self, step: int, metrics: Metrics, samples: Sequence[Sample]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        if samples:
            shown = samples[:_SAMPLES_PER_STEP]
            text = "\n\n".join(f"{s.prompt}\n-> {s.completion}\nreward {s.reward}" for s in shown)
            # TensorBoard renders Markdown, in which indented text stays text.
            self._writer.add_text("samples", textwrap.indent(text, "    "), step)
        self._writer.flush()


@contextmanager
def open_tensorboard(folder: Path, first_step: int) -> Iterator[TensorBoardRun]:
    from tensorboardX import SummaryWriter  # slow to import

    purge = first_step if first_step > 1 else 0  # hides the steps that a resumed run does again
    with closing(SummaryWriter(str(folder / "tensorboard"), purge_step=purge)) as writer:
        yield TensorBoardRun(writer)
