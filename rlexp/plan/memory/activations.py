"""Counts what a model's layers keep for the backward pass, by running them on fake tensors.

Fake tensors have shapes and no data, so a model of any size takes a moment and no memory. The pass
is the trainer's own, and nothing here knows what is inside a layer.
"""

import itertools
import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedConfig

from rlexp.batching.batch import Batch
from rlexp.config.schema import ParallelismConfig
from rlexp.modeling.base import LanguageModel
from rlexp.modeling.loading import ModelSpec, skeleton, wrap
from rlexp.parallel.groups import FakeGroup
from rlexp.parallel.mesh import Mesh
from rlexp.parallel.stages import layers_of
from rlexp.types import Continuation, Distribution, Example

# Two lengths tell what grows with the tokens from what does not, such as autocast's weights.
_SHORT, _LONG = 64, 128


def bytes_per_token(
    spec: ModelSpec, config: PreTrainedConfig, tp_rank: int = 0, tp_size: int = 1
) -> list[int] | None:
    """Returns what each layer keeps of one token, on a tensor-parallel rank.

    It is None for a model whose pass needs its data, such as one that loops over chosen experts.
    """
    mesh = Mesh.of(FakeGroup(tp_rank, tp_size), ParallelismConfig.of(tp=tp_size), "meta")
    model = wrap(skeleton(spec, config), mesh, replace(spec, router_loss_coef=0))
    if not (layers := layers_of(model.module.get_decoder())):
        return None
    # One layer stands for all of its kind. The first is apart, as its input may need no gradient.
    kinds = [(type(each), *(weight.shape for weight in each.parameters())) for each in layers]
    stand_ins = [kinds.index(kind, 1) if kind in kinds[1:] else 0 for kind in kinds]
    counted = layers[: max(stand_ins) + 1]
    for layer in layers[len(counted) :]:  # The pass never gets there, so they need no tensors.
        layer._modules.clear()
    quiet = mock.patch.object(logging.getLogger(FakeTensorMode.__module__), "disabled", True)
    # A kernel from another package must fail, and not be handed a null pointer.
    guarded = torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False)
    try:
        with quiet, guarded, FakeTensorMode(allow_non_fake_inputs=True), _AnyGroupedProduct():
            model.device = torch.device("cpu")  # Autocast and the fused kernels skip meta tensors.
            model.module.to_empty(device=model.device)
            short, long = (_kept(model, counted, tokens) for tokens in (_SHORT, _LONG))
    except Exception:  # noqa: BLE001 - It is the model's own code, and an estimate must not fail.
        return None
    return [(long[index] - short[index]) // (_LONG - _SHORT) for index in stand_ins]


def _kept(model: LanguageModel, layers: Sequence[nn.Module], tokens: int) -> list[int]:
    """Runs one sequence through the first layers, and returns the bytes that each one saved."""
    sizes, totals = dict[torch.UntypedStorage, int](), [0]

    def note(tensor: Tensor) -> None:
        sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()

    def after_layer(*_: Any) -> None:
        totals.append(sum(sizes.values()))
        if len(totals) > len(layers):
            raise _CountedError

    batch = Batch.of([Example((0,) * tokens, (Continuation((0,)),))])  # Nothing in it is padded.
    with ExitStack() as hooks, suppress(_CountedError), torch.enable_grad():
        hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(note, lambda kept: kept))
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(after_layer))
        model.forward(batch, Distribution(), None)
    return [after - before for before, after in itertools.pairwise(totals)]


class _CountedError(Exception):
    """Leaves the pass once every kind of layer has been counted."""


class _AnyGroupedProduct(TorchDispatchMode):
    """Gives the experts' product its shape. torch's own rule for that knows only bfloat16."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._grouped_mm.default:
            return args[0].new_empty(len(args[0]), args[1].shape[-1])
        return func(*args, **kwargs or {})
