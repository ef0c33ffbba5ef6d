"""Pictures for vLLM: it is handed the ids as they are, and features from transformers' own tower.

Given pictures, vLLM would expand their placeholders and resize their pixels by code of its own.
This way the generator and the trainer read the same, and a picture is encoded once for both.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.inputs import mm_input
from vllm.model_executor.models.utils import StageMissingLayer
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    MultiModalKwargsItems,
    PlaceholderRange,
)

from rlexp.batching.picture_ids import parts_of
from rlexp.config.schema import ParallelismConfig
from rlexp.generation.session import TurnRequest
from rlexp.modeling.loading import ModelSpec, skeleton
from rlexp.modeling.vision.features import EncodedPicture
from rlexp.modeling.vision.tower import Tower, keep_stock_attention, tower_parameters
from rlexp.parallel.groups import SingleGroup
from rlexp.parallel.linear import convert_linears
from rlexp.parallel.mesh import Mesh
from rlexp.parallel.parallelize import stored_tensors

_FEATURES = "rlexp_features"


class VllmPictures:
    def __init__(self, spec: ModelSpec, device: str) -> None:
        assert spec.vision is not None
        module, self._processor = skeleton(spec), spec.vision.processor
        convert_linears(module)
        keep_stock_attention(module)
        _allocate(module, tower_parameters(module), device)
        text = {*stored_tensors(module.get_decoder()).values()}
        tensors = stored_tensors(module).items()
        self._weights = {name: t.data for name, t in tensors if not (t.is_meta or t in text)}
        mesh = Mesh.of(SingleGroup(), ParallelismConfig.of(), device)
        autocast = partial(torch.autocast, device, torch.bfloat16, spec.dtype != "float32")
        self.tower = Tower(module, spec.vision, mesh, autocast)

    @property
    def engine_options(self) -> dict[str, Any]:
        """vLLM must build its own tower, or Qwen3-VL would drop some features."""
        return {
            "skip_tokenizer_init": False,
            "skip_mm_profiling": True,
            "mm_processor_cache_gb": 0,
            "mm_processor_kwargs": self._processor.kwargs,
            "limit_mm_per_prompt": {"video": 0, "audio": 0},
        }

    def holds(self, name: str) -> bool:
        return name in self._weights

    def take(self, tensors: dict[str, Tensor]) -> None:
        """Moves the tower's tensors out of those that are for vLLM."""
        for name in tensors.keys() & self._weights.keys():
            self._weights[name].copy_(tensors.pop(name))

    def prompt(self, turn: TurnRequest, version: int) -> Any:
        """Returns vLLM's input for a turn. Its caches know a picture by hash and `version`."""
        ids = np.array(turn.prompt)
        (rows,) = (ids < 0).nonzero()
        codes, numbers = parts_of(ids[rows])
        (firsts,) = (numbers == 0).nonzero()
        shown = codes[firsts].tolist()
        return mm_input(
            np.where(ids < 0, self._processor.placeholder, ids).tolist(),
            MultiModalKwargsItems({"image": [_item(turn.pictures[code]) for code in shown]}),
            {"image": [f"{code} {version}" for code in shown]},
            {"image": list(map(_place, np.split(rows, firsts[1:])))},
        )


def take_features(model: Any, dtype: torch.dtype) -> None:
    """Has a model inside vLLM use the features that come with a request, and frees its tower."""
    for name in model._tower_model_names:
        tower = model.get_submodule(name).to("meta")
        model.set_submodule(name, StageMissingLayer("vision_tower", tower))
    model.embed_multimodal = lambda **given: tuple(each.to(dtype) for each in given[_FEATURES])


def _item(picture: EncodedPicture) -> MultiModalKwargsItem:
    tensors = {_FEATURES: picture.features} | picture.geometry
    field = MultiModalBatchedField()
    return MultiModalKwargsItem({k: MultiModalFieldElem(v, field) for k, v in tensors.items()})


def _place(rows: Sequence[int] | np.ndarray) -> PlaceholderRange:
    """Returns where a picture is, which may have tokens of text between its features."""
    first, length = int(rows[0]), int(rows[-1] - rows[0]) + 1
    is_feature = torch.from_numpy(np.isin(np.arange(first, first + length), rows))
    return PlaceholderRange(first, length, None if len(rows) == length else is_feature)


def _allocate(module: nn.Module, parameters: Collection[Tensor], device: str) -> None:
    """Gives memory to these parameters of a model on the meta device, and moves its buffers."""
    for part in module.modules():
        for name, parameter in list(part.named_parameters(recurse=False)):
            if parameter in parameters:
                setattr(part, name, nn.Parameter(torch.empty_like(parameter, device=device)))
        for name, buffer in list(part.named_buffers(recurse=False)):
            setattr(part, name, buffer.to(device))
