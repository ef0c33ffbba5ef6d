"""A batch: examples as flat arrays, which is how tokens travel between the driver and the ranks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy import ndarray

from rlexp.batching.picture_ids import Pictures, codes_in, id_type, pictures_in
from rlexp.types import Example, continuations_of

# A column's metadata gives its unit: it has one value per example, sequence or token.
_EXAMPLE, _PROMPT_TOKEN = {"unit": "example"}, {"unit": "prompt token"}
_SEQUENCE, _TOKEN = {"unit": "sequence"}, {"unit": "token"}


@dataclass(frozen=True, eq=False)
class Batch:
    """Each example is a prompt and the sequences that continue it, stored in order.

    The examples `(1 2) -> [3], [4 5]` and `(6) -> [7]` have `prompt_lengths` [2, 1], `group_sizes`
    [2, 1], `prompt_ids` [1, 2, 6], `lengths` [1, 2, 1] and `ids` [3, 4, 5, 7].
    """

    prompt_lengths: ndarray = field(metadata=_EXAMPLE)
    group_sizes: ndarray = field(metadata=_EXAMPLE)  # how many sequences continue the prompt
    prompt_ids: ndarray = field(metadata=_PROMPT_TOKEN)
    lengths: ndarray = field(metadata=_SEQUENCE)
    ids: ndarray = field(metadata=_TOKEN)
    loss_mask: ndarray = field(metadata=_TOKEN)  # False leaves it out of loss and metrics

    # The generator fills these in. `kept` counts the candidates that top-p and top-k left.
    truncated: ndarray | None = field(default=None, metadata=_SEQUENCE)
    generator_logprobs: ndarray | None = field(default=None, metadata=_TOKEN)
    kept: ndarray | None = field(default=None, metadata=_TOKEN)
    weight_versions: ndarray | None = field(default=None, metadata=_TOKEN)
    # True where an environment wrote the token. It is read, and its log-probabilities are all 0.
    observed: ndarray | None = field(default=None, metadata=_TOKEN, kw_only=True)
    # The experts that the generator sent each token to, [tokens, layers, top_k]. A sequence's last
    # token went through no layer, and has -1.
    prompt_routes: ndarray | None = field(default=None, metadata=_PROMPT_TOKEN, kw_only=True)
    routes: ndarray | None = field(default=None, metadata=_TOKEN, kw_only=True)
    # Where sequences are the contexts of agents' episodes: the sampled tokens of each one's whole
    # episode, and how many tokens it begins with that the sequence before it has too.
    episode_tokens: ndarray | None = field(default=None, metadata=_SEQUENCE, kw_only=True)
    shared_lengths: ndarray | None = field(default=None, metadata=_SEQUENCE, kw_only=True)

    # An algorithm adds those that its loss reads. `old_logprobs` are from before the step's first
    # update, and `ref_totals` are the reference's summed log-probabilities of each sequence.
    advantages: ndarray | None = field(default=None, metadata=_TOKEN)
    old_logprobs: ndarray | None = field(default=None, metadata=_TOKEN)
    ref_logprobs: ndarray | None = field(default=None, metadata=_TOKEN)
    ref_totals: ndarray | None = field(default=None, metadata=_SEQUENCE)

    # This is no column. It has the pictures that negative ids stand for.
    pictures: Pictures = field(default_factory=dict, kw_only=True)

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Batch":
        """Builds a batch. An optional column is None unless every continuation has its values."""
        sequences = continuations_of(examples)

        def per_token(name: str, dtype: type) -> ndarray | None:
            values = [getattr(each, name) or () for each in sequences]
            complete = all(len(v) == len(s.ids) for v, s in zip(values, sequences, strict=True))
            return _joined(values, dtype) if complete else None

        lengths = np.array([len(each.ids) for each in sequences], np.int64)
        totals = [sum(each.ref_logprobs) for each in sequences if each.ref_logprobs]
        pictures = pictures_in([*(e.prompt for e in examples), *(s.ids for s in sequences)])
        return cls(
            np.array([len(example.prompt) for example in examples], np.int64),
            np.array([len(example.continuations) for example in examples], np.int64),
            _joined((example.prompt for example in examples), id_type(pictures)),
            lengths,
            _joined((each.ids for each in sequences), id_type(pictures)),
            _joined((each.mask for each in sequences), np.bool_),
            generator_logprobs=per_token("generator_logprobs", np.float32),
            kept=per_token("kept", np.int32),
            advantages=np.array([each.advantage for each in sequences], np.float32).repeat(lengths),
            old_logprobs=per_token("old_logprobs", np.float32),
            ref_logprobs=per_token("ref_logprobs", np.float32),
            ref_totals=np.array(totals) if len(totals) == len(sequences) else None,
            pictures=pictures,
        )

    @classmethod
    def concatenate(cls, batches: Sequence["Batch"]) -> "Batch":
        """Joins batches, with the columns that all of them have. Empty batches are ignored."""
        batches = [batch for batch in batches if len(batch)] or batches[:1]
        names = [name for name in batches[0].columns if all(name in b.columns for b in batches)]
        columns = {name: np.concatenate([b.columns[name] for b in batches]) for name in names}
        return cls(**columns, pictures={c: p for b in batches for c, p in b.pictures.items()})

    @property
    def columns(self) -> dict[str, ndarray]:
        """The columns that it has, by name."""
        return {name: values for name in _UNITS if (values := getattr(self, name)) is not None}

    def __len__(self) -> int:
        """Counts the examples."""
        return len(self.group_sizes)

    @property
    def token_count(self) -> int:
        """Counts each prompt once, however many sequences continue it."""
        return len(self.prompt_ids) + len(self.ids)

    @cached_property
    def sampled(self) -> ndarray:
        """True for each token that is scored, which is all but those of observations."""
        return np.ones(len(self.ids), np.bool_) if self.observed is None else ~self.observed

    @cached_property
    def groups(self) -> list[range]:
        """The indices of each example's sequences."""
        return [range(each.start, each.stop) for each in _slices(self.group_sizes)]

    @cached_property
    def token_slices(self) -> list[slice]:
        """Where each sequence lies in a column that has a value for each token."""
        return _slices(self.lengths)

    @cached_property
    def example_of(self) -> ndarray:
        """The index of each sequence's example."""
        return np.arange(len(self)).repeat(self.group_sizes)

    def prompt(self, example: int) -> ndarray:
        return self.prompt_ids[self.prompt_slices[example]]

    def by_sequence(self, values: ndarray) -> list[ndarray]:
        """Splits one value for each token into a view for each sequence."""
        return [values[tokens] for tokens in self.token_slices]

    def count_by_sequence(self, flags: ndarray) -> ndarray:
        return np.array([np.count_nonzero(each) for each in self.by_sequence(flags)], np.int64)

    def totals(self, values: ndarray) -> ndarray:
        """Sums each sequence's unmasked values, in float64 and in order, as any machine does."""
        trained = self.by_sequence(np.where(self.loss_mask, values, 0))
        return np.array([each.cumsum(dtype=np.float64)[-1] for each in trained])

    def tokens_of(self, sequences: range) -> slice:
        return slice(self.token_slices[sequences[0]].start, self.token_slices[sequences[-1]].stop)

    def split(self, count: int) -> list["Batch"]:
        """Cuts the examples, in order, into `count` batches or as many as there are examples."""
        if count == 1:
            return [self]
        parts = np.array_split(np.arange(len(self)), min(count, len(self)))
        return [self.select(examples) for examples in parts]

    def select(self, examples: Iterable[int]) -> "Batch":
        return self.take([self.groups[example] for example in examples])

    def take(self, chunks: Sequence[range]) -> "Batch":
        """Copies chunks into a new batch, each as an example of its own.

        A chunk is consecutive sequences of one example, given by their indices.
        """
        examples = [int(self.example_of[chunk.start]) for chunk in chunks]
        slices = {
            "example": [slice(example, example + 1) for example in examples],
            "prompt token": [self.prompt_slices[example] for example in examples],
            "sequence": [slice(chunk.start, chunk.stop) for chunk in chunks],
            "token": [self.tokens_of(chunk) for chunk in chunks],
        }
        columns = {
            name: np.concatenate([values[:0], *(values[each] for each in slices[_UNITS[name]])])
            for name, values in self.columns.items()
        }
        columns["group_sizes"] = np.array(list(map(len, chunks)), np.int64)
        shown = codes_in(columns["prompt_ids"], columns["ids"]) if self.pictures else ()
        return Batch(**columns, pictures={code: self.pictures[code] for code in shown})

    @cached_property
    def prompt_slices(self) -> list[slice]:
        return _slices(self.prompt_lengths)


_UNITS = {each.name: each.metadata["unit"] for each in fields(Batch) if each.metadata}


def _slices(lengths: ndarray) -> list[slice]:
    stops = lengths.cumsum()
    return list(map(slice, (stops - lengths).tolist(), stops.tolist()))


def _joined(pieces: Iterable[Any], dtype: Any) -> ndarray:
    return np.concatenate([np.empty(0, dtype), *(np.asarray(each, dtype) for each in pieces)])
