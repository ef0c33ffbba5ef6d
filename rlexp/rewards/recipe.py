"""Reads `dataset.reward`: a weighted sum such as `number+0.5*my_file.py:tidy`."""

import hashlib
import importlib.util
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from rlexp.datasets.items import Item
from rlexp.datasets.rows import UnusableRowError
from rlexp.errors import UsageError, did_you_mean
from rlexp.rewards.answers.expected import answer_fault, is_plain_number
from rlexp.rewards.answers.lists import listed
from rlexp.rewards.answers.maths import readings
from rlexp.rewards.answers.numbers import NUMBER
from rlexp.rewards.builtin import BUILT_IN
from rlexp.rewards.judge_text import Rubric
from rlexp.usercode.code import Code
from rlexp.usercode.functions import Supplied
from rlexp.usercode.sources import Sources, digest_of

if TYPE_CHECKING:  # The grading process imports this module, and starts sooner without pydantic.
    from rlexp.config.schema import DatasetConfig, JudgeConfig

AUTO = "auto"  # Nobody chose a reward, so `number` applies only to answers that plainly are one.
_CHOICES = "dataset.reward can be number, exact, math, judge, model:ID or FILE.py:FUNCTION."
_TERM = re.compile(r"(?:(?P<weight>-?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)\s*\*\s*)?(?P<target>.+)")


@dataclass(frozen=True)
class ModelName:
    """The `ID@LABEL` of `model:ID@LABEL`."""

    name: str  # a hub id, or a folder's absolute path
    label: str | None


@dataclass(frozen=True)
class Part:
    """One term of the weighted sum."""

    name: str
    weight: float
    code: Code | None = None  # if it is a function of the user's
    model: ModelName | None = None
    judge: str = ""  # All of a judge's settings as text, so that equal judges compare equal.

    @property
    def is_function(self) -> bool:
        """Whether a grading process computes it. A `Scorer` computes the others."""
        return not (self.model or self.judge)


@dataclass(frozen=True)
class Recipe:
    parts: tuple[Part, ...]
    pattern: str
    max_new_tokens: int
    timeout: float
    fallback: float | None
    workers: int | None = None  # None gives each of the user's functions a whole batch at once
    format: str = "auto"  # dataset.reward_format
    mix: Mapping[str, "Recipe"] = field(default_factory=dict, compare=False)  # in place of parts
    judge: "JudgeConfig | None" = field(default=None, compare=False)  # if a part asks one
    is_auto: bool = field(default=False, compare=False)
    is_needed: bool = field(default=True, compare=False)  # Distillation can do without a reward.

    @classmethod
    def of_mix(cls, recipes: Mapping[str, "Recipe"]) -> "Recipe":
        """Combines the recipes of the sources of dataset.mix, given by source name."""
        return replace(next(iter(recipes.values())), parts=(), mix=recipes)

    @property
    def sources(self) -> Sources:
        """The files of the user's functions."""
        parts = (part for each in (self, *self.mix.values()) for part in each.parts)
        return {path: text for p in parts if p.code for path, text in p.code.sources.items()}

    @property
    def fingerprint(self) -> str:
        """A hash that is equal for two recipes that grade alike, wherever their files are."""
        # A reward model is named for its folder. The plan adds a hash of its weights instead.
        terms = [
            ("" if part.model else part.name, part.weight, part.code.digest if part.code else "")
            for part in self.parts
        ]
        facts: tuple[object, ...] = (
            terms,
            self._uses("regex") and self.pattern,
            digest_of(self.sources),
        )
        if judge := self.judge:
            facts += (judge.model, Rubric.of(judge), judge.request_args)
        mixed = "".join(each.fingerprint for each in self.mix.values())
        return hashlib.sha256((mixed or repr(facts)).encode()).hexdigest()

    @property
    def needs_answer(self) -> bool:
        compares = self._uses("regex") and re.compile(self.pattern).groups > 0
        judged = self.judge is not None and Rubric.of(self.judge).needs_answer
        return compares or judged or any(map(self._uses, ("number", "exact", "math")))

    def with_functions(self, supplied: Supplied) -> "Recipe":
        """Attaches the code: functions that the Python API was given, and the user's files."""
        parts = (replace(p, code=p.code.read(supplied)) if p.code else p for p in self.parts)
        return replace(self, parts=tuple(parts))

    def without_user_code(self) -> "Recipe":
        return replace(self, parts=tuple(p for p in self.parts if not p.code))

    def functions_only(self) -> "Recipe":
        return replace(self, parts=tuple(p for p in self.parts if p.is_function), judge=None)

    def check_answer(self, item: Item) -> None:
        answers = (each for answer in item.answers if self.is_auto for each in listed(answer))
        if answer := next((each for each in answers if not is_plain_number(each)), None):
            raise item.row.error(
                f"the answer {answer[-80:]!r} {answer_fault(answer) or 'is more than a number'}, "
                f"so choose how to grade these rows. {_CHOICES}"
            )
        if self.judge:
            Rubric.of(self.judge).question(item, "")  # The row must have the prompt's columns.
        if self._uses("verifier") and not callable(item.row.columns.get("verifier")):
            raise UsageError("dataset.reward=verifier is for the tasks of dataset=reasoning_gym.")
        for answer in item.answers if self._uses("number") else ():
            if fault := next(filter(None, map(answer_fault, listed(answer))), None):
                raise item.row.error(
                    f"the answer {answer[-80:]!r} {fault}, so dataset.reward=number cannot grade "
                    "it. Correct the row, or choose exact or math."
                )

    def answer_notes(self, item: Item) -> list[str]:
        """Returns warnings about a row's answer. It is slow, so only used rows are checked."""
        if item.other_answers and self.needs_answer and all(map(NUMBER.fullmatch, item.answers)):
            return [
                "An answer is a list of numbers, and any one of them passes. To ask for an "
                'interval or for all of them, write one text, such as "[1, 2]".'
            ]
        if not self._uses("math") or (item.answer or "").isdigit():
            return []
        if not (found := [reading for answer in item.answers for reading in readings(answer)]):
            raise UnusableRowError("with an answer that math-verify cannot read")
        if all(isinstance(reading[0], str) for reading in found):
            return [
                "math-verify cannot read an answer as mathematics, so only its exact text passes."
            ]
        return []

    def _uses(self, name: str) -> bool:
        return any(part == Part(name, part.weight) for part in self.parts)


