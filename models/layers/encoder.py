"""What encoders have that the decoder does not: plain linear layers, layer norm, and attention in both directions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from polystage.models.scope import Scope

_PAIRS_AT_ONCE = 1 << 26  # of a query and a key, over all heads. A card may have no kernel that avoids storing them


class Linear:
    """One layer, or several with the same input side by side. ``inputs`` has several axes for a convolution's patch."""

    def __init__(self, scope: Scope, outputs: dict[str, int], *inputs: int, bias: bool = True) -> None:
        self.weight = scope.matrix(
            *(
                scope.linear(name, rows, *inputs) if len(inputs) == 1 else scope.flat(f"{name}.weight", rows, *inputs)
                for name, rows in outputs.items()
            )
        )
        biases = [scope.weight(f"{name}.bias", rows) for name, rows in outputs.items() if bias]
        self.bias = scope.vector(*biases) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return self.weight(x.contiguous(), self.bias)


class LayerNorm:
    def __init__(self, scope: Scope, width: int, eps: float) -> None:
        self.weight, self.bias = (scope.vector(scope.weight(name, width)) for name in ("weight", "bias"))
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self._eps)


def attend_within(queries: Tensor, keys: Tensor, values: Tensor, lengths: list[int]) -> Tensor:
    """Each run of rows attends to all of itself. From [rows, heads, head size] to [rows, heads * head size]."""
    mixed, start, heads = torch.empty_like(queries, memory_format=torch.contiguous_format), 0, queries.shape[1]
    for length in lengths:
        q, k, v, out = (x[None, start : start + length].transpose(1, 2) for x in (queries, keys, values, mixed))
        step = max(1, _PAIRS_AT_ONCE // (heads * length))
        for top in range(0, length, step):
            out[:, :, top : top + step] = F.scaled_dot_product_attention(q[:, :, top : top + step], k, v)
        start += length
    return mixed.flatten(1)
