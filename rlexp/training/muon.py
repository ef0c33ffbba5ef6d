"""Muon (Jordan et al., 2024): momentum, made nearly orthogonal by a Newton-Schulz iteration.

It is `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"` (Liu et al. 2025, arXiv:2502.16982),
so that AdamW's learning rate suits it. The iteration runs in the model's precision. In bfloat16,
which torch always takes, a gradient's last bits would change the update by 1%.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Conv1D

from rlexp.config.schema import TrainConfig
from rlexp.modeling.base import LanguageModel
from rlexp.parallel.experts import is_experts
from rlexp.parallel.whole_matrices import WholeMatrices
from rlexp.process import heartbeat

_STEPS, _COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)
_ADAMW_RMS = 0.2  # the usual size of an element of AdamW's update
_LEAST_NORM = 1e-7


class Muon:
    """Updates the hidden matrices among a rank's trained `weights`. All ranks call it together."""

    def __init__(
        self, model: LanguageModel, weights: Mapping[str, Tensor], config: TrainConfig
    ) -> None:
        self._model, self._config = model, config
        hidden, tensors = set(hidden_matrices(model.module)), model.sharding.tensors
        self.weights = {name: part for name, part in weights.items() if tensors[name] in hidden}
        self._momenta: dict[str, Tensor] = {}
        self._wholes = WholeMatrices(model.sharding, self.weights)

    @property
    def momenta(self) -> dict[str, Tensor]:
        """Each weight's momentum. They take no memory until they are first needed."""
        if not self._momenta:
            self._momenta = {name: torch.zeros_like(part) for name, part in self.weights.items()}
        return self._momenta

    def step(self, gradients: Mapping[str, Tensor], lr: float) -> None:
        """Makes one update, with Nesterov's momentum, and overwrites the gradients."""
        beta = self._config.momentum
        with self._model.numerics():
            for name, momentum in self.momenta.items():
                momentum.mul_(beta).add_(gradients[name], alpha=1 - beta)
                gradients[name].mul_(1 - beta).add_(momentum, alpha=beta)
            for name, rows, update in self._wholes.map(self._orthogonalised, gradients):
                weight = self.weights[name][rows].mul_(1 - lr * self._config.weight_decay)
                weight.sub_(update.to(weight.device), alpha=lr)
                heartbeat.beat()

    def _orthogonalised(self, matrices: Tensor) -> Tensor:
        """Takes [..., rows, columns], and moves each matrix's singular values toward one size."""
        (a, b, c), product = _COEFFICIENTS, self._model.product
        is_tall = matrices.shape[-2] > matrices.shape[-1]
        x = (matrices if is_tall else matrices.mT).contiguous()  # [..., long, short]
        x = x / torch.linalg.vector_norm(x, 2, (-2, -1), keepdim=True).clamp(min=_LEAST_NORM)
        for _ in range(_STEPS):
            gram = product(x.mT, x.mT)  # It is symmetric, and so is its polynomial.
            x = x.mul(a).add_(product(x, product(gram, gram).mul_(c).add_(gram, alpha=b)))
        return (x if is_tall else x.mT) * (_ADAMW_RMS * math.sqrt(x.shape[-2]))


def hidden_matrices(model: Any) -> Iterator[Tensor]:
    """Yields the weights of linear layers and of experts, with their adapters, but not the head."""
    head = model.get_output_embeddings()
    for module in model.modules():
        if isinstance(module, nn.Linear | Conv1D) and module is not head:
            yield module.weight
        elif is_experts(module):
            yield from (each for each in module.parameters() if each.ndim == 3)
