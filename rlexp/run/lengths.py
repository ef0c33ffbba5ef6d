"""The numbers of tokens that a run's memory depends on."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rlexp.config.schema import Config
from rlexp.data.dataset import Dataset

ASSUMED_PROMPT, ASSUMED_ROW = 512, 2048


@dataclass(frozen=True)
class Lengths:
    """Completions count as if each ran to `sampling.max_new_tokens`."""

    prompt: int  # of the longest sequence
    reply: int  # of the longest sequence
    step: int  # the most tokens in one step, with each prompt counted once
    held_out: int  # rows

    @property
    def longest(self) -> int:
        return self.prompt + self.reply

    @classmethod
    def of(cls, config: Config, dataset: Dataset[Any], *, sampled: int | None = None) -> "Lengths":
        """Measures tokenised rows. `sampled` stands in for the completions' length."""
        group, new = config.algorithm.needs.group_size, sampled or config.sampling.max_new_tokens
        longest, sizes = (0, 0), []
        for row in dataset.train or dataset.held_out:
            sizes.append(0)
            for example in getattr(row, "examples", ()):
                replies = [len(each.ids) for each in example.continuations] or [new] * max(group, 1)
                longest = max(longest, (len(example.prompt), max(replies)), key=sum)
                sizes[-1] += len(example.prompt) + sum(replies)
        if not any(sizes):  # An algorithm's rows need not show their tokens.
            return cls.assumed(config)
        size = config.train.batch_size
        steps = np.resize(sizes, (-(-len(sizes) // size), size)).sum(1)
        return cls(*longest, int(steps.max()), len(dataset.held_out))

    @classmethod
    def assumed(cls, config: Config, tokens: int | None = None) -> "Lengths":
        """Takes all rows to have so many tokens: in their prompts, if completions are sampled."""
        needs, limit = config.algorithm.needs, config.train.max_length
        if needs.generator:
            reply = config.sampling.max_new_tokens
            prompt = tokens or (limit - reply if limit else ASSUMED_PROMPT)
        else:
            whole = tokens or limit or ASSUMED_ROW
            prompt, reply = whole // 4, whole - whole // 4
        row = prompt + reply * max(needs.group_size, needs.sequences_per_pass)
        found = cls(prompt, reply, row * config.train.batch_size, config.dataset.eval_size or 0)
        return found if config.eval.every else replace(found, held_out=0)
