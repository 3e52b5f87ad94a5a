"""Weights as layers see them: checked by name and shape, and narrowed to a rank's slice."""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from polystage.models.checkpoint import layouts
from polystage.models.checkpoint.layouts import BYTES, MISMATCH, MatrixTensors
from polystage.models.checkpoint.modelslim import FoldedBias, modelslim
from polystage.models.checkpoint.quantization import Quantization
from polystage.models.checkpoint.state_dicts import StateDictFile, StateDictTensor
from polystage.models.checkpoint.tensors import StoredTensor
from polystage.models.checkpoint.weight_formats import Quantized, Unquantized, WeightFormat
from polystage.platforms.errors import PolystageError
from polystage.platforms.reference.quantization import QuantizedRows

_LAYOUTS = {
    "fp8": layouts.fp8,
    "gptq": layouts.gptq,
    "awq": layouts.gptq,
    "compressed": layouts.compressed,
    "mxfp4": layouts.mxfp4,
    "modelslim": modelslim,
}
_CODES = ("quant_weight", "qweight", "_packed", "_blocks")  # the keys of codes that do not take the weights' own name


@dataclass(slots=True)
class Weight:
    """A rectangle of one matrix, as [outputs, inputs]. Its rows may have a step, and so may a vector's columns."""

    format: WeightFormat
    rows: range
    columns: range
    inputs: int  # the columns of the whole matrix
    module: str = ""  # the linear layer that it is of, if any

    def narrow(self, rows: range | None = None, columns: range | None = None) -> "Weight":
        """A part of this one; the ranges count from its own corner."""
        return Weight(
            self.format,
            self.rows if rows is None else self.rows[rows.start : rows.stop : rows.step],
            self.columns if columns is None else self.columns[columns.start : columns.stop : columns.step],
            self.inputs,
            self.module,
        )

    def flipped(self) -> "Weight":
        """A whole unquantised one, transposed."""
        assert isinstance(self.format, Unquantized)
        return Weight(replace(self.format, transposed=True), self.columns, self.rows, len(self.rows))

    def read(self) -> Tensor:
        """Its values all at once, which suits a small one."""
        values = self.read_stored(self.rows, _covering(self.columns))
        return (values if isinstance(values, Tensor) else values.decode())[:, :: self.columns.step]

    def read_stored(self, rows: range, columns: range) -> Tensor | QuantizedRows:
        """Part of the whole matrix, not decoded."""
        return self.format.read(_covering(rows), columns)[:: rows.step]


