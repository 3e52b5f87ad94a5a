"""The activation of a gated feed-forward layer."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Activation(NamedTuple):
    """``g * sigmoid(slope * g + cubic * g**3) * (u + shift)``, where g is the gate and u the up projection.

    Before that, g is clamped from above at ``limit``, and u from both sides.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        if self == SILU:
            return F.silu(gate) * up
        if self == GELU_TANH:
            return F.gelu(gate, approximate="tanh") * up
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        logit = gate * (self.slope + self.cubic * gate * gate if self.cubic else self.slope)
        return gate * torch.sigmoid(logit) * (up + self.shift)


SILU = Activation()
# (1 + tanh(x)) / 2 is sigmoid(2x).
GELU_TANH = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
