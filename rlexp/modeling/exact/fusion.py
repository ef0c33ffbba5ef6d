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
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves

from rlexp import console
from rlexp.errors import first_line

P, T = ParamSpec("P"), TypeVar("T")

SMALLEST = 2**12  # values; smaller calls do not count, so a tiny model compiles nothing
WORTH_COMPILING = 2**23  # values that a function has taken in all
_LARGEST = 2**31  # values; a GPU's kernel may index them with 32 bits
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
        with no_dispatch():
            return function(*args, **kwargs)

    return run


class Fused:
    """Wraps a function whose arguments are tensors and constants. It takes no gradient.

    torch.compile would do, but its checks of each call take longer than a decoding step's kernels.
    So there is one kernel for each form of the arguments, with their sizes left open.
    """

    compiles = True  # until it has failed once in this process

    def __init__(self, function: Callable[..., Any]) -> None:
        self.plain = function
        self._kernels: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self._work = Counter[tuple[Any, ...]]()

    def __call__(self, *args: Any) -> Any:
        form, tensors, size = [], [], 0
        for each in args:
            if isinstance(each, Tensor):
                is_turned = not each.is_contiguous() and each.ndim > 1 and each.mT.is_contiguous()
                form.append((each.dtype, each.is_cpu, is_turned, *[min(n, 2) for n in each.shape]))
                tensors.append(each if is_turned else each.contiguous())
                size = max(size, each.numel())
            else:
                form.append(each)
        if (kernel := self._kernels.get(key := tuple(form))) and size < _LARGEST:
            return kernel(*tensors)
        plain = _with_constants(self.plain, args)
        self._work[key] += size if SMALLEST <= size < _LARGEST else 0
        is_due = Fused.compiles and not kernel and self._work[key] >= WORTH_COMPILING
        if is_due and not _is_capturing(tensors[0]):
            with ThreadPoolExecutor(1) as thread:  # A new thread has none of this one's modes.
                self._kernels[key] = thread.submit(_compiled, plain, tensors).result()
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
    import torch._inductor
    from torch.fx.experimental import _config
    from torch.fx.experimental.proxy_tensor import make_fx

    def copies() -> list[Tensor]:
        return [each.detach().clone() for each in examples]

    try:
        with warnings.catch_warnings(action="ignore"), _config.patch(use_duck_shape=False):
            graph = make_fx(plain, tracing_mode="symbolic")(*copies())
            shapes = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
            kernel: Any = torch._inductor.compile(graph, shapes, options=_OPTIONS)
        found, expected = (tree_leaves(each(*copies())) for each in (kernel, plain))
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    except Exception as error:  # noqa: BLE001 - a compiler can fail in any way
        console.warn(
            "numerics=exact is slower here, with the same results, since torch cannot compile its "
            f"kernels. On a CPU that takes a C++ compiler. ({first_line(error)})"
        )
        Fused.compiles = False
        return plain
    return kernel
