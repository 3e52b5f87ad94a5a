"""Convolutions along time, as products of the platform's matrices. Weight norm is folded in at load.

Nothing here needs a vendor's convolution library, which may round float32 or pick another algorithm for each length.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from polystage.models.layers.receptive_field import ReceptiveField, TemporalLayer
from polystage.models.weight_builder import WeightBuilder

TensorReader = Callable[[], Tensor]

_NORMED = (("weight_g", "weight_v"), ("parametrizations.weight.original0", "parametrizations.weight.original1"))
# Where Winograd's polynomials are evaluated, besides infinity. Points near one keep float32's rounding small.
_POINTS = (0, *(sign * size for size in (3 / 8, 5 / 8, 1, 3 / 2, 5 / 2) for sign in (1, -1)))
_TAPS = 7
_TILE = len(_POINTS) + 2 - _TAPS
_WINOGRAD_CHANNELS = 16  # with fewer, the transforms cost more than the products


def reader(builder: WeightBuilder, name: str, *shape: int) -> TensorReader:
    """Claim a tensor now, and read it as float32 later."""
    weight = builder.weight(name, *shape)
    return lambda: weight.read().float().view(shape)


def kernel_reader(builder: WeightBuilder, *shape: int, normed: bool, axis: int = 0) -> TensorReader:
    """The same for a module's weight. A ``normed`` one is a direction, and a gain for each index of ``axis``."""
    if not normed:
        return reader(builder, "weight", *shape)
    names = next((pair for pair in _NORMED if builder.find(*pair)), _NORMED[0])
    gain = reader(builder, names[0], *(size if each == axis else 1 for each, size in enumerate(shape)))
    direction, others = reader(builder, names[1], *shape), [each for each in range(len(shape)) if each != axis]

    def read() -> Tensor:
        weight = direction()
        return weight.mul_(gain() / torch.linalg.vector_norm(weight, dim=others, keepdim=True))

    return read


def patches(x: Tensor, taps: int, stride: int = 1, dilation: int = 1) -> Tensor:
    """The inputs of each output side by side, as [outputs, taps * channels]."""
    return x.unfold(0, (taps - 1) * dilation + 1, stride)[..., ::dilation].mT.flatten(1).contiguous()


@dataclass(frozen=True)
class Convolutions:
    """How a model pads, stores and names its convolutions. Each keeps the length of a signal, but for its stride."""

    causal: bool = False
    normed: bool = False
    module: str = ""  # where a convolution's tensors are one level down, the name of that level

    def __call__(
        self, builder: WeightBuilder, inputs: int, outputs: int, taps: int, stride: int = 1, dilation: int = 1
    ) -> TemporalLayer:
        reach = self._reach((taps - 1) * dilation + 1, stride)
        weight, bias = self._claim(builder, outputs, (outputs, inputs, taps))
        exact = builder.ctx.kernels.matrix.exact  # Winograd's way magnifies rounding
        if exact and stride == 1 and taps == _TAPS and min(inputs, outputs) >= _WINOGRAD_CHANNELS:
            return _Winograd(builder, weight, bias, inputs, dilation, reach)
        if stride == 1 and taps > 1 and taps * outputs <= inputs:
            return _Narrowing(builder, weight, bias, inputs, taps, dilation, reach)
        return DirectConvolution(builder, weight, bias, inputs, taps, dilation, reach)

    def transposed(self, builder: WeightBuilder, inputs: int, outputs: int, taps: int, stride: int) -> TemporalLayer:
        spare = taps - stride
        left = 0 if self.causal else spare // 2
        weight, bias = self._claim(builder, outputs, (inputs, outputs, taps))
        return _Transposed(
            builder, weight, bias, inputs, ReceptiveField(taps, left, spare - left, stride, transposed=True)
        )

    def depthwise(self, builder: WeightBuilder, channels: int, taps: int) -> TemporalLayer:
        return _Depthwise(builder, *self._claim(builder, channels, (channels, 1, taps)), self._reach(taps, 1))

    def _reach(self, span: int, stride: int) -> ReceptiveField:
        right = 0 if self.causal else (span - stride) // 2
        return ReceptiveField(span, span - stride - right, right, stride)

    def _claim(self, builder: WeightBuilder, outputs: int, shape: tuple[int, int, int]) -> tuple[TensorReader, Tensor]:
        builder = builder / self.module if self.module else builder
        return kernel_reader(builder, *shape, normed=self.normed), builder.tensor("bias", outputs)


class DirectConvolution:
    """One product with the patches."""

    def __init__(
        self,
        builder: WeightBuilder,
        weight: TensorReader,
        bias: Tensor,
        inputs: int,
        taps: int,
        dilation: int,
        reach: ReceptiveField,
    ) -> None:
        (self.weight,) = builder.derived_matrices(1, len(bias), taps * inputs, lambda: [weight().mT.flatten(1)])
        self.bias, self.reach, self.width = bias, reach, max(len(bias), taps * inputs)
        self._taps, self._dilation = taps, dilation

    def __call__(self, x: Tensor) -> Tensor:
        return self.weight(patches(x, self._taps, self.reach.stride, self._dilation), self.bias)


