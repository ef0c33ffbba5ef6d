"""What changed as a run was resumed, and what its settings alone do not say about it."""

import copy
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rlexp.config.keys import has_trait, keys_with
from rlexp.config.paths import anchored
from rlexp.config.schema import Trait
from rlexp.tracking.stretches import Stretch
from rlexp.tracking.upgrade import by_dotted_key

# How messages name each fingerprint. Scores compare only if the first three are equal.
FINGERPRINTS = {
    "train": "training rows",
    "held_out": "held-out rows",
    "reward": "reward code",
    "environment": "environment code",
    "custom_code": "custom code",
    "template_date": "template date",
}
TASK = ("train", "held_out", "reward")
_FINGERPRINTED = ("dataset.eval_path", "dataset.reward")


@dataclass(frozen=True)
class Change:
    step: int  # the first step after the change
    name: str  # a setting's key, or a fingerprint's name
    before: str
    after: str

    def __str__(self) -> str:
        if self.name in FINGERPRINTS:
            return f"other {FINGERPRINTS[self.name]}"
        return f"{self.name} {self.before} -> {self.after}"


def settings_of(stretch: Stretch, *, absolute: bool) -> dict[str, Any]:
    """Returns the settings by dotted key. `absolute` resolves paths, so that they compare."""
    settings = copy.deepcopy(stretch.config)
    settings.pop("resume", None)  # The checkpoint that it resumed from does not define a run.
    if absolute and stretch.cwd:
        settings = anchored(settings, stretch.cwd)
    return by_dotted_key(settings)


def changes_of(stretches: Sequence[Stretch]) -> list[Change]:
    """Returns the changes at resumes that make a run differ from an uninterrupted one."""
    return [
        Change(later.first_step, name, json.dumps(before), json.dumps(after))
        for earlier, later in itertools.pairwise(stretches)
        for name, before, after in _compared(earlier, later)
        if before != after
    ]


def _compared(earlier: Stretch, later: Stretch) -> Iterator[tuple[str, Any, Any]]:
    old, new = (settings_of(each, absolute=True) for each in (earlier, later))
    ignored = {*keys_with(Trait.VERIFIED), "model.dtype", "train.epochs"}
    if old.get("train.schedule") == "constant":  # The steps so far did not depend on the end.
        ignored.add("train.steps")
    if earlier.fingerprints and later.fingerprints:
        ignored.update(_FINGERPRINTED)
        for name in FINGERPRINTS:
            yield name, earlier.fingerprints.get(name), later.fingerprints.get(name)
    if earlier.dtype and later.dtype:
        yield "model.dtype", earlier.dtype, later.dtype
    for key in (key for key in old if key in new and key not in ignored):
        if not (has_trait(key, Trait.LAYOUT) or key.startswith("eval.")):
            yield key, old[key], new[key]
