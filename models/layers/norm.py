"""Root-mean-square normalisation."""

import torch
from torch import Tensor

from polystage.models.weight_builder import WeightBuilder


class RMSNorm:
    def __init__(self, builder: WeightBuilder, width: int, eps: float, centered: bool = False) -> None:
        """A ``centered`` one scales by one plus its weight, a sum that sixteen bits would round."""
        self.weight = builder.vector(
            builder.weight("weight", width), dtype=torch.float32 if centered else None, plus=centered
        )
        bias = builder.added_bias()
        self.bias = builder.vector(bias) if bias else None
        self._eps = eps
        self._kernels = builder.ctx.kernels

    def __call__(self, x: Tensor) -> Tensor:
        y = self._kernels.rms_norm(x, self.weight, self._eps)
        return y if self.bias is None else y.add_(self.bias)

    def after_adding(self, residual: Tensor, update: Tensor, scale: float) -> Tensor:
        """Add ``scale * update`` to ``residual`` in place, and return its norm."""
        y = self._kernels.add_rms_norm(residual, update, scale, self.weight, self._eps)
        return y if self.bias is None else y.add_(self.bias)
