"""The JSONL file of `rlexp generate`, and the record beside it by which a stopped one goes on."""

import itertools
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from rlexp.config.paths import nearest_existing
from rlexp.datasets.items import Prompt
from rlexp.datasets.messages import Conversation
from rlexp.datasets.picture_marks import marks_in, with_parts
from rlexp.datasets.picture_rows import with_pictures_as
from rlexp.errors import RunError, UsageError
from rlexp.files.json_lines import cut_back, whole_lines
from rlexp.rewards.calling import Submission
from rlexp.tracking.folder import read_object, write_object
from rlexp.tracking.lock import locked


class SampleFile:
    def __init__(self, path: Path) -> None:
        self.path, self._record = path, path.with_name(f".{path.name}.rlexp") / "settings.json"
        if path.suffix != ".jsonl":
            raise UsageError(f"{path} would hold JSON lines, so end its name in .jsonl.")
        if not ((folder := nearest_existing(path.parent)).is_dir() and os.access(folder, os.W_OK)):
            raise UsageError(f"Cannot write to {folder}. Choose another file.")
        if self._has_content and not self._record.exists():
            raise UsageError(f"{path} exists, and rlexp generate did not begin it. Choose another.")

    @property
    def _has_content(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > 0

    @contextmanager
    def opened(self, settings: Mapping[str, Any]) -> Iterator[None]:
        """Locks the file, and refuses to add samples that were made with other settings."""
        settings = json.loads(json.dumps(settings))
        with locked(self._record.parent):
            before = read_object(self._record) if self._has_content else settings
            if key := next((key for key in settings if before.get(key) != settings[key]), None):
                raise UsageError(
                    f"{self.path} was begun with another {key}, so its samples would not go with "
                    "the new ones. Choose another file, or delete that one."
                )
            write_object(self._record, settings)
            yield

    def rows_done(self, rows: Sequence[int], samples: int) -> int:
        """Counts the rows whose samples are all there, and cuts off what a stop left of the next.

        `rows` are the rows' numbers in their files.
        """
        count = 0
        for count, line in enumerate(whole_lines(self.path), start=1):
            row, sample = divmod(count - 1, samples)
            if row >= len(rows) or _position(line) != (rows[row], sample):
                raise UsageError(
                    f"{self.path}, line {count}: this is not as rlexp generate left it, so it "
                    "cannot go on. Choose another file, or delete that one."
                )
        lines = itertools.count()
        cut_back(self.path, lambda _: next(lines) < count - count % samples)
        return count // samples

    def append(self, records: Sequence[Mapping[str, Any]]) -> None:
        """Adds lines. Their pictures go to a folder beside the file, and they get those paths."""
        folder = self.path.with_suffix(".pictures")
        try:
            records = with_pictures_as(
                list(records), cache(lambda picture: f"{folder.name}/{picture.save(folder).name}")
            )
            with self.path.open("a") as file:
                file.write("".join(f"{json.dumps(_plain(each))}\n" for each in records))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise RunError(f"Cannot write to {self.path}: {error.strerror}.") from None


def as_demonstration(submission: Submission) -> dict[str, Any]:
    """Returns a prompt and its completion in the columns that SFT reads, as text if possible."""
    prompt, message = submission.item.prompt, submission.message
    completion: Any = list(submission.messages) or submission.text
    if message and not submission.messages and message.keys() - {"role", "content"}:
        completion = [message]  # It has a thought or a tool call.
    if not isinstance(completion, str):
        completion = _with_picture_parts(completion, prompt)
    extras = {"tools": list(prompt.tools), "chat_template_kwargs": prompt.template_kwargs}
    named = {name: value for name, value in extras.items() if value}
    return {"prompt": _prompt_cell(prompt), "completion": completion, **named}


def _prompt_cell(prompt: Prompt) -> Any:
    is_text = len(prompt.messages) == 1 and prompt.messages[0]["role"] == "user"
    is_text &= not marks_in(prompt.messages[0]["content"])
    return prompt.question if is_text else _with_picture_parts(prompt.messages, prompt)


def _with_picture_parts(messages: Conversation, prompt: Prompt) -> Conversation:
    return with_parts(messages, prompt.pictures, lambda own: {"type": "image", "image": own})


def _position(line: bytes) -> tuple[int, int] | None:
    try:
        record = json.loads(line)
        return int(record["row"].rpartition(" ")[2]), record["sample"]
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def _plain(value: Any) -> Any:
    """Returns what JSON can hold of a row's cell. A date becomes text, and NaN null."""
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items() if not callable(each)}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float):
        written = str(value)  # An answer of 1.50 keeps its spelling.
        return (
            None
            if not math.isfinite(value)
            else value
            if written == repr(float(value))
            else written
        )
    return value if value is None or isinstance(value, str | int) else str(value)
