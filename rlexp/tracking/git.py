"""Asks git what code a run was started from."""

import json
import subprocess
from importlib import metadata
from pathlib import Path

from rlexp.files.redaction import PRIVATE_FILES

_MOST_BYTES = 2**21


def head_commit(folder: Path) -> str | None:
    return (_git(folder, "rev-parse", "HEAD") or "").strip() or None


def uncommitted_diff(folder: Path) -> str:
    """Leaves out files that are named as credentials are, and git leaves out untracked ones."""
    private = [f":(top,exclude,glob,icase)**/{pattern}" for pattern in PRIVATE_FILES]
    options = ("--no-color", "--no-ext-diff", "--no-textconv")
    diff = _git(folder, "diff", *options, "HEAD", "--", ":/", *private)
    if diff is None:
        return "git could not make the diff.\n"
    if len(diff) > _MOST_BYTES:
        return f"{diff[:_MOST_BYTES]}\nThe diff is cut here, of {len(diff):,} characters.\n"
    return diff


def own_commit() -> str | None:
    """Returns rlexp's commit, in a clone or where pip installed it from a git address."""
    package = Path(__file__).parents[1]
    if _git(package, "ls-files", "__init__.py"):  # Its environment may be inside another clone.
        edited = _git(package, "status", "--porcelain", "--", ".", "../conf", "../sweeps")
        return f"{head_commit(package)}{'-dirty' if edited else ''}"
    installed = next(iter(metadata.distributions(name="rlexp")), None)
    origin = installed and installed.read_text("direct_url.json")
    return json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")


def _git(folder: Path, *arguments: str) -> str | None:
    """Returns None without git, or outside a repository."""
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return None
    return output.decode(errors="replace")