def _covering(run: range) -> range:
    return range(run.start, run[-1] + 1) if run.step > 1 and run else range(run.start, run.stop)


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
        self._added: set[str] = set()  # biases that were taken only as ``added_bias``
        self._quantized: set[str] = set()  # modules
        self.others: list[Checkpoint] = []  # a drafter's, whose weights are loaded with these

    def __contains__(self, name: str) -> bool:
        """Whether there is such a tensor, or such a module with a matrix."""
        if self._table is None:
            return False
        return any(self._tensors(each).has(key) for each in (name, f"{name}.weight") for key in ("", *_CODES))

    @property
    def state_dicts(self) -> set[StateDictFile]:
        """The files that stay open from the first read of one of their tensors until they are closed."""
        own = {each.pickle for each in (self._table or {}).values() if isinstance(each, StateDictTensor)}
        return own.union(*(each.state_dicts for each in self.others))

    def file_stamps(self) -> dict[Path, tuple[int, int]]:
        """Each file's size and time of writing, which tell a later reader whether it is still the one that loaded."""
        return {path: (found.st_size, found.st_mtime_ns) for path in self._paths for found in [path.stat()]}

    @cached_property
    def _paths(self) -> set[Path]:
        return {each.path for each in (self._table or {}).values()}

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._table[name].shape if self._table and name in self._table else None

    def weight(self, name: str, *shape: int) -> Weight:
        """The unquantised tensor ``name``, which must have ``shape``. Its leading axes are flattened into rows."""
        return Weight(self._floats(name, shape), range(torch.Size(shape[:-1]).numel()), range(shape[-1]), shape[-1])

    def integers(self, name: str, rows: int, columns: int) -> Weight:
        stored = Unquantized(torch.int64)
        if self._table is not None:
            stored = self._tensors(name).plain("", (rows, columns), (torch.int32, torch.int64))
        return Weight(stored, range(rows), range(columns), columns)

    def flat(self, name: str, *shape: int) -> Weight:
        """The same, with all but its first axis flattened into columns, as a convolution's are."""
        plain, columns = self._floats(name, shape), math.prod(shape[1:])
        plain.stored = plain.stored and replace(plain.stored, shape=(shape[0], columns))
        return Weight(plain, range(shape[0]), range(columns), columns)

    def linear(self, module: str, outputs: int, inputs: int) -> Weight:
        """The matrix of a linear layer, in whichever format it is stored."""
        tensors = self._tensors(f"{module}.weight", outputs, inputs, self._transposed)
        return Weight(self._matrix(tensors), range(outputs), range(inputs), inputs, module)

    def stacked(self, name: str, experts: int, outputs: int, inputs: int, transposed: bool = False) -> list[Weight]:
        """Each expert's matrix, from tensors that stack them all. MXFP4 is never ``transposed``, whatever this says."""
        whole, rows, columns = self._tensors(name, outputs, inputs, transposed), range(outputs), range(inputs)
        if self._table is None:
            return [Weight(self._matrix(whole), rows, columns, inputs)] * experts
        parts = (replace(whole, expert=(expert, experts)) for expert in range(experts))
        return [Weight(self._matrix(part), rows, columns, inputs) for part in parts]

    def added_bias(self, module: str) -> Weight | None:
        """The bias of a norm or a linear layer, if smoothing may have given one to a module that had none."""
        if not (self._quantization and self._quantization.smoothed and self._table):
            return None
        tensors = replace(self._tensors(f"{module}.weight"), claimed=self._added)
        if not (tensors.has("bias") or tensors.has("quant_bias")):
            return None
        shape = tensors.peek("").shape
        if tensors.has("bias"):
            size = tensors.peek("_scale").shape[0] if tensors.has("_scale") else shape[0]  # rows may be packed in pairs
            return Weight(tensors.plain("bias", (size,)), range(1), range(size), size)
        folded = FoldedBias(replace(tensors, outputs=shape[0], inputs=shape[1]))
        return Weight(folded, range(1), range(shape[0]), shape[0])

    def folded_bias(self, module: str) -> Weight | None:
        """The same, if it exists only within ``quant_bias``. One that is a tensor is refused unless it is claimed."""
        table = self._table or {}
        return self.added_bias(module) if f"{module}.quant_bias" in table and f"{module}.bias" not in table else None

    def refuse_folded_bias(self, weight: Weight) -> None:
        """For a layer that cannot add one. It reads the weights."""
        bias = self.folded_bias(weight.module)
        if bias and isinstance(bias.format, FoldedBias) and not bias.format.is_zero(weight.rows):
            raise PolystageError(
                f"{weight.module}.quant_bias holds a bias, which this layer cannot add. "
                "Quantise the model again with that layer left in floating point."
            )

    def declares_bias(self, module: str) -> bool:
        """Whether a layer has asked for the module's bias as one of its own parameters."""
        return f"{module}.bias" in self._claimed

    def refuse_unclaimed(self, harmless: str) -> None:
        """After the whole model is built: fail on any tensor it left, unless ``harmless`` matches the name."""
        harmless += f"|{self._quantization.unused}" if self._quantization else ""
        taken, passed = self._claimed | self._added, re.compile(harmless).search
        left = [
            name
            for name, stored in (self._table or {}).items()
            if name not in taken and not passed(name) and not self._is_filler(stored)
        ]
        if left:
            more = f" and {len(left) - 1} more" if len(left) > 1 else ""
            raise PolystageError(f"The checkpoint has the unexpected tensor {left[0]}{more}. {MISMATCH}")

    def _is_filler(self, stored: StoredTensor) -> bool:
        """Some quantisers give zeros as the bias of a layer that has none, or as the zeros of symmetric weights."""
        module, _, last = stored.name.rpartition(".")
        if last not in ("bias", "weight_zero_point") or module not in self._quantized:
            return False
        return not stored.path.exists() or not stored.read(range(math.prod(stored.shape[:-1]))).view(torch.uint8).any()

    def _matrix(self, tensors: MatrixTensors) -> WeightFormat:
        module, quantization = tensors.name.removesuffix(".weight"), self._quantization
        if quantization and self._table is None and (scheme := quantization.scheme(module)):
            flipped = scheme.layout in ("gptq", "awq")
            form = scheme.form(tensors.inputs, torch.float16 if flipped else self._dtype)
            return Quantized(form, flipped or (tensors.transposed and scheme.layout == "fp8"))
        if self._table is None:
            return Unquantized(self._dtype, None, tensors.transposed)
        stored = self._table.get(tensors.name)
        coded = stored.dtype in BYTES if stored else any(map(tensors.has, _CODES))
        module = stored.name.removesuffix(".weight") if stored else module  # as the files have it, if it was renamed
        if quantization and coded and (scheme := quantization.scheme(module, coded)):
            self._quantized.add(module)
            return _LAYOUTS[scheme.layout](tensors, scheme)
        return tensors.plain("", (tensors.outputs, tensors.inputs), transposed=tensors.transposed)

    def _floats(self, name: str, shape: tuple[int, ...]) -> Unquantized:
        return Unquantized(self._dtype) if self._table is None else self._tensors(name).plain("", shape)

    def _tensors(self, name: str, outputs: int = 0, inputs: int = 0, transposed: bool = False) -> MatrixTensors:
        return MatrixTensors(self._table or {}, self._claimed, name, outputs, inputs, transposed)
