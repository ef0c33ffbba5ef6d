"""Loads reward functions and calls them as TRL or verl does. This runs in the grading process."""

import asyncio
import inspect
import math
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from statistics import fmean
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from rlexp.chat.text_tools import as_plain
from rlexp.datasets.items import Item
from rlexp.datasets.messages import Conversation, Message
from rlexp.datasets.picture_marks import with_parts
from rlexp.datasets.picture_rows import with_pictures_as
from rlexp.errors import UsageError
from rlexp.files.pictures import Picture
from rlexp.rewards.answers.maths import UndecidedError, delimited, final_answer
from rlexp.rewards.builtin import BUILT_IN, Attempt
from rlexp.rewards.final_state import FinalState
from rlexp.rewards.recipe import Recipe
from rlexp.rewards.verl import is_verls, verl_scores
from rlexp.types import Tokens
from rlexp.usercode.code import describe_error
from rlexp.usercode.sources import pin_imports

if TYPE_CHECKING:  # The grading process starts sooner without it.
    from numpy import ndarray


@dataclass(frozen=True)
class Submission:
    item: Item
    text: str
    ids: "Tokens | ndarray"
    message: Message | None = None  # the completion, if the tokenizer can parse it
    # In an episode, `text` and `message` are the last turn's, and these are all after the prompt.
    messages: Sequence[Message] = ()
    final_state: FinalState | None = None
    reply: str | None = None  # `text` without its thought and tool calls
    thought_tags: Sequence[str] = ()  # of the chat template

    @property
    def graded(self) -> str:
        """What built-in rewards, judges and reward models read."""
        return self.text if self.reply is None else self.reply

    @property
    def between(self) -> Conversation:
        """The messages between the prompt and the last turn, as plain text."""
        return as_plain(self.messages[:-1])


@dataclass(frozen=True)
class Scores:
    """One reward function's results for a batch."""

    values: list[float | None]  # None where it does not apply
    metrics: dict[str, float] = field(default_factory=dict)  # from log_metric
    extras: dict[str, list[str]] = field(default_factory=dict)  # from log_extra


class RewardHost:
    def __init__(self, recipe: Recipe) -> None:
        pin_imports(recipe.sources)
        self._recipe = recipe
        self._own = {part.name: part.code.load() for part in recipe.parts if part.code}
        self._runner = asyncio.Runner()  # one loop for the run, since a client may be bound to it

    def score(self, name: str, batch: Sequence[Submission], step: int, steps: int) -> Scores:
        """Scores a batch by the recipe's part of that name."""
        if name not in self._own:
            return self._built_in(name, batch)
        logged, extras = defaultdict[str, list[float]](list), defaultdict[str, list[str]](list)

        def log_metric(name: str, value: float) -> None:
            logged[str(name)].append(float(value))

        if is_verls(_parameters(function := self._own[name])):
            items, texts = [each.item for each in batch], [each.text for each in batch]
            returned = self._runner.run(verl_scores(function, items, texts, log_metric))
        else:
            returned = self._call_as_trl(
                function,
                batch,
                trainer_state=SimpleNamespace(global_step=step, max_steps=steps),
                log_metric=log_metric,
                log_extra=lambda name, values: extras[str(name)].extend(map(str, values)),
            )
        metrics = {name: fmean(values) for name, values in logged.items()}
        return Scores(_checked(returned, len(batch)), metrics, dict(extras))

    def _call_as_trl(
        self, function: Callable[..., Any], batch: Sequence[Submission], **others: Any
    ) -> Any:
        form, parameters = self._recipe.format, _parameters(function)
        as_messages = _wants_messages(parameters) if form == "auto" else form == "messages"
        arguments = _arguments(batch, as_messages=as_messages, as_text=form == "text")
        wanted = parameters.get("solution")
        if wanted and wanted.default is wanted.empty and "solution" not in arguments:
            arguments["solution"] = list(map(_solution, batch))
        if "images" in parameters:  # A batch of a mix may have no picture.
            arguments.setdefault("images", [[] for _ in batch])
        try:
            returned = function(**arguments, **others)
            return self._runner.run(returned) if inspect.iscoroutine(returned) else returned
        except TypeError as error:
            if "string indices" not in str(error) or not isinstance(
                arguments["completions"][0], str
            ):
                raise
            advice = "If it expects lists of messages, set dataset.reward_format=messages"
            raise UsageError(f"{describe_error(error)}. {advice}") from None

    def _built_in(self, name: str, batch: Sequence[Submission]) -> Scores:
        values: list[float | None] = []
        undecided = 0
        for each in batch:
            try:
                values.append(BUILT_IN[name](self._attempt(each, name)))
            except UndecidedError:
                values.append(0.0)
                undecided += 1
        return Scores(values, {"undecided": undecided / len(batch)} if name == "math" else {})

    def _attempt(self, each: Submission, name: str) -> Attempt:
        """Shows the reply alone, except to a pattern that names a tag of the thought."""
        named = self._recipe.pattern.replace("\\", "") if name == "regex" else ""
        text = each.text if any(tag in named for tag in each.thought_tags) else each.graded
        used = len(each.ids) / self._recipe.max_new_tokens
        item = each.item
        details = item.row.columns.get("verifier"), item.other_answers
        return Attempt(text, item.answer or "", used, self._recipe.pattern, *details)


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # It is not written in Python.
        return {}


