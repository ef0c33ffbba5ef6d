"""What the vision tower makes of a picture, and how that enters a pass through the text model.

A picture acts in three ways: its features take the place of embeddings, it may have positions
along several axes, and its tokens may see each other in both directions.
"""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from rlexp.batching.picture_ids import parts_of
from rlexp.errors import RunError
from rlexp.kernels.transfer import Indices, to_device
from rlexp.modeling.inputs import PassInputs
from rlexp.modeling.pack_attention import Ahead

Lookahead = Literal["none", "all layers", "windowed layers"]
_OF_THE_TOWER = ("last_hidden_state", "hidden_states", "attentions")  # No text model reads these.


@dataclass(frozen=True)
class _Columns:
    """Where one of the tower's outputs is among a picture's features."""

    start: int
    stop: int
    is_batched: bool


@dataclass(frozen=True, eq=False)
class EncodedPicture:
    features: Tensor  # [tokens, width], with all of the tower's outputs side by side
    form: dict[str, Any]  # those outputs, with `_Columns` in the place of each tensor
    ahead: ndarray  # how many more of its tokens come right after each one
    # Where the model has several axes of position: how far each token is from where a text's would
    # be, [axes, tokens], and how far it moves all that follows, [tokens].
    offsets: ndarray | None = None
    gains: ndarray | None = None
    geometry: dict[str, Tensor] = field(default_factory=dict)  # that the model works those out from


def side_by_side(output: Mapping[str, Any], tokens: int) -> tuple[Tensor, dict[str, Any]]:
    """Flattens the output of `get_image_features`, and returns the form that it had."""
    columns: list[Tensor] = []

    def form_of(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return type(value)(map(form_of, value))
        start = sum(each.shape[1] for each in columns)
        columns.append(value.reshape(tokens, value.shape[-1]))
        return _Columns(start, start + value.shape[-1], value.ndim > 2)

    form = {name: form_of(value) for name, value in output.items() if name not in _OF_THE_TOWER}
    return torch.cat(columns, 1), form


class Shown:
    """The pictures that some passes may show. Methods take ids that may stand for features."""

    def __init__(
        self,
        encoded: Mapping[int, EncodedPicture],
        placeholder: int = 0,
        lookahead: Lookahead = "none",
        *,
        learns: bool = False,
    ) -> None:
        """If it `learns`, the features collect their gradients."""
        self._encoded, self._placeholder, self._lookahead = encoded, placeholder, lookahead
        self._features = {
            code: each.features.detach().float().requires_grad_() if learns else each.features
            for code, each in encoded.items()
        }

    @property
    def gradients(self) -> dict[int, Tensor]:
        return {code: each.grad for code, each in self._features.items() if each.grad is not None}

    def inputs(self, ids: ndarray, positions: ndarray, device: torch.device) -> PassInputs:
        """Returns the start of a pass's inputs: the model's own ids, and the features for them."""
        own = to_device(np.where(ids < 0, self._placeholder, ids), device)
        return PassInputs(own, to_device(positions, device), pictures=self._outputs(ids, device))

    def positions(self, plain: ndarray, sequences: Iterable[tuple[Indices, ndarray]]) -> ndarray:
        """Moves rows' positions as the pictures before them ask, which gives [axes, rows].

        `sequences` has the ids of each whole sequence, and the rows of its last tokens.
        """
        if not self._axes:
            return plain
        moved = np.zeros((self._axes, len(plain)), np.int64)
        for ids, rows in sequences:
            moved[:, rows] = self._offsets(np.asarray(ids))[:, -1 - len(rows) : -1]
        return plain + moved

    def shift(self, sequence: Indices) -> int:
        """Returns how far the position of any text after a sequence is from its index."""
        return int(self._offsets(np.asarray(sequence))[0, -1]) if self._axes else 0

    def ahead(self, ids: ndarray) -> Ahead | None:
        """Says which rows see later ones, or returns None if none does."""
        if self._lookahead == "none" or not (runs := self._runs(ids)):
            return None
        counts = np.zeros(len(ids), np.int64)
        for code, rows, numbers in runs:
            counts[rows] = self._encoded[code].ahead[numbers]
        return Ahead(counts, self._lookahead == "windowed layers")

    def check_whole(self, ids: ndarray) -> None:
        """Refuses ids that were made for another count of features than the tower gave."""
        codes, numbers = parts_of(ids[ids < 0])
        for code in np.unique(codes).tolist():
            count, planned = len(self._features[code]), int(numbers[codes == code].max()) + 1
            if count != planned:
                raise RunError(
                    f"A picture has {planned:,} tokens in its prompt, and the model's processor "
                    f"now gives it {count:,}."
                )

    def _outputs(self, ids: ndarray, device: torch.device) -> dict[str, Any] | None:
        """Returns the features of these rows as the model takes them, or None if there are none."""
        if not (runs := self._runs(ids)):
            return None
        parts = [self._features[code][torch.from_numpy(n)] for code, _, n in runs]
        features = torch.cat(parts).to(device)

        def filled(form: Any) -> Any:
            if not isinstance(form, _Columns):
                return type(form)(map(filled, form))
            own = features[:, form.start : form.stop]
            return own[None] if form.is_batched else own

        form = self._encoded[runs[0][0]].form
        return {"image": SimpleNamespace(**{name: filled(each) for name, each in form.items()})}

    @property
    def _axes(self) -> int:
        """The number of axes of a position, or 0 where it is a plain number."""
        first = next(iter(self._encoded.values()), None)
        return 0 if first is None or first.offsets is None else len(first.offsets)

    def _offsets(self, sequence: ndarray) -> ndarray:
        """Returns how far each token, and one more, is from its index, [axes, tokens + 1]."""
        offsets = np.zeros((self._axes, len(sequence) + 1), np.int64)
        gains = np.zeros(len(sequence) + 1, np.int64)
        for code, rows, numbers in self._runs(sequence):
            own = self._encoded[code]
            assert own.offsets is not None and own.gains is not None
            offsets[:, rows], gains[rows + 1] = own.offsets[:, numbers], own.gains[numbers]
        return offsets + gains.cumsum()

    def _runs(self, ids: ndarray) -> list[tuple[int, ndarray, ndarray]]:
        """Returns each stretch of one picture: its code, its rows, and their features' numbers."""
        (rows,) = (ids < 0).nonzero()
        codes, numbers = parts_of(ids[rows])
        bounds = [*np.flatnonzero(np.diff(codes, prepend=-1)).tolist(), len(rows)]
        return [(int(codes[a]), rows[a:b], numbers[a:b]) for a, b in itertools.pairwise(bounds)]
