"""Keys and values in eight bits: a byte for each channel, and a scale for each position and head.

A scale maps that head's largest value to the largest code. So nothing is calibrated or clipped, and a position's codes
depend on no other position. The bytes mean what they do for weights (``quantization.py``).
"""

import torch
from torch import Tensor

from polystage.platforms.reference.quantization import QuantizedRows

LARGEST_CODE = {"fp8": 448, "int8": 127}
LEAST_SCALE = 2.0**-100  # that of a head of zeros
E4M3_LEAST_EXPONENT = -6


def quantize(x: Tensor, dtype: str) -> tuple[Tensor, Tensor]:
    """The nearest codes, as uint8, and a float32 scale for each run of the last axis."""
    wide = x.float()
    scales = (wide.abs().amax(-1) / LARGEST_CODE[dtype]).clamp_(min=LEAST_SCALE)
    scaled = wide / scales[..., None]
    if dtype == "int8":
        return scaled.round_().to(torch.int8).view(torch.uint8), scales
    # By arithmetic, since several cards have no 8-bit floats. Each power of two has eight codes.
    size = scaled.abs()
    exponent = size.log2().floor_().clamp_(min=E4M3_LEAST_EXPONENT)
    codes = (size * (3 - exponent).exp2_()).round_() + 8 * (exponent - E4M3_LEAST_EXPONENT) + 128 * (scaled < 0)
    return codes.to(torch.uint8), scales


def dequantize(codes: Tensor, scales: Tensor, dtype: str) -> Tensor:
    """In float32."""
    return QuantizedRows(dtype, codes.shape[-1], codes, scales[..., None]).decode()
