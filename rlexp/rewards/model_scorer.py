"""Writes completions as a reward model reads them, under its own tokenizer and chat template."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any

from rlexp.chat.renderer import Renderer
from rlexp.datasets.items import Prompt
from rlexp.datasets.messages import Message
from rlexp.datasets.picture_marks import readable
from rlexp.rewards.calling import Submission
from rlexp.rewards.scorer import NoScore
from rlexp.types import Encoding

_MARK = "\ue000{}\ue001"  # Private-use characters pass through any template.
_MARKS = re.compile(_MARK.format(r"(\d+)"))


@dataclass(frozen=True)
class RewardReader:
    tokenizer: Any
    max_length: int
    now: datetime  # for a template that writes today's date

    def encode(self, prompt: Prompt, completion: str, between: Sequence[Message] = ()) -> Encoding:
        """Tokenises a conversation for the reward model.

        A special token's name after the prompt stays text, so it cannot forge a turn.
        """
        asked, between = (
            [each | {"content": readable(each["content"])} for each in own]
            for own in (prompt.messages, between)
        )
        prompt = replace(prompt, messages=asked, pictures=())
        if self.tokenizer.chat_template and not prompt.verbatim:
            return Encoding(
                self._templated(prompt, [*between, {"role": "assistant", "content": completion}])
            )
        start = Prompt([*prompt.messages, *between]).transcript
        texts = (start, completion) if self.tokenizer.sep_token else (start + completion,)
        # As a batch, since the tokenizer would take a lone empty completion for no second text.
        found = self.tokenizer(*([text] for text in texts), split_special_tokens=True)
        return Encoding(tuple(found["input_ids"][0]), tuple(found.get("token_type_ids", [()])[0]))

    @property
    def writes_date(self) -> bool:
        return "strftime_now" in str(self.tokenizer.chat_template)

    def _templated(self, prompt: Prompt, turns: Sequence[Message]) -> tuple[int, ...]:
        spelled: list[str] = []

        def mark(match: re.Match[str]) -> str:
            spelled.append(match[0])
            return _MARK.format(len(spelled) - 1)

        marked = [
            {"role": each["role"], "content": self._specials.sub(mark, each["content"])}
            for each in turns
        ]
        # The row's template arguments are meant for the policy's template.
        text = self._renderer.render(replace(prompt, template_kwargs=None), *marked)
        ids: list[int] = []
        for index, piece in enumerate(_MARKS.split(text) if spelled else [text]):
            is_spelled = index % 2 == 1
            ids += self.tokenizer.encode(
                spelled[int(piece)] if is_spelled else piece,
                add_special_tokens=False,
                split_special_tokens=is_spelled,
            )
        return tuple(ids)

    @cached_property
    def _specials(self) -> re.Pattern[str]:
        added = self.tokenizer.added_tokens_decoder.values()
        names = [re.escape(token.content) for token in added if token.special]
        return re.compile("|".join([*names, "\ue000"]))

    @cached_property
    def _renderer(self) -> Renderer:
        title = f"the chat template of {self.tokenizer.name_or_path}"
        return Renderer(self.tokenizer, {"strftime_now": self.now.strftime}, title)


class ModelScorer:
    kinds: tuple[str, ...] = ("too_long",)

    def __init__(
        self, reader: RewardReader, run: Callable[[Sequence[Encoding]], Sequence[float]]
    ) -> None:
        self._reader, self._run = reader, run

    def score(self, batch: Sequence[Submission]) -> list[float | NoScore]:
        """Scores each completion that fits the model.

        A sequence is never cut, since the score would then be that of another text.
        """
        if shown := next((each.item for each in batch if each.item.prompt.pictures), None):
            raise shown.row.error(
                "its episode has a picture, which a reward model would not see. A judge or a "
                "function of your own gets it."
            )
        limit = self._reader.max_length
        encodings = [
            self._reader.encode(each.item.prompt, each.graded, each.between) for each in batch
        ]
        fitting = [each for each in dict.fromkeys(encodings) if len(each.ids) <= limit]
        scores: dict[Encoding, float | NoScore] = {
            each: value if math.isfinite(value) else NoScore("failed", f"gave {value} for", True)
            for each, value in zip(fitting, self._run(fitting), strict=True)
        }
        too_long = NoScore("too_long", f"reads at most {limit:,} tokens, which is too few for")
        return [scores.get(each, too_long) for each in encodings]
