"""torch's two libraries for float32 products on a CPU, and the layout of weights that each likes.

MKL, the default, is the faster on Intel's processors. On others it takes slow paths, and oneDNN
wins. The choice never depends on a timing, since a resumed run must round alike.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
MKL_IS_TUNED = torch.backends.mkl.is_available() and (
    "Intel" in torch.cpu.get_capabilities()["cpu_name"]
)
HAS_BFLOAT16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
PANEL = 48  # output features: three AVX-512 registers, or six of AVX2


def onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns left @ right.T + bias, by oneDNN."""
    return torch.ops.mkldnn._linear_pointwise.default(left, right, bias, "none", [], "")


class Reordered:
    """Weights of one input, as one matrix in the layout that oneDNN would make for each product."""

    def __init__(self, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> None:
        whole = torch.cat(list(weights)) if len(weights) > 1 else weights[0]
        self._weight = torch.ops.mkldnn._reorder_linear_weight(whole, 32)
        self._bias = torch.cat(list(biases)).to(whole.dtype) if biases else None
        self._widths, self._dtype = [len(weight) for weight in weights], whole.dtype

    def products(self, features: Tensor) -> Sequence[Tensor]:
        whole = onednn(features.to(self._dtype), self._weight, self._bias)
        return whole.split_with_sizes(self._widths, -1)


class Panels:
    """Weights of one input, cut into narrow panels for one batched product: [panels, in, PANEL].

    MKL reads such a panel straight through. A whole matrix it would first copy, in every product.
    """

    def __init__(self, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> None:
        self._widths, self._biases = [len(weight) for weight in weights], biases
        self._counts = [-(-width // PANEL) for width in self._widths]
        self._panels = weights[0].new_empty(sum(self._counts), weights[0].shape[1], PANEL)
        for weight, panels in zip(weights, self._panels.split(self._counts), strict=True):
            whole, rest = divmod(len(weight), PANEL)
            panels[:whole] = weight[: whole * PANEL].unflatten(0, (whole, PANEL)).mT
            if rest:
                panels[whole] = F.pad(weight[-rest:].T, (0, PANEL - rest))

    def products(self, features: Tensor) -> list[Tensor]:
        shape = features.shape
        rows = features.contiguous().view(-1, shape[-1]).expand(self._panels.shape[0], -1, -1)
        by_row = torch.bmm(rows, self._panels).transpose(0, 1)  # [rows, panels, PANEL]
        parts = []
        for part, width in zip(by_row.split_with_sizes(self._counts, 1), self._widths, strict=True):
            padded = part.reshape(*shape[:-1], -1)
            parts.append(padded[..., :width].contiguous() if width % PANEL else padded)
        return list(map(torch.add, parts, self._biases)) if self._biases else parts
