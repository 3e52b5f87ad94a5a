"""Weights as layers see them: checked by name and shape, and narrowed to a rank's slice."""

import math
import re
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from polystage.models.checkpoint.quantization import UNUSED_SCALES, Quantization
from polystage.models.checkpoint.state_dicts import StateDictFile, StateDictTensor
from polystage.models.checkpoint.tensors import StoredTensor
from polystage.models.checkpoint.weight_formats import Fp8, Int4, Unquantized, WeightFormat
from polystage.platforms.errors import PolystageError
from polystage.platforms.reference.quantization import QuantSpec

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
BYTES = (torch.float8_e4m3fn, torch.int8, torch.uint8)  # what headers call FP8
WORDS = (torch.int32,)
_MATRICES = ("weight", "quant_weight", "qweight")
_MISMATCH = "config.json and the weights do not belong together; download the model again."


@dataclass(slots=True)
class Weight:
    """A rectangle of one matrix, as [outputs, inputs]."""

    format: WeightFormat
    rows: range
    columns: range
    inputs: int  # the columns of the whole matrix

    def narrow(self, rows: range | None = None, columns: range | None = None) -> "Weight":
        """A part of this one; the ranges count from its own corner."""
        return Weight(
            self.format,
            self.rows if rows is None else self.rows[rows.start : rows.stop],
            self.columns if columns is None else self.columns[columns.start : columns.stop],
            self.inputs,
        )

    def flipped(self) -> "Weight":
        """A whole unquantised one, transposed."""
        assert isinstance(self.format, Unquantized)
        return Weight(replace(self.format, transposed=True), self.columns, self.rows, len(self.rows))

    def read(self) -> Tensor:
        """Its values all at once, which suits a small one."""
        values = self.format.read(self.rows, self.columns)
        return values if isinstance(values, Tensor) else values.decode()


