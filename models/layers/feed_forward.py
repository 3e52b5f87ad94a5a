"""Gated feed-forward layers: the dense MLP and the mixture of experts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from polystage.models.checkpoint.weights import Weight
from polystage.models.layers.expert_map import ExpertMap
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.parallel_config import ParallelConfig
from polystage.platforms.reference.activation import SILU, Activation
from polystage.platforms.reference.rowwise import SOFTMAX, Scoring
from polystage.platforms.token_dispatcher import Shared, TokenDispatcher

_UNIT = 32  # ranks cut the width at multiples of this, which suits vector kernels
_NAMES = ("gate_proj", "up_proj", "down_proj")
_STACKED = {"experts.gate_up_proj": "experts.down_proj", "input_linear.weight": "output_linear.weight"}
_CHOICE_BIAS = "e_score_correction_bias"


@dataclass(frozen=True)
class DenseSpec:
    width: int
    bias: bool = False
    activation: Activation = SILU

    def build(self, builder: WeightBuilder, hidden: int) -> "Dense":
        return Dense(self, builder, hidden)

    def splits(self, parallel: ParallelConfig) -> bool:
        return parallel.tensor <= self.width


@dataclass(frozen=True)
class ExpertsSpec:
    experts: int
    top_k: int
    width: int
    normalize: bool  # the chosen experts' weights sum to one
    shared_width: int = 0  # of a dense layer that every row also goes through
    shared_gate: bool = False  # each row weighs that layer by a sigmoid
    choice_bias: bool = False  # a bias takes part in choosing experts, and not in weighing them
    float32_router: bool = False
    scoring: Scoring = SOFTMAX
    activation: Activation = SILU
    bias: bool = False  # the router has one, and so has each projection, stacked for all experts
    names: tuple[str, str, str] = _NAMES  # of an expert's gate, up and down, if it is a module of its own
    interleaved: bool = False  # the checkpoint stacks experts as [inputs, outputs], where gate and up alternate

    def build(self, builder: WeightBuilder, hidden: int) -> "Experts":
        return Experts(self, builder, hidden)

    def splits(self, parallel: ParallelConfig) -> bool:
        slots = self.experts + parallel.redundant_experts
        spread = parallel.expert <= slots <= self.experts * parallel.expert  # no rank holds an expert twice
        routed = spread if parallel.expert_parallel else parallel.tensor <= self.width
        return routed and not 0 < self.shared_width < parallel.tensor


def _projections(builder: WeightBuilder, hidden: int, width: int, names: tuple[str, str, str] = _NAMES) -> list[Weight]:
    """Gate, up and down."""
    inward = builder.linears(dict.fromkeys(names[:2], width), hidden, fused=("gate_up_proj", "up_gate_proj"))
    return [*inward, builder.linear(names[2], hidden, width)]


class Dense:
    def __init__(
        self, spec: DenseSpec, builder: WeightBuilder, hidden: int, names: tuple[str, str, str] = _NAMES
    ) -> None:
        self._group = builder.ctx.mesh.tensor
        mine = self._group.share(spec.width, _UNIT)
        gate, up, down = _projections(builder, hidden, spec.width, names)
        self.gate_up_proj = builder.matrix(
            gate.narrow(rows=mine), up.narrow(rows=mine), gated=True, activation=spec.activation
        )
        self.down_proj = builder.matrix(down.narrow(columns=mine))
        self.gate_up_bias = self.down_bias = None
        if spec.bias:
            biases = (builder.weight(f"{name}.bias", spec.width) for name in names[:2])
            self.gate_up_bias = builder.vector(*(bias.narrow(columns=mine) for bias in biases))
            if self._group.rank == 0:
                self.down_bias = builder.vector(builder.weight(f"{names[2]}.bias", hidden))

    def __call__(self, x: Tensor) -> Tensor:
        return self._group.all_reduce(self.share(x))

    def share(self, x: Tensor) -> Tensor:
        """This rank's term of the sum."""
        return self.down_proj(self.gate_up_proj(x, self.gate_up_bias), self.down_bias)


class RoutedExperts:
    """A rank holds a slice of each expert or, with expert parallelism, some whole."""

    def __init__(self, spec: ExpertsSpec, builder: WeightBuilder, hidden: int) -> None:
        ctx, mesh = builder.ctx, builder.ctx.mesh
        slots = self.map = ExpertMap(builder, spec.experts)
        whole = mesh.experts.size > 1
        mine = range(spec.width) if whole else mesh.tensor.share(spec.width, _UNIT)
        weights = _expert_weights(builder, spec, hidden, slots.readable)
        inward, outward = _expert_biases(builder, spec, hidden, slots.readable, mine) if spec.bias else ([], [])
        gates_and_ups = [[gate.narrow(rows=mine), up.narrow(rows=mine)] for gate, up, _ in weights]
        self.gate_up_proj = slots.stack(gates_and_ups, gated=True, activation=spec.activation, biases=inward)
        downs = [[down.narrow(columns=mine)] for _, _, down in weights]
        self.down_proj = slots.stack(downs, biases=outward if whole or mesh.tensor.rank == 0 else [])
        matrices = self.gate_up_proj, self.down_proj
        self.dispatcher = TokenDispatcher(ctx.kernels.dispatch, mesh, slots.slots, *matrices, slots.movable)
        if mesh.data.size > 1:
            builder.uses("dispatch")

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, shared: Shared | None = None) -> Tensor:
        """The weighted sum of each row's experts, wherever they are, and of all ranks' ``shared`` terms."""
        return self.dispatcher(x, self.map(ids), weights, shared)