def _wants_messages(parameters: Mapping[str, inspect.Parameter]) -> bool:
    """Says whether `completions` is annotated like TRL's `list[list[dict[str, str]]]`."""
    annotation = str(getattr(parameters.get("completions"), "annotation", "")).lower()
    return bool(re.fullmatch(r"[\w.]+\[[\w.]+\[[\w.]*(dict|mapping)\b[^|]*\]", annotation))


def _solution(each: Submission) -> str:
    """Returns the answer as TRL's accuracy rewards expect it in their `solution` column."""
    if each.item.answer is None:
        raise UsageError("takes `solution`, and the row has no such column and no answer")
    answer = final_answer(each.item.answer)
    return answer if answer.isdigit() else delimited(answer)


def _arguments(
    batch: Sequence[Submission], *, as_messages: bool, as_text: bool
) -> dict[str, list[Any]]:
    decode = cache(Picture.decode)  # A group's completions share their pictures.
    rows = [each.item.row.columns for each in batch]
    if any(each.item.prompt.pictures for each in batch):
        shown = ({"images": list(each.item.prompt.pictures)} for each in batch)
        rows = with_pictures_as(list(map(operator.or_, rows, shown)), decode)
    names = dict.fromkeys(name for row in rows for name in row)
    reserved = ("prompt", "completion", "trainer_state", "log_metric", "log_extra")
    columns = {name: [row.get(name) for row in rows] for name in names if name not in reserved}
    exchanges = (
        _exchange(each, as_messages or (each.item.prompt.conversational and not as_text), decode)
        for each in batch
    )
    prompts, completions = zip(*exchanges, strict=True)
    if batch[0].final_state and not batch[0].final_state.is_agents:
        columns["environments"] = [
            each.final_state and each.final_state.environment() for each in batch
        ]
    return columns | {
        "prompts": list(prompts),
        "completions": list(completions),
        "completion_ids": [_listed(each.ids) for each in batch],
    }


def _listed(ids: "Tokens | ndarray") -> list[int]:
    return ids.tolist() if hasattr(ids, "tolist") else list(ids)


def _exchange(each: Submission, as_messages: bool, decode: Callable[[Picture], Any]) -> list[Any]:
    """Returns the prompt and the completion. As in TRL, messages have pictures as typed parts."""
    prompt = each.item.prompt
    if not as_messages:
        return [prompt.question, each.text]
    reply = each.message or {"role": "assistant", "content": each.text}
    return [
        with_parts(messages, prompt.pictures, lambda own: {"type": "image", "image": decode(own)})
        for messages in (prompt.messages, each.messages or [reply])
    ]


def _checked(returned: Any, count: int) -> list[float | None]:
    if isinstance(returned, str | dict) or not hasattr(returned, "__iter__"):
        raise UsageError(f"returned a {type(returned).__name__}, not one value per completion")
    values = list(returned)
    if len(values) != count:
        raise UsageError(f"returned {len(values)} values for {count} completions")
    for value in values:
        if value is not None and not (hasattr(value, "__float__") and math.isfinite(value)):
            raise UsageError(f"returned {value!r}, which is not a finite number or None")
    return [None if value is None else float(value) for value in values]
