"""Convolution over time, height and width, always through oneDNN.

For one clip of few channels or rows, torch would choose a way that copies every input 27 times and is 8 times slower.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from polystage.platforms.reference import convolution


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int]) -> Tensor:
    x = x.contiguous(memory_format=torch.channels_last_3d)
    if x.is_meta or not torch.backends.mkldnn.is_available():
        return convolution.convolve(x, weight, bias, stride)
    return torch.mkldnn_convolution(x, weight, bias, (0, 0, 0), list(stride), (1, 1, 1), 1)
