"""What a rank reads, computes and sends in a step, found by running one row through each kind of layer.

The run is on the meta device, with the card's own kernels. Nothing here knows a family or a card's speed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polystage.engine.graph_runner import CAPTURE_SIZES, capture_sizes
from polystage.engine.kv_cache import KVCache
from polystage.engine.request import EngineConfig
from polystage.models.batch import Batch, SlotSpec, TokenModel
from polystage.models.stage import TokenStage
from polystage.models.weight_builder import ModelContext, WeightBuilder
from polystage.placement.kernel_trace import reference_caller
from polystage.placement.memory_estimate import MemoryEstimate
from polystage.placement.profile_run import profile_call
from polystage.placement.stage_cache import cached_per_stage
from polystage.platforms.cards import Card
from polystage.platforms.collectives import Group, Mesh
from polystage.platforms.dispatch import DispatchConfig
from polystage.platforms.parallel_config import ParallelConfig
from polystage.platforms.reference.matrix import Matrix, MatrixSpec
from polystage.platforms.reference.paged_attention import AttentionMetadata
from polystage.platforms.registry import get_platform
from polystage.platforms.selfcheck.calls import Call, TensorOutline, intercepted

_CONTEXT = 1 << 14  # of the row: enough for a sparse layer to select
_CPU_REPLAYED_ROWS = 32
_FEW_OPERATORS = 12  # a fused kernel may leave so many to the reference, for its activation or its cache writes
# The traffic of the reference kernels, counted from their temporary tensors.
_DECODING = 20  # bytes for each packed weight, which is widened, scaled and narrowed again
_GATHERING = 3  # times an expert or a cache is moved: read, copied, and read again
_SCORING = 40  # bytes for each head's score, in the passes of a softmax


class Matmul(NamedTuple):
    """For routed experts, the figures are those of one expert."""

    read: float  # bytes of weights
    flops: float  # for each row
    row_bytes: float  # of its input and output
    rounded: str = ""  # the format of the weights, if it may round its inputs to 8 bits too


class Attention(NamedTuple):
    read: float  # bytes of an entry in the cache
    flops: float  # for each row and entry
    pair_bytes: float = 0.0  # likewise, if rows gather their own entries or scores are written out
    most: float = math.inf  # entries that a row sees
    ratio: int = 1  # positions in an entry


@dataclass
class LayerWork:
    matmuls: list[Matmul] = field(default_factory=list)
    attentions: list[Attention] = field(default_factory=list)
    experts: list[Matmul] = field(default_factory=list)
    expert_count: int = 0
    top_k: int = 0
    state_bytes: int = 0  # recurrent state, for each sequence
    state_flops: int = 0  # for each row
    row_bytes: int = 0  # moved by norms and the like
    reduced: list[int] = field(default_factory=list)  # a row's bytes in each all-reduce of the tensor group
    launches: int = 0
    unfused_attention: bool = False


@dataclass
class StageWork:
    layers: dict[int, LayerWork]  # by kind
    head: Matmul
    drafter: LayerWork | None
    stream_bytes: int  # a row between two layers
    cache_bytes: float  # that a position adds to all the layers, without windows
    replayed_rows: int  # a decode step of up to so many rows costs the host no Python for each layer
    dispatch: DispatchConfig


def stage_work(estimate: MemoryEstimate) -> StageWork:
    """Of one attention group. More groups change only how many experts a rank has, and whose rows they get."""
    tensor = estimate.parallel.tensor
    split = ParallelConfig(tensor, expert_parallel=estimate.parallel.expert_parallel and tensor > 1)
    return _stage_work(estimate.stage, estimate.card, estimate.dtype, estimate.weights, split, estimate.kv_cache_dtype)


@cached_per_stage
def _stage_work(
    stage: TokenStage, card: Card, dtype: str, weights: str, split: ParallelConfig, kv_cache_dtype: str
) -> StageWork:
    most = CAPTURE_SIZES[-1]
    limits = EngineConfig(_CONTEXT, 1, most, card.block_size, 1, kv_cache_dtype=kv_cache_dtype)
    tracer = _Tracer(stage, limits)
    mesh = Mesh.unconnected(split)
    mesh = replace(mesh, tensor=_RecordingGroup(split.tensor, tracer))
    mesh = replace(mesh, experts=mesh.tensor) if split.expert_parallel else mesh
    kernels = intercepted(get_platform(card.platform).kernels(card), tracer.around)
    ctx = ModelContext(torch.device("meta"), getattr(torch, dtype), kernels, mesh, weights)

    def build(*layers: int) -> tuple[TokenModel, WeightBuilder]:
        return stage.build(replace(ctx, mesh=replace(mesh, layers=layers, first=not layers)))

    built = {kind: build(kind) for kind in sorted(set(stage.layer_kinds))}
    layers = {kind: tracer.run(*each) for kind, each in built.items()}
    model, ends = build()
    held = ends.parameters or built[0][1].parameters  # a model that cannot be cut has its ends in its one layer
    head = max((each.value for each in reversed(held) if isinstance(each.value, Matrix)), key=lambda x: x.spec.rows)
    graphs = capture_sizes(model, ctx, replace(limits, max_num_seqs=most))
    replayed = 0 if any(each.unfused_attention for each in layers.values()) else max(graphs, default=0)
    attentions = [each for kind in stage.layer_kinds for each in layers[kind].attentions]
    return StageWork(
        layers=layers,
        head=_matmul(head),
        drafter=tracer.run(model.drafter, ends) if model.drafter else None,
        stream_bytes=model.hidden_size * ctx.dtype.itemsize,
        cache_bytes=sum(each.read / each.ratio for each in attentions),
        replayed_rows=_CPU_REPLAYED_ROWS if kernels.replayer and not model.recurrent else replayed,
        dispatch=kernels.dispatch,
    )


class _RecordingGroup(Group):
    def __init__(self, size: int, tracer: "_Tracer") -> None:
        super().__init__(0, size)
        self._tracer = tracer

    def all_reduce(self, x: Tensor) -> Tensor:
        self._tracer.work.reduced.append(x.nbytes)
        return x


class _Tracer:
    def __init__(self, stage: TokenStage, limits: EngineConfig) -> None:
        self.work = LayerWork()
        self._stage, self._limits = stage, limits
        self._matrices: dict[MatrixSpec, Matrix] = {}
        self._position_bytes: dict[Any, float] = {}  # by a cache's spec
        self._operators, self._in_reference = 0, 0
        self._selected: Tensor | None = None  # a layer without an indexer attends where an earlier kind did

    @torch.no_grad()
    def run(self, model: TokenModel, builder: WeightBuilder) -> LayerWork:
        limits, device = self._limits, builder.ctx.device
        cache = KVCache(builder.states, builder.ctx, limits)
        states = list(zip(builder.states, cache.states, strict=True))
        self.work = LayerWork(state_bytes=sum(state.nbytes for spec, state in states if isinstance(spec, SlotSpec)))
        self._matrices = {each.value.spec: each.value for each in builder.parameters if isinstance(each.value, Matrix)}
        self._position_bytes = {
            state.spec: state.nbytes / limits.block_size for spec, state in states if not isinstance(spec, SlotSpec)
        }
        tables = np.zeros((1, _CONTEXT // limits.block_size), np.int64)
        layout = AttentionMetadata(np.array([_CONTEXT - 1]), np.array([1]), tables)
        one = torch.empty(1, dtype=torch.int64, device=device)
        batch = Batch(
            one, one.expand(model.axes, 1), layout, cache.by_state(cache.indices([layout])), one, cache.states
        )
        batch.selected = self._selected
        hidden = torch.empty(1, model.hidden_size, dtype=builder.ctx.dtype, device=device)
        profile_call(self._stage.name, lambda x: model.forward(batch, x), hidden, self._observe)
        self._selected = batch.selected
        return self.work

    def _observe(self, operator: Any) -> None:
        if "empty" not in operator.__name__:
            self._operators += 1
            self._in_reference += bool(reference_caller())

    def around(self, call: Call, run: Callable[[], Any]) -> Any:
        # What comes before the first kernel, such as the rotary angles, is made once for all layers.
        between = self._operators if self.work.launches else 0
        self._operators = self._in_reference = 0
        result = run()
        launches = max(1, self._operators)  # a Triton or Numba kernel is no operator of torch
        self.work.launches += between + launches
        self._record(call, launches, unfused=self._in_reference > _FEW_OPERATORS)
        self._operators = 0
        return result

    def _record(self, call: Call, launches: int, unfused: bool) -> None:
        work, tensors = self.work, [each for each in call.arguments if isinstance(each, TensorOutline)]
        if call.method == "experts":
            work.experts += [_matmul(self._matrices[spec], gathered=unfused) for spec in call.matrices]
            work.top_k = tensors[1].shape[1]
            if not work.expert_count:  # it chose them without the routing kernel
                assert self._stage.experts
                work.expert_count = self._stage.experts.experts
        elif call.kernel == "matrix":
            work.matmuls.append(_matmul(self._matrices[call.matrices[0]]))
        elif call.kernel == "per_head":
            (heads, inputs, outputs), size = tensors[1].shape, tensors[1].dtype.itemsize
            weights = heads * inputs * outputs
            work.matmuls.append(Matmul(weights * size, 2 * weights, heads * (inputs + outputs) * size))
        elif call.kernel == "delta":
            shape = call.arguments[0]
            work.state_flops += 8 * shape.value_heads * shape.key_size * shape.value_size
        elif call.method in ("attend", "select"):
            heads = tensors[0].shape[1]
            work.unfused_attention |= unfused
            work.attentions += [
                each._replace(read=_GATHERING * each.read, pair_bytes=_GATHERING * each.pair_bytes + _SCORING * heads)
                if unfused
                else each
                for each in self._attentions(call, tensors[0])
            ]
        else:
            work.expert_count = tensors[0].shape[1] if call.kernel == "route" else work.expert_count
            work.row_bytes += 2 * launches * math.prod(tensors[0].shape) * tensors[0].dtype.itemsize

    def _attentions(self, call: Call, queries: TensorOutline) -> list[Attention]:
        spec, (_, heads, size) = call.arguments[0], queries.shape
        read, window = self._position_bytes[spec], spec.window or math.inf
        if call.kernel == "pages":
            return [Attention(read, 4 * heads * size, most=window)]
        if call.kernel == "latents":
            each, selected = read / (spec.rank + spec.rope + spec.index_size), call.arguments[-1]
            if call.method == "select":
                return [Attention(each * size, 2 * heads * size)]
            dense = Attention(each * (spec.rank + spec.rope), 2 * heads * (2 * spec.rank + spec.rope))
            return [dense._replace(pair_bytes=dense.read, most=selected.shape[1]) if selected else dense]
        read = size * queries.dtype.itemsize
        if call.method == "select":
            return [Attention(read, 2 * heads * size, ratio=spec.ratio)]
        (selected, reach), near = call.arguments[-2:], Attention(read, 4 * heads * size, read, window)
        if not reach:
            return [near]
        return [near, near._replace(most=reach) if selected else near._replace(most=math.inf, ratio=_CONTEXT // reach)]


def _matmul(matrix: Matrix, gathered: bool = False) -> Matmul:
    spec, packing = matrix.spec, matrix.packing
    weights = spec.rows * spec.columns
    read = matrix.nbytes / spec.groups * (_GATHERING if gathered else 1) + _DECODING * weights * (not matrix.native)
    rounds = packing and matrix.native and (packing.int8_inputs or packing.fp8_inputs)
    row_bytes = (spec.columns + spec.outputs) * matrix.dtype.itemsize
    return Matmul(read, 2 * weights, row_bytes, ("fp8" if packing.fp8_inputs else "int8") if packing and rounds else "")
