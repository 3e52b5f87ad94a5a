"""Quantising weights to int8 or int4 as they load, on the host. Each group is quantised independently."""

import torch
import torch.nn.functional as F
from torch import Tensor

from polystage.platforms.reference.quantization import ZERO_STEPS, QuantizedRows, QuantSpec

GROUP = 32
ROUNDED = {name: QuantSpec(name, 1, GROUP, torch.float16) for name in ("int8", "int4")}
_LEAST_SCALE = 2.0**-24  # float16's finest step
_FITS = 3


def quantize(format: str, weights: Tensor) -> QuantizedRows:
    rows, columns = weights.shape
    groups = F.pad(weights.float(), (0, -columns % GROUP)).reshape(-1, GROUP)
    codes, *shared = _int8(groups) if format == "int8" else _int4(groups)
    return QuantizedRows(format, GROUP, codes.reshape(rows, -1)[:, :columns], *(each.view(rows, -1) for each in shared))


def _as_scale(exact: Tensor) -> Tensor:
    """Never zero, and rounded up where float16 is coarse, so that tiny weights are not clipped."""
    return (exact + _LEAST_SCALE / 2).clamp_(min=_LEAST_SCALE).half()


def _int8(groups: Tensor) -> tuple[Tensor, ...]:
    scales = _as_scale(groups.abs().amax(1, keepdim=True) / 127)
    return (groups / scales.float()).round_().clamp_(-127, 127).to(torch.int8).view(torch.uint8), scales


def _int4(groups: Tensor) -> tuple[Tensor, ...]:
    """Start from each group's range, then take turns at rounding and at fitting scale and zero by least squares."""
    x = groups.T.contiguous()  # a group to a column, so that every operation runs along whole vectors
    low, high = x.amin(0).clamp_(max=0), x.amax(0).clamp_(min=0)
    scale = ((high - low) / 15).clamp_(min=_LEAST_SCALE)
    zero, mean = -low / scale, _total(x) / GROUP

    def nearest(scale: Tensor, zero: Tensor) -> Tensor:
        return (x * (1 / scale)).add_(zero).round_().clamp_(0, 15)

    for _ in range(_FITS):
        codes = nearest(scale, zero)
        centre = _total(codes) / GROUP
        codes -= centre
        slope = _total(codes * x) / _total(codes * codes)
        fitted = centre - mean / slope
        # Equal codes have no slope, and a group far to one side would need a zero that a byte cannot hold.
        valid = (slope > _LEAST_SCALE) & (fitted >= 0) & (fitted <= 255 / ZERO_STEPS)
        scale, zero = torch.where(valid, slope, scale), torch.where(valid, fitted, zero)
    scales, zeros = _as_scale(scale), (zero * ZERO_STEPS).round_()
    return nearest(scales.float(), zeros / ZERO_STEPS).to(torch.uint8).T, scales, zeros.to(torch.uint8)


def _total(x: Tensor) -> Tensor:
    """The sum of the rows. torch's own adds in an order that varies with a column's place."""
    while len(x) > 1:
        x = torch.add(*x.chunk(2))
    return x[0]
