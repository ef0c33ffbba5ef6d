"""Gives a model's norms, gates and rotary embeddings kernels that take fewer operations.

transformers copies these functions from family to family, and some families then change theirs. So
one is replaced only if its code is that of a known one, whatever its name.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from rlexp.kernels.norm import rms_norm
from rlexp.kernels.rotary import rotate
from rlexp.kernels.swiglu import swiglu
from rlexp.transformers_internals import ACT2FN, Gemma2RMSNorm, Olmo2RMSNorm, modeling_llama

_ROTARY = "apply_rotary_pos_emb", "rotate_half"


def fuse_layers(model: nn.Module) -> None:
    module: Any
    for module in model.modules():
        kind = type(module)
        if "forward" in vars(module) or not inspect.isfunction(kind.forward):
            continue
        if any(
            _same(kind, each, "forward") for each in (modeling_llama.LlamaRMSNorm, Olmo2RMSNorm)
        ):
            module.forward = partial(_normalised, module, module.variance_epsilon, 0)
        elif _same(kind, Gemma2RMSNorm, "forward", "_norm"):
            module.forward = partial(_normalised, module, module.eps, 1)
        elif _same(kind, modeling_llama.LlamaMLP, "forward"):
            if type(module.act_fn) in (nn.SiLU, type(ACT2FN["silu"])):
                module.forward = partial(_gated, module)
        elif _ROTARY[0] in kind.forward.__code__.co_names and _same(
            inspect.getmodule(kind.forward), modeling_llama, *_ROTARY
        ):
            rebind(module, {_ROTARY[0]: _rotated})


def rebind(layer: nn.Module, names: Mapping[str, Callable[..., Any]]) -> None:
    """Gives a layer a `forward` of its own, in which these global names have other values."""
    stock = inspect.unwrap(type(layer).forward)
    scope = stock.__globals__ | dict(names)
    forward = FunctionType(stock.__code__, scope, None, stock.__defaults__, stock.__closure__)
    forward.__kwdefaults__ = stock.__kwdefaults__
    layer.forward = MethodType(forward, layer)


def _same(first: object, second: object, *functions: str) -> bool:
    return all(_code(getattr(first, f, None)) == _code(getattr(second, f)) for f in functions)


def _code(function: Any) -> object:
    if not inspect.isfunction(function):
        return object()  # It equals nothing.
    code = function.__code__
    constants = [each for each in code.co_consts if each != function.__doc__]
    return code.co_code, code.co_names, constants, function.__defaults__, function.__closure__


def _normalised(norm: Any, eps: float, offset: int, hidden_states: Tensor) -> Tensor:
    weight = norm.weight.float() + offset if offset else norm.weight.float()
    return rms_norm(hidden_states.float(), weight, eps).to(hidden_states.dtype)


def _gated(mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(swiglu(mlp.gate_proj(x), mlp.up_proj(x)))


def _rotated(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    if cos.requires_grad:  # Its frequencies are learned.
        return modeling_llama.apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim)
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return rotate(q, cos, sin), rotate(k, cos, sin)
