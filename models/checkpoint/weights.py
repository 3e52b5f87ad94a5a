"""Weights as layers see them: checked by name and shape, narrowed to a rank's slice, read a block at a time."""

import dataclasses
import re
from dataclasses import dataclass

import torch
from torch import Tensor

from polystage.models.checkpoint.tensors import Stored
from polystage.platforms.errors import PolystageError

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_MISMATCH = "config.json and the weights do not belong together; download the model again."


@dataclass(frozen=True)
class Weight:
    """A rectangle of one tensor, as [outputs, inputs]."""

    stored: Stored | None  # None when only the configs are known
    dtype: torch.dtype
    rows: range
    columns: range

    def narrow(self, rows: range | None = None, columns: range | None = None) -> "Weight":
        """A part of this one; the ranges count from its own corner."""
        return dataclasses.replace(
            self,
            rows=self.rows if rows is None else self.rows[rows.start : rows.stop],
            columns=self.columns if columns is None else self.columns[columns.start : columns.stop],
        )

    def read(self) -> Tensor:
        assert self.stored is not None
        return self.stored.read(self.rows, self.columns)


class Checkpoint:
    """Hands out weights, and remembers which, so that a tensor nobody asked for is noticed."""

    def __init__(self, table: dict[str, Stored] | None, dtype: torch.dtype) -> None:
        """Without a table, every tensor is taken to exist under its first name and to have ``dtype``."""
        self._table = table
        self._dtype = dtype
        self._claimed: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return self._table is not None and name in self._table

    def weight(self, name: str, *shape: int) -> Weight:
        """The tensor ``name``, which must have ``shape``. Its leading axes are flattened into rows."""
        rows, columns = range(torch.Size(shape[:-1]).numel()), range(shape[-1])
        if self._table is None:
            return Weight(None, self._dtype, rows, columns)
        stored = self._table.get(name)
        if stored is None:
            raise PolystageError(f"The checkpoint lacks the tensor {name}. {_MISMATCH}")
        if stored.shape != shape:
            raise PolystageError(f"{name} has shape {list(stored.shape)}, but should have {list(shape)}. {_MISMATCH}")
        if stored.dtype not in FLOATS:
            raise PolystageError(
                f"{name} is stored as {stored.dtype}, but config.json declares no quantisation for it. "
                "Use a float32, float16 or bfloat16 checkpoint."
            )
        self._claimed.add(name)
        return Weight(stored, stored.dtype, rows, columns)

    def refuse_unclaimed(self, harmless: str) -> None:
        """After the whole model is built: fail on any tensor it left, unless ``harmless`` matches the name."""
        left = [name for name in self._table or () if name not in self._claimed and not re.search(harmless, name)]
        if left:
            more = f" and {len(left) - 1} more" if len(left) > 1 else ""
            raise PolystageError(f"The checkpoint has the unexpected tensor {left[0]}{more}. {_MISMATCH}")
