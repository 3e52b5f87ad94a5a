"""Manifold-constrained hyper-connections (mHC): several residual streams, which each row mixes in its own way."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from polystage.models.weight_builder import WeightBuilder


@dataclass(frozen=True)
class StreamsSpec:
    count: int
    iterations: int  # of Sinkhorn's method, which makes the rows and the columns of a mixing matrix each sum to one
    eps: float
    norm_eps: float


class StreamReader:
    """A weighted sum of the streams, which are [rows, count, hidden]."""

    def __init__(
        self, spec: StreamsSpec, builder: WeightBuilder, name: str, hidden: int, more: tuple[int, ...] = ()
    ) -> None:
        """``more`` are the sizes of further coefficients that come from the same projection."""
        self._spec, self._kernels, self._sizes = spec, builder.ctx.kernels, [spec.count, *more]
        total, width = sum(self._sizes), spec.count * hidden
        self.fn = builder.matrix(builder.weight(f"{name}_fn", total, width), dtype=torch.float32, weights="expanded")
        self.base = builder.tensor(f"{name}_base", total, dtype=torch.float32)
        scales = builder.weight(f"{name}_scale", len(self._sizes))
        each = (scales.narrow(columns=range(n, n + 1)) for n, size in enumerate(self._sizes) for _ in range(size))
        self.scale = builder.vector(*each, dtype=torch.float32)
        self._ones = torch.ones(width, device=builder.ctx.device)

    def read(self, streams: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The sum, and the logits of the further coefficients."""
        normed = self._kernels.rms_norm(streams.flatten(1).float(), self._ones, self._spec.norm_eps)
        weights, *more = (self.fn(normed) * self.scale + self.base).split(self._sizes, 1)
        return self._kernels.per_head((_sigmoid(weights) + self._spec.eps).to(streams.dtype)[None], streams)[0], more


class HyperConnection(StreamReader):
    def __init__(self, spec: StreamsSpec, builder: WeightBuilder, name: str, hidden: int) -> None:
        super().__init__(spec, builder, name, hidden, (spec.count, spec.count**2))

    def __call__(self, streams: Tensor, block: Callable[[Tensor], Tensor]) -> Tensor:
        """Run ``block`` on a sum of the streams, mix those, and add its result to each."""
        spec, (x, (gains, mixing)) = self._spec, self.read(streams)
        mixing = mixing.unflatten(1, (spec.count, spec.count)).softmax(-1) + spec.eps
        for _ in range(2 * spec.iterations - 1):  # an odd number of transposes, which leaves [rows, to, from]
            mixing = mixing.mT.contiguous()
            mixing /= mixing.sum(-1, keepdim=True) + spec.eps
        weights = torch.cat([mixing, 2 * _sigmoid(gains)[..., None]], 2).to(streams.dtype)
        mixed = self._kernels.per_head(weights.transpose(0, 1), torch.cat([streams, block(x)[:, None]], 1))
        return mixed.transpose(0, 1).contiguous()


def _sigmoid(x: Tensor) -> Tensor:
    # Torch's own rounds the last few values of a tensor differently, so a row's bits would depend on its batch.
    return x.neg().exp_().add_(1).reciprocal_()
