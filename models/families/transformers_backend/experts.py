"""Our experts in place of transformers'. The model's own router still chooses among them."""

import math
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from polystage.models.layers.feed_forward import ExpertsSpec, RoutedExperts
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.reference.activation import GELU_TANH, SILU, Activation
from polystage.platforms.reference.matrix import Matrix

Routing = tuple[Tensor, Tensor]  # the experts of each row, and their weights
_PARAMETERS = {"gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"}


def find_experts(module: nn.Module) -> dict[str, Any]:
    """By name, the modules that follow transformers' interface for experts."""
    return {name: each for name, each in module.named_modules() if hasattr(each, "_apply_gate")}


def is_replaceable(name: str, theirs: Any) -> bool:
    """Whether each expert is just a gated feed-forward layer, under the usual names."""
    plain = {each for each, _ in theirs.named_parameters()} <= _PARAMETERS
    return name.endswith(".experts") and plain and not getattr(theirs, "has_post_expert_norm", False)


def experts_spec(theirs: Any) -> ExpertsSpec:
    """It says nothing true of routing."""
    count, *sides = theirs.down_proj.shape
    width = sides[0] if theirs.is_transposed else sides[1]
    interleaved = not getattr(theirs, "is_concatenated", True)
    return ExpertsSpec(count, 1, width, normalize=False, bias=theirs.has_bias, interleaved=interleaved)


class Experts(nn.Module):
    # For the check at load: a list that gets each call's routing, and a routing to use instead.
    recorded: list[Routing] | None = None
    forced: Routing | None = None

    def __init__(self, theirs: Any, builder: WeightBuilder) -> None:
        """``builder`` has the prefix of the module that holds them."""
        super().__init__()
        spec, ctx = experts_spec(theirs), builder.ctx
        spec = replace(spec, names=("w1", "w3", "w2")) if builder.find("experts.0.w1") else spec

        def activate(gate: Tensor, up: Tensor) -> Tensor:
            return theirs._apply_gate(torch.stack([gate, up], -1 if spec.interleaved else -2).flatten(-2))

        limit = getattr(theirs, "limit", None) or getattr(theirs, "swiglu_limit", None) or math.inf
        known = SILU, GELU_TANH, Activation(limit=limit), Activation(getattr(theirs, "alpha", 1), limit=limit, shift=1)
        gate, up = torch.meshgrid(*[torch.linspace(-9, 9, 63).sinh()] * 2, indexing="ij")
        activation = next(
            (each for each in known if torch.allclose(each(gate, up), activate(gate, up), 1e-4, 1e-5)), None
        )
        if activation is None:  # the reference kernels can call any function
            activation = cast(Activation, activate)
            builder = replace(builder, ctx=replace(ctx, kernels=replace(ctx.kernels, matrix=Matrix)))
        hidden = theirs.down_proj[0].numel() // spec.width
        self._routed, self._ctx = RoutedExperts(replace(spec, activation=activation), builder, hidden), ctx

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routing = self.forced or (top_k_index.long().contiguous(), top_k_weights.float().contiguous())
        if self.recorded is not None:
            self.recorded.append(routing)
        return self._routed(hidden_states.to(self._ctx.dtype).contiguous(), *routing).to(hidden_states.dtype)
