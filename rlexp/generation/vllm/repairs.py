"""Changes to a model inside vLLM. They need only torch, and are applied by `LLM.apply_model`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def limit_vocabulary(model: Any, size: int | None, banned: Sequence[int] = ()) -> None:
    """Keeps vLLM from sampling banned ids, and the embedding's padding rows from `size` on.

    Only -inf will do. vLLM's CUDA kernel searches for the cut of top-k and top-p between the
    smallest and the largest finite logit, and never finds it if one of them is -1e30.
    """
    compute = type(model).compute_logits

    def limited(*args: Any, **kwargs: Any) -> Tensor | None:
        logits = compute(model, *args, **kwargs)
        if logits is not None and size is not None:
            logits[..., size:] = -torch.inf
        for token in banned if logits is not None else ():
            logits[..., token : token + 1] = -torch.inf
        return logits

    model.compute_logits = limited


def save_constants(model: nn.Module) -> dict[tuple[str, str], Tensor]:
    """Copies the tensors that are neither weights nor buffers, such as ALiBi's slopes.

    vLLM's deepest sleep frees their memory, and no weight update fills it again.
    """
    return {key: tensor.to("cpu", copy=True) for key, tensor in _constants(model)}


def restore_constants(model: nn.Module, saved: Mapping[tuple[str, str], Tensor]) -> None:
    with torch.inference_mode():
        for key, tensor in _constants(model):
            if key in saved:
                tensor.copy_(saved[key])  # CUDA graphs hold its address.


def _constants(model: nn.Module) -> Iterator[tuple[tuple[str, str], Tensor]]:
    for path, module in model.named_modules():
        kernel = getattr(module, "impl", None)  # An attention layer's kernel is no module.
        for prefix, holder in (("", vars(module)), ("impl.", getattr(kernel, "__dict__", {}))):
            for name, value in holder.items():
                # Anything larger is a cache or a copy of weights.
                is_small = isinstance(value, Tensor) and value.ndim < 2 and "cache" not in name
                if is_small and not isinstance(value, nn.Parameter):
                    yield (path, prefix + name), value


def repack_experts_anew(model: nn.Module) -> None:
    """Drops the experts' CPU kernels before a weight update, so that it builds them again.

    vLLM repacks experts only as it builds their kernel, and would read new weights as if packed.
    """
    for module in model.modules():
        if hasattr(method := getattr(module, "quant_method", None), "moe_kernel"):
            vars(method)["moe_kernel"] = None