def read_recipe(config: "DatasetConfig", max_new_tokens: int) -> Recipe:
    is_auto = config.reward == AUTO
    terms = ["number"] if is_auto else config.reward.split("+") if config.reward else []
    parts = tuple(_part(term.strip(), config) for term in terms)
    names = [part.name for part in parts]
    if len(set(names)) < len(names):
        raise UsageError(f"dataset.reward has two parts called {max(names, key=names.count)}.")
    if any(part == Part("regex", part.weight) for part in parts):
        _check_pattern(config.reward_pattern)
    pattern = config.reward_pattern or ""
    limits = config.reward_timeout, config.reward_fallback, config.reward_workers
    judge = config.judge if any(part.judge for part in parts) else None
    return Recipe(
        parts,
        pattern,
        max_new_tokens,
        *limits,
        format=config.reward_format,
        judge=judge,
        is_auto=is_auto,
    )


def _part(term: str, config: "DatasetConfig") -> Part:
    match = _TERM.fullmatch(term)
    target, weight = (match["target"], float(match["weight"] or 1)) if match else ("", 1.0)
    if target == "judge":
        _check_judge(config.judge)
        return Part("judge", weight, judge=repr(config.judge))
    if model := _model_name(target):
        title = "_".join(filter(None, (Path(model.name).name, model.label)))
        return Part(re.sub(r"[^\w.-]+", "_", title), weight, model=model)
    if target in BUILT_IN:
        return Part(target, weight)
    if ":" not in target:
        known = [*BUILT_IN, "judge"]
        raise UsageError(
            f"dataset.reward: there is no reward {term!r}.{did_you_mean(target, known)} Use "
            f"{', '.join(known)}, model:ID, FILE.py:FUNCTION, or a sum such as number+0.1*length."
        )
    code = Code.named("dataset.reward", target)
    return Part(code.name, weight, code)


def _model_name(target: str) -> ModelName | None:
    """Reads `model:ID`, unless that names a function in a module of the user's called `model`."""
    if not target.startswith("model:"):
        return None
    name, label = target.removeprefix("model:"), ""
    if "@" in Path(name).name and not Path(name).expanduser().is_dir():
        name, _, label = name.rpartition("@")
    if not name:
        raise UsageError("dataset.reward=model: needs a hub id or a folder after the colon.")
    if (folder := Path(name).expanduser()).is_dir():
        return ModelName(str(folder.resolve()), label or None)
    module = importlib.util.find_spec("model") if name.isidentifier() else None
    return None if module and module.origin else ModelName(name, label or None)


def _check_judge(judge: "JudgeConfig") -> None:
    if not (judge.url and judge.model):
        raise UsageError(
            "dataset.reward=judge needs dataset.judge.url, such as http://localhost:8000/v1, and "
            "dataset.judge.model."
        )
    Rubric.of(judge)


def _check_pattern(pattern: str | None) -> None:
    if pattern is None:
        raise UsageError("dataset.reward=regex needs dataset.reward_pattern.")
    try:
        re.compile(pattern)
    except re.error as error:
        raise UsageError(f"dataset.reward_pattern is not a regular expression: {error}.") from None
