"""Layers of encoders and diffusion models: linear layers, layer norm and unmasked attention."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from polystage.models.weight_builder import WeightBuilder

_PAIRS_AT_ONCE = 1 << 26  # of a query and a key, over all heads. A card may have no kernel that avoids storing them


class Linear:
    """One layer, or several with the same input side by side. ``inputs`` has several axes for a convolution's patch.

    A rank that holds only some of each layer's outputs names them in ``mine``.
    """

    def __init__(
        self,
        builder: WeightBuilder,
        outputs: dict[str, int],
        *inputs: int,
        bias: bool = True,
        mine: range | None = None,
    ) -> None:
        weights = (
            builder.linear(name, rows, *inputs) if len(inputs) == 1 else builder.flat(f"{name}.weight", rows, *inputs)
            for name, rows in outputs.items()
        )
        self.weight = builder.matrix(*(each.narrow(rows=mine) for each in weights))
        biases = [builder.weight(f"{name}.bias", rows).narrow(columns=mine) for name, rows in outputs.items() if bias]
        self.bias = builder.vector(*biases) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return self.weight(x.contiguous(), self.bias)


class RowParallelLinear:
    """A layer of which each tensor-parallel rank has some of the inputs."""

    def __init__(self, builder: WeightBuilder, name: str, outputs: int, inputs: int, mine: range) -> None:
        self._group = builder.ctx.mesh.tensor
        self.weight = builder.matrix(builder.linear(name, outputs, inputs).narrow(columns=mine))
        self.bias = builder.vector(builder.weight(f"{name}.bias", outputs)) if self._group.rank == 0 else None

    def __call__(self, x: Tensor) -> Tensor:
        return self._group.all_reduce(self.weight(x, self.bias))


class LayerNorm:
    def __init__(self, builder: WeightBuilder, width: int, eps: float) -> None:
        self.weight, self.bias = (builder.vector(builder.weight(name, width)) for name in ("weight", "bias"))
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self._eps)


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None = None, pairs: int = _PAIRS_AT_ONCE
) -> Tensor:
    """From [rows, heads, head size] to [rows, heads * head size]. ``bias`` has a term for each key's score."""
    mixed = torch.empty_like(queries, memory_format=torch.contiguous_format)
    q, k, v, out = (x[None].transpose(1, 2) for x in (queries, keys, values, mixed))
    rows = max(1, pairs // len(keys))
    heads, mask = max(1, rows // max(1, len(queries))), None if bias is None else bias[None]
    for first, top in itertools.product(range(0, q.shape[1], heads), range(0, len(queries), rows)):
        some, part = slice(first, first + heads), slice(top, top + rows)
        out[:, some, part] = F.scaled_dot_product_attention(q[:, some, part], k[:, some], v[:, some], mask)
        if mixed.is_meta:  # a profile run needs only the first of what may be a thousand pieces, since none is larger
            break
    return mixed.flatten(1)


def attend_within(queries: Tensor, keys: Tensor, values: Tensor, lengths: list[int]) -> Tensor:
    """The same, where each run of rows attends only to itself."""
    runs = [attend(*run) for run in zip(*(x.split(lengths) for x in (queries, keys, values)), strict=True)]
    return torch.cat(runs) if len(runs) > 1 else runs[0]


def attend_in_windows(queries: Tensor, keys: Tensor, values: Tensor, lengths: list[int]) -> Tensor:
    """The same for many short runs. Neighbours of one length go together, as if they were more heads."""
    groups = [(len(list(runs)), length) for length, runs in itertools.groupby(lengths)]
    parts = zip(*(x.split([count * length for count, length in groups]) for x in (queries, keys, values)), strict=True)
    mixed = []
    for (count, length), part in zip(groups, parts, strict=True):
        q, k, v = (x.unflatten(0, (count, length)).transpose(0, 1).flatten(1, 2) for x in part)
        mixed.append(attend(q, k, v).view(length, count, -1).transpose(0, 1).flatten(0, 1))
    return torch.cat(mixed)
