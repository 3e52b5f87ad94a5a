"""The diffusion transformer's block, with tensor parallelism and sequence parallelism."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from polystage.models.families.helios.patchify import SequenceShards
from polystage.models.layers.encoder import Linear, RowParallelLinear, attend
from polystage.models.layers.heads import channels
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.reference.rowwise import Rotation

_PAIRS_AT_ONCE = 1 << 28  # fewer would leave a card idle, since a video has ten thousand keys or more


@dataclass(frozen=True)
class TransformerSpec:
    layers: int
    heads: int
    head_size: int
    ffn_width: int
    channels: int
    text_width: int
    time_width: int
    eps: float
    rotary_widths: tuple[int, ...]  # a head's channels for time, height and width
    theta: float

    @property
    def hidden(self) -> int:
        return self.heads * self.head_size


class StepContext(NamedTuple):
    """What the layers of one step share. A rank's rows are its shard of the history, then of the chunk."""

    history: int  # of its rows
    modulation: Tensor  # [2, 6, hidden]: for the history, which has no noise, and for the chunk
    rotation: Rotation
    shards: SequenceShards


class PromptKV(NamedTuple):
    """One layer's cross-attention keys and values for a prompt."""

    keys: Tensor
    values: Tensor
    bias: Tensor


class _Attention:
    def __init__(self, spec: TransformerSpec, builder: WeightBuilder) -> None:
        self._spec, self._ctx, self._group = spec, builder.ctx, builder.ctx.mesh.tensor
        hidden, mine = spec.hidden, channels(self._group.share(spec.heads), spec.head_size)
        self.to_q, self.to_k, self.to_v = (Linear(builder, {f"to_{each}": hidden}, hidden, mine=mine) for each in "qkv")
        self.norm_q, self.norm_k = (
            builder.vector(builder.weight(f"norm_{each}.weight", hidden).narrow(columns=mine)) for each in "qk"
        )
        self.to_out = RowParallelLinear(builder, "to_out.0", hidden, hidden, mine)

    def queries(self, x: Tensor) -> Tensor:
        return self._heads(self._normed(self.to_q(x), self.norm_q))

    def keys_and_values(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._heads(self._normed(self.to_k(x), self.norm_k)), self._heads(self.to_v(x))

    def _heads(self, x: Tensor) -> Tensor:
        return x.view(len(x), x.shape[1] // self._spec.head_size, self._spec.head_size)

    def _normed(self, x: Tensor, weight: Tensor) -> Tensor:
        """Over all heads together, including those on other ranks."""
        if self._group.size == 1:
            return self._ctx.kernels.rms_norm(x, weight, self._spec.eps)
        wide = x.float()
        squares = self._group.all_reduce(wide.square().sum(-1, keepdim=True))
        return (wide * torch.rsqrt(squares / self._spec.hidden + self._spec.eps)).to(x.dtype).mul_(weight)


class Block:
    def __init__(self, spec: TransformerSpec, builder: WeightBuilder) -> None:
        self._spec, self._ctx = spec, builder.ctx
        hidden, mine = spec.hidden, builder.ctx.mesh.tensor.share(spec.ffn_width, 32)
        self.attn1, self.attn2 = _Attention(spec, builder / "attn1"), _Attention(spec, builder / "attn2")
        self.norm2 = [builder.tensor(f"norm2.{each}", hidden, dtype=torch.float32) for each in ("weight", "bias")]
        self.ffn_in = Linear(builder, {"ffn.net.0.proj": spec.ffn_width}, hidden, mine=mine)
        self.ffn_out = RowParallelLinear(builder, "ffn.net.2", hidden, spec.ffn_width, mine)
        self.scale_shift_table = builder.tensor("scale_shift_table", 1, 6, hidden, dtype=torch.float32)

    def __call__(self, stream: Tensor, step: StepContext, prompt_kv: PromptKV, last: bool) -> None:
        """Adds to ``stream``, which is float32. After the ``last`` layer nothing reads the history's rows."""
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (self.scale_shift_table + step.modulation).unbind(1)
        history, chunk = parts = stream[: step.history], stream[step.history :]

        x = self._modulated(parts, shift, scale)
        queries, (keys, values) = self.attn1.queries(x), self.attn1.keys_and_values(x)
        self._ctx.kernels.rotate(queries, keys, step.rotation)
        if last:
            queries, parts = queries[step.history :], (history[:0], chunk)
        # Attention does not depend on the order of its keys, so each rank's can simply follow the others'.
        keys, values = step.shards.gather(keys), step.shards.gather(values)
        _add(parts, self.attn1.to_out(attend(queries, keys, values, pairs=_PAIRS_AT_ONCE)), gate)
        del x, queries, keys, values

        queries = self.attn2.queries(self._layer_norm(chunk, *self.norm2))
        chunk += self.attn2.to_out(attend(queries, *prompt_kv, pairs=_PAIRS_AT_ONCE))

        wide = F.gelu(self.ffn_in(self._modulated(parts, ffn_shift, ffn_scale)), approximate="tanh")
        _add(parts, self.ffn_out(wide), ffn_gate)

    def _modulated(self, parts: tuple[Tensor, Tensor], shift: Tensor, scale: Tensor) -> Tensor:
        return torch.cat([self._layer_norm(x, 1 + scale[n], shift[n]) for n, x in enumerate(parts)])

    def _layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x, weight.shape, weight, bias, self._spec.eps).to(self._ctx.dtype)


def _add(parts: tuple[Tensor, Tensor], update: Tensor, gate: Tensor) -> None:
    for part, rows, factor in zip(parts, update.split([len(each) for each in parts]), gate, strict=True):
        part.addcmul_(rows.float(), factor)