class Checkpoint:
    """Hands out weights and records which, so that an unexpected tensor is noticed."""

    def __init__(
        self,
        table: dict[str, StoredTensor] | None,
        dtype: torch.dtype,
        quantization: Quantization | None = None,
        transposed: bool = False,
    ) -> None:
        """Without a table, every tensor is taken to exist under its first name, as ``quantization`` or ``dtype`` says.

        A ``transposed`` checkpoint stores each linear layer as [inputs, outputs].
        """
        self._table = table
        self._dtype = dtype
        self._quantization = quantization
        self._transposed = transposed
        self._claimed: set[str] = set()

    def __contains__(self, name: str) -> bool:
        """Whether there is such a tensor, or such a module with a matrix."""
        table = self._table
        return table is not None and (name in table or any(f"{name}.{each}" in table for each in _MATRICES))

    @property
    def state_dicts(self) -> set[StateDictFile]:
        """The files that stay open from the first read of one of their tensors until they are closed."""
        return {each.pickle for each in (self._table or {}).values() if isinstance(each, StateDictTensor)}

    def weight(self, name: str, *shape: int) -> Weight:
        """The unquantised tensor ``name``, which must have ``shape``. Its leading axes are flattened into rows."""
        return Weight(self._floats(name, shape), range(torch.Size(shape[:-1]).numel()), range(shape[-1]), shape[-1])

    def flat(self, name: str, *shape: int) -> Weight:
        """The same, with all but its first axis flattened into columns, as a convolution's are."""
        plain, columns = self._floats(name, shape), math.prod(shape[1:])
        plain.stored = plain.stored and replace(plain.stored, shape=(shape[0], columns))
        return Weight(plain, range(shape[0]), range(columns), columns)

    def linear(self, module: str, outputs: int, inputs: int) -> Weight:
        """The matrix of a linear layer, in whichever format it is stored."""
        quantization = self._quantization
        weight_format: WeightFormat
        if quantization is None or not self._is_quantized(module, quantization):
            weight_format = self._floats(f"{module}.weight", (outputs, inputs), self._transposed)
        elif quantization.format == "fp8":
            weight_format = self._fp8(module, outputs, inputs, quantization)
        else:
            weight_format = self._int4(module, outputs, inputs, quantization)
        return Weight(weight_format, range(outputs), range(inputs), inputs)

    def refuse_unclaimed(self, harmless: str) -> None:
        """After the whole model is built: fail on any tensor it left, unless ``harmless`` matches the name."""
        harmless += f"|{UNUSED_SCALES}" if self._quantization else ""
        left = [
            name
            for name, stored in (self._table or {}).items()
            if name not in self._claimed and not re.search(harmless, name) and not self._is_filler(stored)
        ]
        if left:
            more = f" and {len(left) - 1} more" if len(left) > 1 else ""
            raise PolystageError(f"The checkpoint has the unexpected tensor {left[0]}{more}. {_MISMATCH}")

    def _is_filler(self, stored: StoredTensor) -> bool:
        """AutoGPTQ gives a bias of zeros to each layer that has none."""
        module, _, last = stored.name.rpartition(".")
        if last != "bias" or f"{module}.qweight" not in self._claimed:
            return False
        return not stored.path.exists() or not stored.read(range(1)).any()

    def _is_quantized(self, module: str, quantization: Quantization) -> bool:
        if self._table is None:
            return quantization.covers(module)
        plain = self._table.get(f"{module}.weight")
        return module in self if plain is None else plain.dtype in BYTES and quantization.format == "fp8"

    def _fp8(self, module: str, outputs: int, inputs: int, quantization: Quantization) -> Fp8:
        height, width = quantization.block[0], quantization.block[1] or inputs
        form, flip = QuantSpec("fp8", height, width, torch.float32), self._transposed
        if self._table is None:
            return Fp8(form, Unquantized(torch.uint8, None, flip), Unquantized(torch.float32), height)
        name = f"{module}.quant_weight" if f"{module}.quant_weight" in self._table else f"{module}.weight"
        codes = Unquantized(
            torch.uint8, self._claim(name, (inputs, outputs) if flip else (outputs, inputs), BYTES), flip
        )
        name = f"{module}.weight_scale_inv"  # for most writers a factor too, despite its name
        name = name if name in self._table else f"{module}.weight_scale"
        shape = self._table[name].shape if name in self._table else None
        if not quantization.block[1] and shape in ((), (1,), (1, 1)):
            scales, height = self._floats(name, shape), outputs
        elif not quantization.block[1] and shape == (outputs,):
            scales = self._floats(name, shape, transposed=True)
        else:
            scales = self._floats(name, (-(-outputs // height), -(-inputs // width)), flip)
        return Fp8(form, codes, scales, height, quantization.divides)

    def _int4(self, module: str, outputs: int, inputs: int, quantization: Quantization) -> Int4:
        width, words = quantization.block[1] or inputs, -(-outputs // 8)
        groups = -(-inputs // width)
        scales = self._floats(f"{module}.scales", (outputs, groups), transposed=True)
        # With act-order, no two neighbours need share a scale.
        form = QuantSpec("int4", 1, 1 if quantization.act_order else width, scales.form)
        if self._table is None:
            return Int4(form._replace(scales=torch.float16), scales)
        shape = (inputs, words) if quantization.awq else (-(-inputs // 8), outputs)
        codes = self._claim(f"{module}.qweight", shape, WORDS)
        zeros = self._claim(f"{module}.qzeros", (groups, words), WORDS)
        ordered = quantization.act_order or f"{module}.g_idx" in self._table
        order = self._claim(f"{module}.g_idx", (inputs,), (*WORDS, torch.int64)) if ordered else None
        return Int4(form, scales, codes, zeros, order, quantization.awq, quantization.zero_offset)

    def _floats(self, name: str, shape: tuple[int, ...], transposed: bool = False) -> Unquantized:
        if self._table is None:
            return Unquantized(self._dtype, None, transposed)
        stored = self._claim(name, shape[::-1] if transposed else shape, FLOATS)
        return Unquantized(stored.dtype, stored, transposed)

    def _claim(self, name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> StoredTensor:
        stored = (self._table or {}).get(name)
        if stored is None:
            raise PolystageError(f"The checkpoint lacks the tensor {name}. {_MISMATCH}")
        if stored.shape != shape:
            raise PolystageError(f"{name} has shape {list(stored.shape)}, but should have {list(shape)}. {_MISMATCH}")
        if stored.dtype not in dtypes:
            raise PolystageError(
                f"{name} is stored as {stored.dtype}, but config.json declares no such quantisation for it. "
                "Use a float32, float16 or bfloat16 checkpoint."
            )
        self._claimed.add(name)
        return stored
