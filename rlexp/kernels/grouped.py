"""The product of each group of rows with a matrix of its own, as experts need."""

import torch.nn.functional as F
from torch import Tensor

ALIGNMENT = 8  # values; torch's kernel needs rows of a multiple of 16 bytes


def grouped_product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiplies rows [n, in] by matrices [groups, in, out]. `ends` is where each group stops."""
    if not len(rows):  # The matrices must still get a gradient, of zero.
        return rows @ matrices[0]
    inputs, outputs = matrices.shape[1:]
    if inputs % ALIGNMENT or outputs % ALIGNMENT:
        rows = F.pad(rows, (0, -inputs % ALIGNMENT))
        matrices = F.pad(matrices, (0, -outputs % ALIGNMENT, 0, -inputs % ALIGNMENT))
        return F.grouped_mm(rows, matrices, offs=ends)[:, :outputs]
    return F.grouped_mm(rows, matrices, offs=ends)
