"""The names and shapes of the tensors that each quantiser writes for one matrix."""

import math
from dataclasses import dataclass, replace

import torch

from polystage.models.checkpoint.quantization import Scheme
from polystage.models.checkpoint.tensors import StoredTensor
from polystage.models.checkpoint.weight_formats import (
    ByteCodes,
    Fp8Codes,
    PackedCodes,
    Quantized,
    Scales,
    Table,
    Unquantized,
)
from polystage.platforms.errors import PolystageError
from polystage.platforms.reference.quantization import BITS, MX_GROUP

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
BYTES = (torch.float8_e4m3fn, torch.int8, torch.uint8)  # what headers call FP8
WORDS = (torch.int32,)
MISMATCH = "config.json and the weights do not belong together; download the model again."
_SCALES = (*FLOATS, torch.uint8)


@dataclass(slots=True)
class MatrixTensors:
    """The tensors of one matrix. A key that begins with an underscore is a suffix of ``name``, and others its siblings.

    Each that is taken is added to ``claimed``.
    """

    table: dict[str, StoredTensor]
    claimed: set[str]
    name: str  # of its tensor when it is not quantised
    outputs: int = 0
    inputs: int = 0
    transposed: bool = False
    expert: tuple[int, int] | None = None  # which, and of how many, if the tensors stack several matrices

    def find(self, *keys: str) -> str:
        """The first of these that is there, or else the last."""
        return next((key for key in keys if self.has(key)), keys[-1])

    def has(self, key: str) -> bool:
        return self._named(key) in self.table

    def peek(self, key: str) -> StoredTensor:
        """This matrix's part of a tensor, unchecked."""
        stored = self._whole(key)
        if self.expert is None:
            return stored
        size = math.prod(stored.shape[1:]) * stored.dtype.itemsize
        return replace(stored, shape=stored.shape[1:], offset=stored.offset + self.expert[0] * size)

    def claim(self, key: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> StoredTensor:
        stored, shape = self._whole(key), (self.expert[1], *shape) if self.expert else shape
        if stored.shape != shape:
            raise PolystageError(
                f"{stored.name} has shape {list(stored.shape)}, but should have {list(shape)}. {MISMATCH}"
            )
        if stored.dtype not in dtypes:
            raise PolystageError(
                f"{stored.name} is stored as {stored.dtype}, but config.json declares no such quantisation for it. "
                "Use a float32, float16 or bfloat16 checkpoint."
            )
        self.claimed.add(self._named(key))
        return self.peek(key)

    def plain(
        self, key: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...] = FLOATS, transposed: bool = False
    ) -> Unquantized:
        stored = self.claim(key, shape[::-1] if transposed else shape, dtypes)
        return Unquantized(stored.dtype, stored, transposed)

    def per_block(
        self, key: str, block: tuple[int, int], dtypes: tuple[torch.dtype, ...] = FLOATS
    ) -> tuple[Unquantized, tuple[int, int]]:
        """A value for each block, and the block that it really has.

        Where a block is whole rows, the table may be a vector, or have just one value for each equal band of rows.
        """
        shape, (height, width) = self.peek(key).shape, block
        count = math.prod(shape)
        if not width and shape in ((), (count,), (count, 1)) and count in (1, self.outputs, 2 if self.expert else 1):
            stored = replace(self.claim(key, shape, dtypes), shape=(count, 1))
            return Unquantized(stored.dtype, stored), (self.outputs // count, self.inputs)
        width = width or self.inputs
        shape = -(-self.outputs // height), -(-self.inputs // width)
        return self.plain(key, shape, dtypes, self.transposed), (height, width)

    def _named(self, key: str) -> str:
        return self.name + key if key[:1] in ("", "_") else f"{self.name.removesuffix('.weight')}.{key}"

    def _whole(self, key: str) -> StoredTensor:
        if not self.has(key):
            raise PolystageError(f"The checkpoint lacks the tensor {self._named(key)}. {MISMATCH}")
        return self.table[self._named(key)]


def fp8(tensors: MatrixTensors, scheme: Scheme) -> Quantized:
    flip = tensors.transposed
    codes = tensors.plain(tensors.find("quant_weight", ""), (tensors.outputs, tensors.inputs), BYTES, flip)
    # For most writers weight_scale_inv is a factor too, despite its name.
    scales, block = tensors.per_block(tensors.find("_scale_inv", "scale", "_scale"), scheme.block, _SCALES)
    form = scheme.form(tensors.inputs, scales.form)
    return Quantized(form, flip, Fp8Codes(codes), Scales(scales, form.scales, scheme.divides), block)


def gptq(tensors: MatrixTensors, scheme: Scheme) -> Quantized:
    """GPTQ and AWQ: everything is transposed. A word of zeros holds eight outputs, and so does one of AWQ's codes."""
    outputs, inputs, awq = tensors.outputs, tensors.inputs, scheme.layout == "awq"
    width, words = scheme.block[1] or inputs, -(-outputs // 8)
    groups = -(-inputs // width)
    scales = tensors.plain("scales", (outputs, groups), transposed=True)
    codes = tensors.claim("qweight", (inputs, words) if awq else (-(-inputs // 8), outputs), WORDS)
    zeros = tensors.claim("qzeros", (groups, words), WORDS)
    form = scheme.form(inputs, scales.form)
    return Quantized(
        form,
        True,
        PackedCodes(codes, 4, down=not awq, transposed=True, even_first=awq),
        Scales(scales, form.scales),
        (1, width),
        PackedCodes(zeros, 4, transposed=True, even_first=awq, plus=scheme.zero_offset),
        _order(tensors, "g_idx", scheme),
    )


def compressed(tensors: MatrixTensors, scheme: Scheme) -> Quantized:
    """compressed-tensors' integers: signed with a byte each, or packed into words with half their range added."""
    bits = BITS[scheme.format]
    half, each = 1 << bits - 1, 32 // bits

    def integers(key: str, rows: int, columns: int, down: bool, signed: bool) -> Table:
        if tensors.peek(key).dtype not in WORDS:
            return ByteCodes(tensors.plain(key, (rows, columns), (torch.int8,)), bits, 0 if signed else half)
        shape = (-(-rows // each), columns) if down else (rows, -(-columns // each))
        return PackedCodes(tensors.claim(key, shape, WORDS), bits, down, plus=half if signed else 0)

    scales, block = tensors.per_block("_scale", scheme.block)
    signed, zeros = bits == 8 and scheme.symmetric, None
    codes = integers(tensors.find("_packed", ""), tensors.outputs, tensors.inputs, False, signed)
    if not scheme.symmetric:
        zeros = integers("_zero_point", -(-tensors.outputs // block[0]), -(-tensors.inputs // block[1]), True, False)
    form = scheme.form(tensors.inputs, scales.form)
    return Quantized(form, False, codes, Scales(scales, form.scales), block, zeros, _order(tensors, "_g_idx", scheme))


def mxfp4(tensors: MatrixTensors, scheme: Scheme) -> Quantized:
    """As gpt-oss has it, in blocks of 16 bytes, or as compressed-tensors and DeepSeek do."""
    outputs, groups, blocked = tensors.outputs, tensors.inputs // MX_GROUP, tensors.has("_blocks")
    flat = outputs, tensors.inputs // 2
    key, shape = ("_blocks", (outputs, groups, MX_GROUP // 2)) if blocked else (tensors.find("", "_packed"), flat)
    codes = replace(tensors.claim(key, shape, (torch.uint8, torch.int8)), shape=flat, dtype=torch.uint8)
    scales = tensors.plain("_scales" if blocked else tensors.find("scale", "_scale"), (outputs, groups), (torch.uint8,))
    if tensors.inputs % MX_GROUP:
        raise PolystageError(f"{codes.name} cannot hold {tensors.inputs} inputs in groups of {MX_GROUP}. {MISMATCH}")
    form = scheme.form(tensors.inputs, torch.uint8)
    return Quantized(form, False, PackedCodes(codes, 4), Scales(scales, form.scales), scheme.block)


def _order(tensors: MatrixTensors, key: str, scheme: Scheme) -> StoredTensor | None:
    ordered = scheme.act_order or tensors.has(key)
    return tensors.claim(key, (tensors.inputs,), (*WORDS, torch.int64)) if ordered else None
