"""Convolution over time, height and width."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int]) -> Tensor:
    """Without padding. ``x`` is [batch, channels, time, height, width], and the result may have any strides."""
    return F.conv3d(x, weight, bias, stride)
