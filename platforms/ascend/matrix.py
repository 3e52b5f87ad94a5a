"""Matmuls on Ascend: fused activations, grouped experts, and quantised weights that are never dequantised."""

import torch
from torch import Tensor

from polystage.platforms.ascend import matmul_operators, packed_weights
from polystage.platforms.ascend.matmul_operators import MOST_CHOICES, MOST_EXPERTS
from polystage.platforms.ascend.operators import LONGEST_AXIS
from polystage.platforms.ascend.releases import cann
from polystage.platforms.reference.activation import GELU_TANH
from polystage.platforms.reference.matrix import Matrix
from polystage.platforms.reference.quantization import QuantizedRows

_ROWS_AT_ONCE = 1 << 15  # of a matrix that is too long for one call, such as a vocabulary's


class AscendMatrix(Matrix):
    """It has the reference's layout, but for the quantised weights that an operator takes."""

    def _allocate(self, device: torch.device) -> tuple[Tensor, Tensor | None, Tensor | None]:
        packed = self._packed = packed_weights.allocate(self.spec, self.dtype, device)
        return (packed.codes, packed.scales, packed.offsets) if packed else super()._allocate(device)

    @property
    def native(self) -> bool:
        return self.packing is None or self._packed is not None

    @property
    def rewrite_bytes(self) -> int:
        return self._packed.rewrite_bytes if self._packed else 0

    def write(self, group: int, row: int, block: Tensor | QuantizedRows) -> None:
        if self._packed is None:
            super().write(group, row, block)
            return
        assert isinstance(block, QuantizedRows)
        self._packed.write(group, row, block)
        self.data = self._packed.codes  # a change of format makes a new tensor

    def lookup(self, ids: Tensor) -> Tensor:
        return self._packed.lookup(ids) if self._packed else super().lookup(ids)

    def _product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self._packed is None:
            return super()._product(x, bias)
        return self._activate(self._packed_product(range(self.spec.rows), x, bias))

    def only(self, rows: range, x: Tensor) -> Tensor:
        return self._packed_product(rows, x, None) if self._packed else super().only(rows, x)

    def _packed_product(self, rows: range, x: Tensor, bias: Tensor | None) -> Tensor:
        assert self._packed
        if not len(x):
            return x.new_empty(0, len(rows))
        step = _ROWS_AT_ONCE if self.spec.rows > LONGEST_AXIS else len(rows)
        runs = [slice(top, min(top + step, rows.stop)) for top in rows[::step]]
        parts = [self._packed.product(x, run, None if bias is None else bias[run]) for run in runs]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def experts(self, down: Matrix, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        groups = self.spec.groups
        within = len(x) and ids.shape[1] <= MOST_CHOICES
        if not (within and self._grouped and isinstance(down, AscendMatrix) and down._grouped):
            return super().experts(down, x, ids, weights)
        # Other ranks' rows go to one expert more. They are sorted last, where no product reaches them.
        ids = ids.to(torch.int32).masked_fill(ids < 0, groups).clamp_(max=groups)
        rows, places, counts = matmul_operators.permute(x, ids, groups + 1)
        rows = down._grouped_product(self._grouped_product(rows, counts[:groups]), counts[:groups])
        from_the_end = torch.arange(len(rows), 0, -1, device=x.device)
        rows.masked_fill_((from_the_end <= counts[groups:])[:, None], 0)
        return matmul_operators.unpermute(rows, places, weights.to(x.dtype))

    def sorted_experts(self, down: Matrix, rows: Tensor, counts: Tensor) -> Tensor | None:
        """Each expert's run of ``rows`` through it and ``down``, if the grouped matmul takes both."""
        if not (self._grouped and isinstance(down, AscendMatrix) and down._grouped):
            return None
        return down._grouped_product(self._grouped_product(rows, counts), counts)

    @property
    def _grouped(self) -> bool:
        """Whether the grouped matmul takes these experts."""
        return self.native and self.spec.groups <= MOST_EXPERTS and self.spec.columns <= LONGEST_AXIS

    def _grouped_product(self, rows: Tensor, counts: Tensor) -> Tensor:
        if self._packed:
            return self._activate(self._packed.grouped_product(rows, counts, self.bias))
        return self._activate(matmul_operators.grouped_product(rows, self.data.mT, counts, self.bias))

    def _batched(self, x: Tensor, owners: Tensor) -> Tensor:
        """For the reference's ``experts``, which cannot read packed weights. Its tiles are in order of expert."""
        if self._packed is None:
            return super()._batched(x, owners)
        counts = (owners[:, None] == torch.arange(self.spec.groups, device=x.device)).sum(0) * x.shape[1]
        return self._grouped_product(x.flatten(0, 1), counts).unflatten(0, x.shape[:2])

    def _activate(self, y: Tensor) -> Tensor:
        activation = self.spec.activation
        # Before CANN 9.0, torch_npu contradicts itself on the shape of npu_geglu's result.
        fused = not activation.cubic or (activation == GELU_TANH and cann() >= (9, 0))
        if not (self.spec.gated and fused and y.numel()):
            return super()._activate(y)
        return matmul_operators.geglu(y) if activation.cubic else matmul_operators.swiglu(y, activation)
