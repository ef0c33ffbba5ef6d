"""Records what each start of a run was made from, and says what has changed since the last."""

import hashlib
import os
import shlex
import sys
from collections.abc import Collection, Sequence
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

from rlexp.config.schema import Config
from rlexp.files.redaction import PRIVATE_FILES, redact, secret_values, without_secrets
from rlexp.plan.planner import Plan
from rlexp.plan.resume import Resumption
from rlexp.tracking.folder import PROVENANCE, library_versions, read_status
from rlexp.tracking.git import head_commit, own_commit, uncommitted_diff
from rlexp.tracking.stretches import (
    EXACT_METHOD,
    Stretch,
    in_effect,
    read_stretches,
    write_stretches,
)
from rlexp.tracking.upgrade import unrecorded_stretch

_CONSEQUENCES = {
    "reward": "The reward has changed since step {step}{files}. Rewards from here on cannot be "
    "compared with earlier ones.",
    "held_out": "The held-out rows have changed since step {step}{path}. Held-out scores from here "
    "on cannot be compared with earlier ones.",
    "environment": "The tools or the environment have changed since step {step}{files}.",
    "custom_code": "The custom loss or advantages have changed since step {step}{files}.",
}


class Provenance:
    def __init__(self, config: Config, plan: Plan, resumption: Resumption | None) -> None:
        """Reads the earlier history, so it comes before anything is written."""
        self._config, self._plan = config, plan
        self._start = resumption.checkpoint if resumption else None
        run = resumption and resumption.run
        self._earlier = read_stretches(run) if run else []
        if self._start and not self._earlier:
            status = read_status(run) if run else {}
            self._earlier = [unrecorded_stretch(self._start.manifest.config, status)]

    def changes(self) -> list[str]:
        """Returns warnings about code and data that are not what the checkpoint was made with."""
        if not self._start:
            return []
        plan, manifest = self._plan, self._start.manifest
        if "held_out" not in manifest.identity:
            return [
                "This checkpoint has no fingerprints of its reward code and held-out rows, so an "
                "edit to them would go unnoticed."
            ]
        before = in_effect(self._earlier, manifest.step)[-1].files
        known = {each["sha256"] for each in before.values()}
        edited = [path for path, text in plan.sources.items() if _digest(text) not in known]
        details = {
            "step": manifest.step,
            "files": f" ({', '.join(edited)})" if edited and before else "",
            "path": f" ({path})" if (path := self._config.dataset.eval_path) else "",
        }
        return [
            text.format(**details)
            for name, text in _CONSEQUENCES.items()
            if manifest.identity.get(name) != plan.fingerprints.get(name)
        ]

    def record(self, run: Path, config_files: Sequence[Path]) -> None:
        plan, folder = self._plan, Path(PROVENANCE, str(len(self._earlier) + 1))
        template = Path(plan.cwd, os.path.expanduser(self._config.model.chat_template or ""))
        others = [*config_files, *([template.resolve()] if template.is_file() else [])]
        sources = {**plan.sources, **{str(file): file.read_bytes() for file in others}}
        files = {path: {"sha256": _digest(text)} for path, text in sources.items()}
        for number, (path, text) in enumerate(sources.items()):
            copy = folder / "files" / _importable_place(Path(path), plan.sources)
            if any(map(copy.match, PRIVATE_FILES)):
                continue
            if (run / copy).exists():  # Files from two folders may share a name.
                copy = copy.with_name(f"{number}_{copy.name}")
            self._write(run / copy, text.decode(errors="surrogateescape"))
            files[path]["copy"] = copy.as_posix()
        commit = head_commit(plan.cwd)
        if diff := commit and uncommitted_diff(plan.cwd):
            self._write(run / folder / "git.diff", diff)
        stretch = Stretch(
            first_step=plan.first_step,
            config=without_secrets(asdict(self._config)),
            dtype=plan.policy.spec.dtype,
            device=plan.placement.device,
            error_threshold=plan.error_threshold,
            cwd=str(plan.cwd),
            versions=library_versions(),
            fingerprints=plan.fingerprints,
            started=datetime.now().astimezone().isoformat(timespec="seconds"),
            command=shlex.join(map(self._redact, sys.orig_argv)),
            rlexp_commit=own_commit(),
            git_commit=commit,
            git_diff=(folder / "git.diff").as_posix() if diff else None,
            files=files,
            evaluates_first=read_status(run).get("unevaluated") == plan.first_step - 1,
            exact_method=EXACT_METHOD,
        )
        write_stretches(run, [*self._earlier, stretch])

    def _redact(self, text: str) -> str:
        return redact(text, secret_values(asdict(self._config)))

    def _write(self, file: Path, text: str) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(self._redact(text).encode(errors="surrogateescape"))


def _importable_place(file: Path, code: Collection[str]) -> Path:
    """Returns a file's path from its import root, so that the copies can import one another."""
    if str(file) not in code:
        return Path(file.name)
    folders = {Path(path).parent for path in code}
    root = next(folder for folder in reversed(file.parents) if folder in folders)
    while str(root / "__init__.py") in code and root != root.parent:
        root = root.parent
    return file.relative_to(root)


def _digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()
