"""A stack of experts whose slots can be given to other experts while the model runs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from polystage.models.checkpoint.conversion import Conversion
from polystage.models.checkpoint.weights import Weight
from polystage.models.weight_builder import Parameter, WeightBuilder, read_biases, write_blocks
from polystage.platforms.eplb_config import MOST_MOVES
from polystage.platforms.reference.activation import Activation
from polystage.platforms.reference.matrix import MatrixSpec
from polystage.platforms.reference.quantization import QuantizedRows, QuantSpec


class HostExpert(NamedTuple):
    """One expert's part of a stack, read and converted."""

    blocks: list[Tensor | QuantizedRows]
    bias: Tensor | None


class MovableStack:
    def __init__(
        self,
        builder: WeightBuilder,
        groups: list[list[Weight]],
        held: Sequence[int],
        gated: bool,
        activation: Activation,
        biases: Sequence[Weight],
    ) -> None:
        """As ``WeightBuilder.stack``, given all of a layer's experts. The slots begin with those that are ``held``.

        The format suits them all, so it is the same on every rank.
        """
        ctx, parts = builder.ctx, [part for each in groups for part in each]
        self._groups, self._biases, self._checkpoint = groups, biases, builder.checkpoint
        self._conversion = conversion = Conversion(parts, ctx.weights, ctx.dtype)
        rows, columns = sum(len(part.rows) for part in groups[0]), len(parts[0].columns)
        spec = MatrixSpec(rows, columns, conversion.stored, len(held), gated, True, activation, movable=True)
        self.matrix = matrix = ctx.kernels.matrix(spec, ctx.dtype, ctx.device)

        def load() -> None:
            for slot, expert in enumerate(held):
                write_blocks(matrix, slot, conversion.all_blocks(groups[expert]))

        # Before a switch, the host holds the new experts. A code takes a byte there, and each row has its own scales.
        each = 1 + 5 / spec.stored.width if isinstance(spec.stored, QuantSpec) else 4
        waiting = int(min(MOST_MOVES, len(held)) * rows * (columns + 8) * each)
        builder.parameters.append(Parameter(matrix, load, conversion.overhead + waiting))
        if biases or any(map(self._folded_bias, parts)):
            matrix.bias = builder.derived((len(held), rows), lambda: self._read_biases(held))

    def read(self, expert: int) -> HostExpert:
        """It does not use the device, so any thread may call it."""
        bias = None if self.matrix.bias is None else self._read_biases([expert])[0].to(self.matrix.dtype)
        return HostExpert(list(self._conversion.all_blocks(self._groups[expert])), bias)

    def write(self, slot: int, expert: HostExpert) -> None:
        """In place, since graphs hold the addresses."""
        write_blocks(self.matrix, slot, expert.blocks)
        if self.matrix.bias is not None and expert.bias is not None:
            self.matrix.bias[slot].copy_(expert.bias)

    def _read_biases(self, experts: Sequence[int]) -> Tensor:
        if self._biases:
            every = torch.cat([each.read().flatten() for each in self._biases])
            return every.view(len(self._groups), -1)[list(experts)]
        parts = [part for expert in experts for part in self._groups[expert]]
        return read_biases(parts, list(map(self._folded_bias, parts)), self.matrix.dtype).view(len(experts), -1)

    def _folded_bias(self, part: Weight) -> Weight | None:
        return self._checkpoint.folded_bias(part.module) if part.module else None
