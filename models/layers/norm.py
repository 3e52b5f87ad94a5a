"""Root-mean-square normalisation."""

from torch import Tensor

from polystage.models.scope import Scope


class RMSNorm:
    def __init__(self, scope: Scope, width: int, eps: float) -> None:
        self.weight = scope.vector(scope.weight("weight", width))
        self._eps = eps
        self._kernels = scope.site.kernels

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self.weight, self._eps)

    def after_adding(self, residual: Tensor, update: Tensor, scale: float) -> Tensor:
        """Add ``scale * update`` to ``residual`` in place, and return its norm."""
        return self._kernels.add_rms_norm(residual, update, scale, self.weight, self._eps)
