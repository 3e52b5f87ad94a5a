"""Converting a rank's shard of a matrix to the format that it is served in, a block of rows at a time."""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from polystage.models.checkpoint.online_quantization import GROUP, RECODED, ROUNDED, quantize, recode, recoded
from polystage.models.checkpoint.tensors import MAPPED_BYTES
from polystage.models.checkpoint.weights import Weight
from polystage.platforms.reference.quantization import BITS, QuantizedRows, QuantSpec

BLOCK_WEIGHTS = 1 << 20  # how many are read and stored at a time
TRANSPOSED_BYTES = 1 << 22  # a longer read, since each one touches pages all through the tensor
_ROUNDED_WEIGHTS = 1 << 17  # a shorter block, so that the many passes of rounding stay in the processor's cache
_FRAGMENTATION = 1.6  # the allocator does not reuse freed memory perfectly


class Conversion:
    """For the ``parts`` of one matrix or stack, all with the same columns. ``mode`` is as ``ModelContext.weights``."""

    def __init__(self, parts: list[Weight], mode: str, dtype: torch.dtype) -> None:
        forms = {part.format.form: part for part in parts}
        packings = [form for form in forms if isinstance(form, QuantSpec)]
        # Parts that are packed in different ways, or with a scale for every weight, cannot stay packed.
        kept = packings[0] if len(forms) == len(packings) == 1 and packings[0].width > 1 else None
        self._rounds = mode in ROUNDED and (kept is None or BITS[kept.format] > BITS[mode])
        columns = parts[0].columns
        self._recoded = recoded(kept.cut(columns), len(columns), mode) if kept and mode in RECODED else None
        self.stored: torch.dtype | QuantSpec
        if self._rounds:
            self.stored = ROUNDED[mode].cut(columns)
        elif self._recoded:
            self.stored = self._recoded
        elif kept and mode != "expanded":
            edges = {edge for part in parts for edge in (part.rows.start, part.rows.stop)}
            edges |= {1 for part in parts if part.rows.step > 1}
            self.stored = kept.cut(columns)._replace(height=math.gcd(kept.height, *edges))
        elif packings:
            self.stored = dtype
        else:
            self.stored = functools.reduce(torch.promote_types, [f for f in forms if isinstance(f, torch.dtype)])
        # The most host memory that ``blocks`` and the storing of its results take.
        self.overhead = max(self._overhead(part, max(len(each.rows) for each in parts)) for part in forms.values())

    def blocks(self, part: Weight) -> Iterator[Tensor | QuantizedRows]:
        """The rows of ``part`` in order, as ``Matrix.write`` takes them."""
        columns = self._columns(part)
        reads, step = self._heights(part)
        for top in range(0, len(part.rows), reads):
            read = part.read_stored(part.rows[top : top + reads], columns)
            for start in range(0, len(read), step):
                yield self._convert(read[start : start + step], part.columns)

    def all_blocks(self, parts: list[Weight]) -> Iterator[Tensor | QuantizedRows]:
        return (block for part in parts for block in self.blocks(part))

    def _overhead(self, part: Weight, rows: int) -> int:
        form, columns = part.format.form, self._columns(part)
        read, block = (min(height, rows) * len(columns) for height in self._heights(part))
        # One read lives on during the next.
        each = 4 + 16 / form.cut(columns).width if isinstance(form, QuantSpec) else 2.5 * form.itemsize
        each *= part.rows.step
        strided = part.format.transposed or len(columns) < part.inputs
        as_it_is = isinstance(form, torch.dtype) and form == self.stored and not strided
        mapped = 0 if as_it_is else min(MAPPED_BYTES, 16 * rows * part.inputs)
        return int(_FRAGMENTATION * (read * each + block * (64 if self._rounds else 2 if as_it_is else 16) + mapped))

    def _columns(self, part: Weight) -> range:
        """Rounding reads whole groups, so that its result does not depend on where ranks cut them."""
        if not self._rounds:
            return part.columns
        return range(part.columns.start // GROUP * GROUP, min(part.inputs, -(-part.columns.stop // GROUP) * GROUP))

    def _heights(self, part: Weight) -> tuple[int, int]:
        """The rows in one read, and in one block."""
        form = part.format.form
        read = TRANSPOSED_BYTES if part.format.transposed else BLOCK_WEIGHTS
        if isinstance(form, torch.dtype):
            read = max(BLOCK_WEIGHTS, read // form.itemsize)
        elif form.cut(part.columns).width < 8:  # the scales would outweigh the codes
            read = BLOCK_WEIGHTS
        block = _ROUNDED_WEIGHTS if self._rounds else BLOCK_WEIGHTS
        return _height(read // len(part.columns)), _height(block // len(part.columns))

    def _convert(self, block: Tensor | QuantizedRows, columns: range) -> Tensor | QuantizedRows:
        if isinstance(block, QuantizedRows) and self._recoded:
            return recode(block)
        if isinstance(block, QuantizedRows) and (self._rounds or not isinstance(self.stored, QuantSpec)):
            block = block.decode()
        if not self._rounds:
            return block
        assert isinstance(self.stored, QuantSpec) and isinstance(block, Tensor)
        whole, skip, width = quantize(self.stored.format, block), columns.start % GROUP, self.stored.width
        if not skip and whole.codes.shape[1] == len(columns):
            return whole
        groups = torch.arange(skip, skip + len(columns), width) // GROUP
        zeros = None if whole.zeros is None else whole.zeros[:, groups]
        return QuantizedRows(
            whole.format, width, whole.codes.narrow(1, skip, len(columns)), whole.scales[:, groups], zeros
        )


def _height(most: int) -> int:
    """Whole panels where there is room, since kernels store rows in panels."""
    return most // 32 * 32 or max(1, most)