class Experts:
    """A router, its experts and any shared ones. Every rank routes every row of its attention group."""

    def __init__(self, spec: ExpertsSpec, builder: WeightBuilder, hidden: int) -> None:
        self._spec, self._kernels = spec, builder.ctx.kernels
        router = builder.find("router.layer", "router") or "gate"
        # A small error in a router changes which experts run, so it is never packed.
        dtype = torch.float32 if spec.float32_router else None
        self.gate = builder.matrix(builder.linear(router, spec.experts, hidden), dtype=dtype, weights="expanded")
        self.gate_bias = self.choice_bias = self.shared_experts = self.shared_expert_gate = None
        if spec.scoring.sigmoid:
            builder.uses("sigmoid_route")
        if spec.bias:
            self.gate_bias = builder.vector(builder.weight(f"{router}.bias", spec.experts), dtype=dtype)
        if spec.choice_bias:
            self.choice_bias = builder.vector(_choice_bias(builder, spec.experts), dtype=torch.float32)
        if spec.shared_width:
            name = "shared_expert" if spec.shared_gate else "shared_experts"
            shared = DenseSpec(spec.shared_width, activation=spec.activation)
            self.shared_experts = Dense(shared, builder / name, hidden, spec.names)
        if spec.shared_gate:
            self.shared_expert_gate = builder.matrix(
                builder.linear("shared_expert_gate", 1, hidden), weights="expanded"
            )
            builder.uses("gate")
        self.experts = RoutedExperts(spec, builder, hidden)

    def __call__(self, x: Tensor) -> Tensor:
        spec = self._spec
        logits = self.gate(x.float() if spec.float32_router else x, self.gate_bias)
        return self.mix(x, *self._kernels.route(logits, spec.top_k, spec.normalize, self.choice_bias, spec.scoring))

    def mix(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of these experts' results for each row, and the shared expert's."""
        return self.experts(x, ids, weights, self._shared if self.shared_experts else None)

    def _shared(self, x: Tensor) -> Tensor:
        assert self.shared_experts
        shared = self.shared_experts.share(x)
        return self._kernels.gate(shared, self.shared_expert_gate(x)) if self.shared_expert_gate else shared


def _choice_bias(builder: WeightBuilder, experts: int) -> Weight:
    if name := builder.find(f"gate.moe_statics.{_CHOICE_BIAS}", f"moe_statics.{_CHOICE_BIAS}"):  # ERNIE's
        return builder.weight(name, 1, experts)
    return builder.weight(builder.find(_CHOICE_BIAS, "gate.bias") or f"gate.{_CHOICE_BIAS}", experts)


def _expert_weights(builder: WeightBuilder, spec: ExpertsSpec, hidden: int, experts: range) -> list[list[Weight]]:
    """The gate, up and down of each of these, from a module per expert or from two tensors that stack them all."""
    name, width = "experts.gate_up_proj" if spec.interleaved else builder.find(*_STACKED), spec.width
    if name is None:
        return [_projections(builder / "experts" / expert, hidden, width, spec.names) for expert in experts]
    # Qwen3-VL's are published transposed, and saved again either way. At most one of the two is square.
    telling, flipped = (name, (hidden, 2 * width)) if hidden != 2 * width else (_STACKED[name], (width, hidden))
    transposed = spec.interleaved or builder.shape(telling) == (spec.experts, *flipped)
    inward = builder.stacked(name, spec.experts, 2 * width, hidden, transposed)
    outward = builder.stacked(_STACKED[name], spec.experts, hidden, width, transposed)
    return [[*(inward[expert].narrow(rows=half) for half in _halves(spec)), outward[expert]] for expert in experts]


def _expert_biases(
    builder: WeightBuilder, spec: ExpertsSpec, hidden: int, experts: range, mine: range
) -> tuple[list[Weight], list[Weight]]:
    """Those of the gate and up rows that are ``mine``, expert by expert, and those of the down projections."""
    inward = builder.weight("experts.gate_up_proj_bias", spec.experts, 2 * spec.width)
    halves = [half[mine.start : mine.stop] for half in _halves(spec)]
    return (
        [inward.narrow(range(expert, expert + 1), half) for expert in experts for half in halves],
        [builder.weight("experts.down_proj_bias", spec.experts, hidden).narrow(rows=experts)],
    )


def _halves(spec: ExpertsSpec) -> tuple[range, range]:
    """The gate's outputs and the up projection's, among those of both."""
    both = range(2 * spec.width)
    return (both[::2], both[1::2]) if spec.interleaved else (both[: spec.width], both[spec.width :])
