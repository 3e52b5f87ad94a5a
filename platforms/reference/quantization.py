"""The one format that quantised weights are held in, whatever they were read or converted from.

A weight is ``(code - zero) * scale``, where a block of rows by a group of columns shares a scale and a zero.

- fp8: a code is the bits of an e4m3 float, and there is no zero. It is never NaN: the loader refuses those.
- int8: a code is a signed byte, and there is no zero.
- int4: a code is 0 to 15, and a zero is a byte that counts sixteenths.

Codes are always uint8, since several cards cannot hold torch's 8-bit floats.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BITS = {"fp8": 8, "int8": 8, "int4": 4}
E4M3_GAIN = 256  # an e4m3 code's bits, moved into a float16, are worth this many times too little
ZERO_STEPS = 16


class QuantSpec(NamedTuple):
    format: str
    height: int  # rows that share a scale
    width: int  # columns that share a scale; the last block and the last group may be short
    scales: torch.dtype

    def cut(self, columns: range) -> "QuantSpec":
        """The packing of some columns on their own. Its groups are narrower if the first begins inside one of these."""
        within_one = columns.start // self.width == (columns.stop - 1) // self.width
        return self._replace(width=len(columns) if within_one else math.gcd(self.width, columns.start))


@dataclass(frozen=True)
class QuantizedRows:
    """Some rows with a byte for each code, and scales and zeros for each row. Leading axes are allowed."""

    format: str
    width: int
    codes: Tensor  # [rows, columns]
    scales: Tensor  # [rows, groups]
    zeros: Tensor | None = None

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice) -> "QuantizedRows":
        zeros = None if self.zeros is None else self.zeros[rows]
        return QuantizedRows(self.format, self.width, self.codes[rows], self.scales[rows], zeros)

    def decode(self) -> Tensor:
        """The weights in float32."""
        columns = self.codes.shape[-1]
        codes = F.pad(self.codes, (0, -columns % self.width)) if columns % self.width else self.codes
        codes, scales = codes.unflatten(-1, (-1, self.width)), self.scales.float()[..., None]
        if self.zeros is not None:
            values = codes.float().sub_(self.zeros.float()[..., None] / ZERO_STEPS)
        elif self.format == "fp8":
            # Seven places up, with the spare copy of the sign cleared, the fields are those of a float16.
            values = codes.view(torch.int8).to(torch.int16).mul_(128).bitwise_and_(~0x4000).view(torch.float16).float()
            scales = scales * E4M3_GAIN
        else:
            values = codes.view(torch.int8).float()
        return values.mul_(scales).flatten(-2)[..., :columns]


def split_nibbles(pairs: Tensor) -> Tensor:
    """Bytes as twice as many codes along the last axis, the low half of each first."""
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)


def join_nibbles(codes: Tensor) -> Tensor:
    codes = F.pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., ::2] | codes[..., 1::2] << 4
