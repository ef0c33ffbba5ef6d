"""A model's vision tower, which runs apart from the passes through its text model.

Every rank holds the whole tower, so any rank can encode any picture with no help from the others.
A tower that is trained gets its gradient afterwards: the passes leave one on each picture's
features, and the tower then runs again to carry that back.
"""

import contextvars
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlexp.batching.picture_ids import Pictures
from rlexp.files.pictures import Picture
from rlexp.modeling.vision.features import EncodedPicture, Lookahead, Shown, side_by_side
from rlexp.modeling.vision.processor import Processor
from rlexp.parallel.mesh import Mesh
from rlexp.process import heartbeat


@dataclass(frozen=True)
class VisionSpec:
    processor: Processor
    lookahead: Lookahead = "none"  # where a picture's tokens see each other in both directions
    reached: frozenset[str] = frozenset()  # the tower's parameters that are used, `unnumbered`
    trains: bool = False

    @property
    def trained(self) -> frozenset[str]:
        return self.reached if self.trains else frozenset()


def tower_parameters(module: PreTrainedModel) -> set[nn.Parameter]:
    """Returns the parameters that text does not reach."""
    if module.config.get_text_config() is module.config:
        return set()
    parts = module.get_decoder(), module.get_input_embeddings(), module.get_output_embeddings()
    return set(module.parameters()) - {each for part in parts for each in part.parameters()}


def keep_stock_attention(module: PreTrainedModel) -> None:
    """Gives the towers transformers' own attention, since their tokens are in no pack."""
    text = set(module.get_decoder().modules())
    for part in module.base_model.children():
        if isinstance(part, PreTrainedModel) and part not in text:
            part.set_attn_implementation("sdpa" if part._supports_sdpa else "eager")


class Tower:
    def __init__(
        self,
        module: PreTrainedModel,
        spec: VisionSpec,
        mesh: Mesh,
        autocast: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self._model, self._placeholder = module.base_model, module.config.image_token_id
        self._spec, self._mesh, self._autocast = spec, mesh, autocast
        self.learns = any(each.requires_grad for each in tower_parameters(module))

    def encode(self, picture: Picture) -> EncodedPicture:
        """Runs the tower on one picture alone, so that its features depend on no other."""
        inputs = self._inputs(picture)
        with torch.no_grad():  # The new context leaves out what a decoder has set up.
            features, form = contextvars.Context().run(self._features, inputs)
        (rows,) = (inputs["input_ids"][0] == self._placeholder).numpy().nonzero()
        block_ends = np.flatnonzero(np.diff(rows, append=-1) != 1)
        ahead = block_ends[block_ends.searchsorted(np.arange(len(rows)))] - np.arange(len(rows))
        return self._placed(EncodedPicture(features.cpu(), form, ahead), inputs, rows)

    @contextmanager
    def showing(
        self, encoded: Mapping[int, EncodedPicture], learning: Pictures | None = None
    ) -> Iterator[Shown]:
        """Surrounds passes. The tower then gets the gradient of the `learning` pictures."""
        shown = Shown(encoded, self._placeholder, self._spec.lookahead, learns=bool(learning))
        yield shown
        # Tensor-parallel ranks all have the same gradients, so they take turns.
        own = list(shown.gradients.items())[self._mesh.tp.rank :: self._mesh.tp.size]
        for code, gradient in own:
            assert learning is not None
            with torch.enable_grad():
                features, _ = self._features(self._inputs(learning[code]))
            features.backward(gradient.to(features))

    def _inputs(self, picture: Picture) -> dict[str, Tensor]:
        processor = self._spec.processor
        inputs = processor(processor.token, [picture.decode()])
        ids = inputs["input_ids"]  # The probe's miniature has another placeholder.
        return inputs | {"input_ids": ids.where(ids != processor.placeholder, self._placeholder)}

    def _features(self, inputs: dict[str, Tensor]) -> tuple[Tensor, dict[str, Any]]:
        encode, device = self._model.get_image_features, self._mesh.device
        taken = {name: each.to(device) for name, each in _taken_by(encode, inputs).items()}
        with self._autocast():
            output = encode(**taken, return_dict=True)
        heartbeat.beat()
        return side_by_side(output, int((inputs["input_ids"] == self._placeholder).sum()))

    def _placed(
        self, picture: EncodedPicture, inputs: dict[str, Tensor], rows: ndarray
    ) -> EncodedPicture:
        """Asks a model with several axes of position for the picture's, and for the next text's."""
        if not (rope_index := getattr(self._model, "get_rope_index", None)):
            return picture
        taken = _taken_by(rope_index, inputs)
        longer = {
            name: F.pad(taken.pop(name), (0, 1)) for name in [*taken] if name.endswith("_ids")
        }
        taken.pop("attention_mask", None)
        positions = rope_index(**longer, **taken)[0][:, 0].numpy()
        moved, ends = positions - np.arange(positions.shape[1]), picture.ahead == 0
        gains = np.zeros(len(rows), np.int64)
        gains[ends] = np.diff(moved[0, rows[ends] + 1], prepend=0)
        offsets = moved[:, rows] - (gains.cumsum() - gains)
        geometry = {name: each[0] for name, each in taken.items()}
        return replace(picture, offsets=offsets, gains=gains, geometry=geometry)


def _taken_by(function: Callable[..., Any], inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: inputs[name] for name in inspect.signature(function).parameters if name in inputs}
