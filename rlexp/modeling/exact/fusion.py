"""Compiles a function of tensors into one kernel, once it has done enough work to be worth that.

The compiled form has the same bits as the plain one, so when it takes over affects only speed.
"""

import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rlexp import console
from rlexp.errors import first_line

P = ParamSpec("P")
T = TypeVar("T")

SMALLEST = 2**12  # values; smaller calls do not count, so a tiny model compiles nothing
WORTH_COMPILING = 2**21  # values that a function has taken in all
_LARGEST = 2**29  # values; a GPU's kernel may index them, and three digits of each, with 32 bits
_CHECKED = 101  # A new kernel is checked on so many values along each dimension.
_WARNINGS = console.Warnings()
_OPTIONS = {
    "compile_threads": 1,
    "cpp.dynamic_threads": True,
    "cpp.enable_floating_point_contract_flag": "off",
    # On a GPU, these turn off fused multiply-adds and approximate division.
    "emulate_precision_casts": True,
    "eager_numerics.division_rounding": True,
}


def unwatched(function: Callable[P, T]) -> Callable[P, T]:
    """Hides a function's operations from `ExactOperations`, since it is exact as it is written."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        with torch._C._DisableTorchDispatch():
            return function(*args, **kwargs)

    return run


def unwatched_backward(function: Callable[..., T]) -> Callable[..., T]:
    """Does so for `backward(ctx, saved_tensors, *grads)`.

    The saved tensors are read first, since that may recompute a layer, which must be watched.
    """
    hidden = unwatched(function)
    return lambda ctx, *grads: hidden(ctx, ctx.saved_tensors, *grads)


class Fused:
    """Wraps a function whose arguments are tensors and constants. It takes no gradient.

    It returns a tensor, a tuple of several, or nothing if it writes into its arguments.

    torch.compile would do, but its checks of each call take longer than a decoding step's kernels.
    So there is one kernel for each form of the arguments, with their sizes left open.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.plain = function
        self._kernels: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self._work = Counter[tuple[Any, ...]]()

    def __call__(self, *args: Any) -> Any:
        form, tensors, size = [], [], 0
        for each in args:
            if isinstance(each, Tensor):
                is_turned = not each.is_contiguous() and each.ndim > 1 and each.mT.is_contiguous()
                form.append((each.dtype, each.is_cpu, is_turned, *[n > 1 for n in each.shape]))
                tensors.append(each if is_turned else each.contiguous())
                size = max(size, each.numel() or _LARGEST)
            else:
                form.append(each)
        if (kernel := self._kernels.get(key := tuple(form))) and size < _LARGEST:
            return kernel(*tensors)
        plain = _with_constants(self.plain, args)
        if SMALLEST <= size < _LARGEST and not _is_capturing(tensors[0]):
            self._work[key] += size
            if self._work[key] >= WORTH_COMPILING:
                with ThreadPoolExecutor(1) as thread:  # A new thread has none of this one's modes.
                    self._kernels[key] = thread.submit(_compiled, plain, tensors).result()
                return self._kernels[key](*tensors)
        return plain(*tensors)


def _with_constants(function: Callable[..., Any], args: tuple[Any, ...]) -> Callable[..., Any]:
    """Returns the function of the tensors alone. It keeps no reference to those in `args`."""
    constants = {place: each for place, each in enumerate(args) if not isinstance(each, Tensor)}
    count = len(args)

    def of_tensors(*tensors: Tensor) -> Any:
        given = iter(tensors)
        return function(*(constants[n] if n in constants else next(given) for n in range(count)))

    return of_tensors


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _compiled(plain: Callable[..., Any], examples: list[Tensor]) -> Callable[..., Any]:
    """Returns the kernel, or the plain function if there is no compiler or it changes a bit."""

    def outcome(function: Callable[..., Any]) -> list[Tensor]:
        corners = [each.detach()[(slice(_CHECKED),) * each.ndim].clone() for each in examples]
        return [each for each in tree_leaves([function(*corners), corners]) if each is not None]

    try:
        with warnings.catch_warnings(action="ignore"):
            kernel = _by_inductor(plain, examples)
        torch.testing.assert_close(outcome(kernel), outcome(plain), rtol=0, atol=0, equal_nan=True)
    except Exception as error:  # noqa: BLE001 - a compiler can fail in any way
        _WARNINGS.once(
            "numerics=exact is slower here, with the same results, since torch cannot compile its "
            f"kernels. On a CPU that takes a C++ compiler. ({first_line(error)})",
            kind="compiler",
        )
        return plain
    return kernel


def _by_inductor(plain: Callable[..., Any], examples: list[Tensor]) -> Callable[..., Any]:
    """Returns inductor's own code, without the layers for autograd that torch wraps it in."""
    from torch._functorch import config as autograd_config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch.fx.experimental import _config as tracing_config
    from torch.fx.experimental.proxy_tensor import make_fx

    made: list[Any] = []
    tracing: Any = tracing_config

    def keeping(*args: Any, **kwargs: Any) -> Any:
        made.append(compile_fx_inner(*args, **kwargs))
        return made[0]

    with (
        tracing.patch(use_duck_shape=False),
        autograd_config.patch(enable_autograd_cache=False),
    ):
        graph = make_fx(plain, tracing_mode="symbolic")(*(each.detach() for each in examples))
        shapes = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
        compile_fx(graph, shapes, inner_compile=keeping, config_patches=_OPTIONS)
    code = made[0].current_callable

    def kernel(*tensors: Tensor) -> Any:
        results = code(list(tensors))
        return results[0] if len(results) == 1 else results

    return kernel
