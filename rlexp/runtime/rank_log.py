"""The file in which a rank's stderr is kept, as the driver reads it."""

import textwrap
from dataclasses import dataclass
from pathlib import Path

_LINES, _BYTES = 30, 2**16


@dataclass(frozen=True)
class RankLog:
    file: Path
    start: int  # Bytes before this are from the ranks of an earlier start.

    @classmethod
    def open(cls, file: Path) -> "RankLog":
        file.parent.mkdir(exist_ok=True)
        file.touch()
        return cls(file, file.stat().st_size)

    def last_words(self) -> str:
        """Returns the log's last lines, to append to the error about the rank's death."""
        with self.file.open("rb") as stream:
            stream.seek(max(self.start, self.file.stat().st_size - _BYTES))
            lines = stream.read().decode(errors="replace").strip().splitlines()
        if not lines:
            return f"\nIt wrote nothing to {self.file}, as when it is killed for lack of memory."
        # Python reports a crash with the innermost call first, and the rest can be long.
        crashes = [at for at, line in enumerate(lines) if line.startswith("Fatal Python error")]
        end = crashes[-1] + _LINES // 3 if crashes else len(lines)
        shown = "\n".join(line[:300] for line in lines[:end][-_LINES:])
        return f"\nIts last lines, from {self.file}:\n{textwrap.indent(shown, '  ')}"
