"""The codec's transformer, with causal sliding-window attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from polystage.models.families.drama.codec_config import TransformerSpec
from polystage.models.layers.encoder import Linear
from polystage.models.layers.norm import RMSNorm
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.reference.rowwise import Rotation

_QUERIES = 128  # that attend at once


class _Layer:
    def __init__(self, spec: TransformerSpec, builder: WeightBuilder) -> None:
        self._spec, self._kernels = spec, builder.ctx.kernels
        width, heads, feed_forward = spec.width, spec.heads * spec.head_size, builder / "feed_forward"
        self.attention_norm = RMSNorm(builder / "attention_norm", width, spec.eps)
        self.wqkv = Linear(builder / "attention", {"wqkv": 3 * heads}, width, bias=False)
        self.wo = Linear(builder / "attention", {"wo": width}, heads, bias=False)
        self.attention_layer_scale = builder.tensor("attention_layer_scale.gamma", width)
        self.ffn_norm = RMSNorm(builder / "ffn_norm", width, spec.eps)
        self.w13 = builder.matrix(*(feed_forward.linear(name, spec.inner, width) for name in ("w1", "w3")), gated=True)
        self.w2 = Linear(feed_forward, {"w2": width}, spec.inner, bias=False)
        self.ffn_layer_scale = builder.tensor("ffn_layer_scale.gamma", width)

    def __call__(self, x: Tensor, count: int, rotation: Rotation, band: Tensor) -> Tensor:
        """The output for the last ``count`` rows."""
        spec, before = self._spec, self._spec.window - 1
        q, k, v = self.wqkv(self.attention_norm(x)).view(len(x), 3 * spec.heads, -1).chunk(3, 1)
        self._kernels.rotate(q, k, rotation)
        q, k, v = (each[None].transpose(1, 2) for each in (q, k, v))
        mixed = []
        for top in range(len(x) - count, len(x), _QUERIES):
            first, stop = max(0, top - before), min(top + _QUERIES, len(x))
            seen = band[: stop - top, first - top + before : stop - top + before].contiguous()
            part = F.scaled_dot_product_attention(q[:, :, top:stop], k[:, :, first:stop], v[:, :, first:stop], seen)
            mixed.append(part[0].transpose(0, 1).flatten(1))
        x = torch.addcmul(x[-count:], self.wo(torch.cat(mixed)), self.attention_layer_scale)
        return x.addcmul_(self.w2(self.w13(self.ffn_norm(x))), self.ffn_layer_scale)


class WindowedTransformer:
    def __init__(self, spec: TransformerSpec, builder: WeightBuilder) -> None:
        self._spec = spec
        self.layers = [_Layer(spec, builder / "layers" / number) for number in range(spec.layers)]
        self.norm = RMSNorm(builder / "norm", spec.width, spec.eps)
        self.context = spec.layers * (spec.window - 1)  # the rows before one that it depends on

    def __call__(self, x: Tensor, count: int | None = None, offset: int = 0) -> Tensor:
        """The output for the last ``count`` rows, or for all. ``offset`` is the position of the first row of ``x``."""
        before, count, x = self._spec.window - 1, count or len(x), x.contiguous()
        cos, sin = (each.to(x.device) for each in self._angles(range(offset, offset + len(x))))
        # Which keys each of some queries sees, where the keys start ``before`` rows earlier.
        band = torch.ones(_QUERIES, _QUERIES + before, dtype=torch.bool).triu().tril(before).to(x.device)
        for done, layer in enumerate(self.layers, 1):
            needed = min(len(x), count + self.context - done * before)
            x = layer(x, needed, Rotation(cos[-len(x) :], sin[-len(x) :], interleaved=True), band)
        return self.norm(x)

    def _angles(self, positions: range) -> tuple[Tensor, Tensor]:
        """The model was trained with these rounded to bfloat16, so positions matter, and not only their differences."""
        size = self._spec.head_size
        frequencies = 1 / self._spec.base ** (torch.arange(0, size, 2) / size)
        angles = torch.outer(torch.arange(positions.start, positions.stop), frequencies)
        turns = torch.polar(torch.ones_like(angles), angles)
        return turns.real.bfloat16().float(), turns.imag.bfloat16().float()
