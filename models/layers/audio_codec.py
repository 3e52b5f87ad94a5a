"""The blocks that neural audio codecs share."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from polystage.models.layers.convolution import Convolutions, kernel_reader, reader
from polystage.models.layers.encoder import Linear
from polystage.models.layers.receptive_field import FunctionLayer, TemporalLayer, followed, preceded
from polystage.models.weight_builder import WeightBuilder

CONVNEXT_EPS = 1e-6
_PROJECTIONS = Convolutions(normed=True)


class Snake:
    """``x + sin(alpha * x) ** 2 / alpha``."""

    def __init__(self, builder: WeightBuilder, channels: int) -> None:
        alpha = reader(builder, "alpha", 1, channels, 1)
        self.alpha = builder.derived((channels,), lambda: alpha().flatten())
        self._inverse = builder.derived((channels,), lambda: 1 / (alpha().flatten() + 1e-9))

    def __call__(self, x: Tensor) -> Tensor:
        wave = (x * self.alpha).sin_()
        return torch.addcmul(x, wave.mul_(wave), self._inverse, out=wave)


class ResidualUnit:
    def __init__(self, builder: WeightBuilder, convolutions: Convolutions, channels: int, dilation: int) -> None:
        block = builder / "block"
        self.wide = preceded(Snake(block / 0, channels), convolutions(block / 1, channels, channels, 7, 1, dilation))
        self.mix = preceded(Snake(block / 2, channels), convolutions(block / 3, channels, channels, 1))
        self.reach, self.width = self.wide.reach, self.wide.width

    def __call__(self, x: Tensor) -> Tensor:
        y = self.mix(self.wide(x))
        return y.add_(x.narrow(0, self.reach.left, len(y)))


def residual_units(
    builder: WeightBuilder, first: int, convolutions: Convolutions, channels: int
) -> list[TemporalLayer]:
    """Three of growing dilation, numbered from ``first``."""
    return [ResidualUnit(builder / (first + number), convolutions, channels, 3**number) for number in range(3)]


class ConvNeXt:
    """A block without its norm, which may depend on the job."""

    def __init__(self, builder: WeightBuilder, convolutions: Convolutions, width: int, inner: int) -> None:
        self.dwconv = convolutions.depthwise(builder / "dwconv", width, 7)
        self.pwconv1, self.pwconv2 = (
            Linear(builder, {"pwconv1": inner}, width),
            Linear(builder, {"pwconv2": width}, inner),
        )
        self.gamma = builder.tensor("gamma", width)
        self._inner = inner

    def layer(self, norm: Callable[[Tensor], Tensor]) -> TemporalLayer:
        def apply(x: Tensor) -> Tensor:
            y = self.pwconv2(F.gelu(self.pwconv1(norm(self.dwconv(x)))))
            return torch.addcmul(x.narrow(0, self.dwconv.reach.left, len(y)), y, self.gamma)

        return FunctionLayer(apply, self.dwconv.reach, self._inner)


@dataclass(frozen=True)
class GeneratorSpec:
    inputs: int
    channels: int  # halved at each stride
    strides: tuple[int, ...]
    taps: tuple[int, ...]

    @property
    def hop(self) -> int:
        return math.prod(self.strides)


def wave_generator(builder: WeightBuilder, convolutions: Convolutions, spec: GeneratorSpec) -> list[TemporalLayer]:
    """From frames to [samples, 1]."""
    channels, last = spec.channels, len(spec.strides) + 1
    layers = [convolutions(builder / 0, spec.inputs, channels, 7)]
    for number, (stride, taps) in enumerate(zip(spec.strides, spec.taps, strict=True), 1):
        block = builder / number / "block"
        snake = Snake(block / 0, channels)
        layers.append(preceded(snake, convolutions.transposed(block / 1, channels, channels // 2, taps, stride)))
        channels //= 2
        layers += residual_units(block, 2, convolutions, channels)
    out = preceded(Snake(builder / last, channels), convolutions(builder / (last + 1), channels, 1, 7))
    return [*layers, followed(out, torch.tanh)]


class CodeVectors:
    """From ids to the rows of a narrow codebook, widened by the module called ``projection``."""

    def __init__(self, builder: WeightBuilder, projection: str, size: int, narrow: int, width: int) -> None:
        self.codebook = builder.tensor("codebook.weight", size, narrow)
        self.projection = _PROJECTIONS(builder / projection, narrow, width, 1)

    def __call__(self, ids: Tensor) -> Tensor:
        return self.projection(self.codebook.index_select(0, ids))


class NearestCodes:
    """The way back: the id whose row has the greatest cosine with each narrowed vector."""

    def __init__(self, builder: WeightBuilder, projection: str, size: int, narrow: int, width: int) -> None:
        rows = kernel_reader(builder / "codebook", size, narrow, normed=False)
        (self.codebook,) = builder.derived_matrices(1, size, narrow, lambda: [F.normalize(rows())])
        self.projection = _PROJECTIONS(builder / projection, width, narrow, 1)

    def __call__(self, x: Tensor) -> Tensor:
        return self.codebook(self.projection(x)).argmax(1)