class _Narrowing:
    """With few outputs, it is cheaper to multiply by every tap first and shift the results."""

    def __init__(
        self,
        builder: WeightBuilder,
        weight: TensorReader,
        bias: Tensor,
        inputs: int,
        taps: int,
        dilation: int,
        reach: ReceptiveField,
    ) -> None:
        rows = taps * len(bias)
        (self.weight,) = builder.derived_matrices(1, rows, inputs, lambda: [weight().permute(2, 0, 1).flatten(0, 1)])
        self.bias, self.reach, self.width = bias, reach, inputs
        self._dilation = dilation

    def __call__(self, x: Tensor) -> Tensor:
        count = len(x) - self.reach.span + 1
        out = self.bias.repeat(count, 1)
        for tap, part in enumerate(self.weight(x.contiguous()).split(len(self.bias), 1)):
            out += part.narrow(0, tap * self._dilation, count)
        return out


class _Winograd:
    """Winograd's F(6, 7): six outputs from twelve products, where the direct way takes forty-two.

    A dilated convolution is several plain ones interleaved, so a tile is six rows of each of them.
    """

    def __init__(
        self,
        builder: WeightBuilder,
        weight: TensorReader,
        bias: Tensor,
        inputs: int,
        dilation: int,
        reach: ReceptiveField,
    ) -> None:
        spread, taps, gather = _transforms()

        def transformed() -> Iterator[Tensor]:
            whole = weight()
            return (whole @ torch.from_numpy(row) for row in taps)

        self.weights = builder.derived_matrices(len(taps), len(bias), inputs, transformed)
        self.bias, self.reach, self.width = bias, reach, 2 * max(inputs, len(bias))
        self._spread = builder.derived(spread.shape, lambda: torch.from_numpy(spread))
        self._gather = builder.derived(gather.shape, lambda: torch.from_numpy(gather))
        self._dilation = dilation

    def __call__(self, x: Tensor) -> Tensor:
        points, dilation, inputs = len(self.weights), self._dilation, x.shape[1]
        count = len(x) - self.reach.span + 1
        if spare := -count % (_TILE * dilation):
            x = F.pad(x, (0, 0, 0, spare))
        tiles = x.reshape(-1, dilation * inputs).unfold(0, points, _TILE)  # [tiles, dilation * inputs, points]
        spread = (self._spread @ tiles.permute(2, 0, 1).flatten(1)).view(points, -1, inputs)
        products = torch.stack([weight(rows) for weight, rows in zip(self.weights, spread.unbind(), strict=True)])
        outputs = (self._gather @ products.flatten(1)).view(_TILE, len(tiles), dilation, -1)
        return outputs.transpose(0, 1).flatten(0, 2)[:count].add_(self.bias)


@functools.cache
def _transforms() -> list[np.ndarray]:
    """The matrices for a tile's inputs, for the taps and for the products: Toom-Cook multiplication, transposed."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    spread = np.linalg.inv(evaluation(len(_POINTS) + 1)).T
    return [np.ascontiguousarray(each, np.float32) for each in (spread, evaluation(_TAPS), evaluation(_TILE).T)]


class _Transposed:
    """Each input times all the taps, then overlapped and added."""

    def __init__(
        self, builder: WeightBuilder, weight: TensorReader, bias: Tensor, inputs: int, reach: ReceptiveField
    ) -> None:
        rows = reach.span * len(bias)
        (self.weight,) = builder.derived_matrices(1, rows, inputs, lambda: [weight().mT.flatten(1).T])
        self.bias, self.reach, self.width = bias, reach, rows

    def __call__(self, x: Tensor) -> Tensor:
        parts = self.weight(x.contiguous()).split(self.reach.stride * len(self.bias), 1)
        out = self.bias.repeat(len(x) + len(parts) - 1, self.reach.stride)
        for shift, part in enumerate(parts):
            out[shift : shift + len(x), : part.shape[1]].add_(part)
        return out.view(-1, len(self.bias))


class _Depthwise:
    def __init__(self, builder: WeightBuilder, weight: TensorReader, bias: Tensor, reach: ReceptiveField) -> None:
        self.weight = builder.derived((reach.span, len(bias)), lambda: weight()[:, 0].T)
        self.bias, self.reach, self.width = bias, reach, len(bias)

    def __call__(self, x: Tensor) -> Tensor:
        count = len(x) - self.reach.span + 1
        out = torch.addcmul(self.bias, x[:count], self.weight[0])
        for tap in range(1, self.reach.span):
            out.addcmul_(x[tap : tap + count], self.weight[tap])
        return out
