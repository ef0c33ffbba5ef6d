"""The numbers of tokens that a run's memory depends on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rlexp.batching.picture_ids import feature_counts
from rlexp.config.schema import BackendConfig, Config
from rlexp.datasets.dataset import Dataset

ASSUMED_PROMPT, ASSUMED_ROW = 512, 2048


@dataclass(frozen=True)
class Lengths:
    """Completions count as if each ran to `sampling.max_new_tokens`."""

    prompt: int  # of the longest sequence
    reply: int  # of the longest sequence
    step: int  # the most tokens in one step, with each prompt counted once
    prompts: int  # that the generator is given at once
    samples: int  # of each of those
    held_out: "Lengths | None" = None  # of an evaluation's rows
    picture: int | None = None  # the features of the largest one, if the rows have any

    @property
    def longest(self) -> int:
        return self.prompt + self.reply

    @property
    def longest_of_all(self) -> int:
        return max(each.longest for each in self.splits)

    @property
    def splits(self) -> list["Lengths"]:
        """Returns the lengths in training, and then those in evaluation if there is any."""
        return [self, self.held_out] if self.held_out else [self]

    def in_cache(self, backend: BackendConfig, replicas: int, page: int | None) -> tuple[int, int]:
        """Returns the sequences and tokens that one replica of the built-in generator holds.

        In a cache with pages, a group shares the full ones of its prompt.
        """
        wanted = min(-(-self.prompts * self.samples // replicas), backend.max_sequences)
        whole = -(-self.longest // page) * page if page else self.longest
        shared = self.prompt // page * page if page else 0
        each = whole - shared + shared / self.samples
        sequences = max(1, min(wanted, int(backend.planned_cache_tokens / each)))
        return sequences, -(-sequences // self.samples) * shared + sequences * (whole - shared)

    @classmethod
    def of(cls, config: Config, dataset: Dataset[Any], *, sampled: int | None = None) -> "Lengths":
        """Measures tokenised rows. `sampled` stands in for the completions' length."""
        new = sampled or config.sampling.max_new_tokens
        if not (trained := cls._measure(config, dataset.train or dataset.held_out, new)):
            return cls.assumed(config)  # An algorithm's rows need not show their tokens.
        held_out = cls._measure(config, dataset.scored, new)
        return trained._evaluating(config, held_out, len(dataset.scored))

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
        size = config.train.batch_size
        found = cls(prompt, reply, row * size, size, needs.group_size)
        held_out = found if config.eval.every else None
        return found._evaluating(config, held_out, config.dataset.eval_size or 0)

    @classmethod
    def _measure(cls, config: Config, rows: Sequence[Any], new: int) -> "Lengths | None":
        group, size = config.algorithm.needs.group_size, config.train.batch_size
        longest, sizes, picture = (0, 0), [], 0
        for row in rows:
            sizes.append(0)
            for example in getattr(row, "examples", ()):
                replies = [len(each.ids) for each in example.continuations] or [new] * max(group, 1)
                longest = max(longest, (len(example.prompt), max(replies)), key=sum)
                sizes[-1] += len(example.prompt) + sum(replies)
                picture = max([picture, *feature_counts(example)])
        if not any(sizes):
            return None
        steps = np.resize(sizes, (-(-len(sizes) // size), size)).sum(1)
        return cls(*longest, int(steps.max()), size, group, picture=picture or None)

    def _evaluating(self, config: Config, held_out: "Lengths | None", rows: int) -> "Lengths":
        if not (held_out and rows):
            return self
        return replace(self, held_out=replace(held_out, prompts=rows, samples=config.eval.samples))
