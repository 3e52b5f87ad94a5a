"""The kernel calls of a rank, found by running one layer of each kind on the meta device."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any, NamedTuple

import torch

from polystage.engine.request import EngineConfig
from polystage.models.stage import BatchStage, DiffusionStage, FrameLimits, Stage, TokenStage
from polystage.models.weight_builder import ModelContext
from polystage.placement.plan import StagePlan
from polystage.placement.profile_run import profile_call, profile_run
from polystage.platforms.cards import Card
from polystage.platforms.collectives import Mesh
from polystage.platforms.dispatch import DispatchConfig
from polystage.platforms.kernels import Kernels
from polystage.platforms.parallel_config import ParallelConfig
from polystage.platforms.reference.matrix import Matrix
from polystage.platforms.registry import get_platform
from polystage.platforms.selfcheck import CheckConfig
from polystage.platforms.selfcheck.calls import Call, intercepted, largest

_LONGEST = 8192  # positions. A reference kernel takes thousands of operators for a long context
_REFERENCE = "polystage.platforms.reference."
# Their frames lie between a kernel and the observer.
_PASSED_OVER = ("torch", "polystage.placement", "polystage.platforms.simulator")

# For each call, the functions of the reference that launched any of its operators, as module.function.
Trace = dict[Call, set[str]]


class Shard(NamedTuple):
    """A rank's part of a stage: all that its calls depend on."""

    card: Card
    dtype: str
    weights: str
    parallel: ParallelConfig
    rank: int  # among those that have the same layers
    layers: range | None  # None is all of them
    limits: EngineConfig
    frames: FrameLimits
    all2all_backend: str = "auto"

    @classmethod
    def of(cls, plan: StagePlan, number: int) -> "Shard":
        rank, place = plan.ranks[number], (plan.parallel, number % plan.parallel.layer_size)
        layers, frames = range(*rank.layers) if rank.layers else None, FrameLimits(*plan.video_size, plan.tile)
        return cls(rank.card, plan.dtype, plan.weights, *place, layers, plan.limits, frames, plan.all2all_backend)

    @property
    def kernels(self) -> Kernels:
        kernels = get_platform(self.card.platform).kernels(self.card)
        if self.all2all_backend == "allgather_reducescatter" and not self.card.host:
            return replace(kernels, dispatch=DispatchConfig())
        return kernels

    def context(self, kernels: Kernels, layers: Sequence[int] | None, first: bool = True) -> ModelContext:
        mesh = Mesh.unconnected(self.parallel, self.rank, layers, first)
        dtype = getattr(torch, self.dtype)
        return ModelContext(torch.device("meta"), dtype, kernels, mesh, self.weights, self.frames.tile)


def check_config(stage: Stage[Any], shard: Shard, device: torch.device) -> CheckConfig:
    """What a rank's kernels are checked with. The CPU is what cards are compared with, so it gets no sizes."""
    layers, limits = shard.layers, shard.limits
    _, outline = stage.build(shard.context(shard.kernels, layers, first=not layers or layers.start == 0))
    dtype = outline.ctx.dtype
    config = CheckConfig(device, dtype, stage.stored_dtype, limits.block_size, outline.forms, limits.kv_cache_dtype)
    if shard.card.host:
        return config
    # The trace includes the LM head, which only the first stage of a pipeline has room for.
    held = {each.value.spec for each in outline.parameters if isinstance(each.value, Matrix)}
    calls = largest(each for each in trace(stage, shard) if held.issuperset(each.matrices))
    sequences = min(limits.max_num_seqs, limits.blocks or limits.max_num_seqs)
    return config._replace(calls=calls, context=limits.max_model_len, sequences=sequences)


def trace(stage: Stage[Any], shard: Shard, decoding: bool = False) -> Trace:
    """Of its largest step, or of a token stage's largest decode step."""
    calls: Trace = {}
    running: list[set[str]] = []

    def around(call: Call, run: Callable[[], Any]) -> Any:
        running.append(calls.setdefault(call, set()))
        result = run()
        running.pop()
        return result

    def observe(operator: Any) -> None:
        if running and "empty" not in operator.__name__ and (function := reference_caller()):
            running[0].add(function)

    # Fused dispatch would run the experts without a call that can be seen.
    kernels, limits = intercepted(shard.kernels, around), shard.limits
    kernels = replace(kernels, dispatch=replace(kernels.dispatch, fused=None))
    if isinstance(stage, TokenStage):
        kinds = stage.layer_kinds
        layers = sorted({kinds[each] for each in shard.layers or range(len(kinds))})
        rows = min(limits.max_num_batched_tokens, limits.max_num_seqs) if decoding else limits.max_num_batched_tokens
        length = min(limits.max_model_len, max(_LONGEST, rows + 1))
        model, builder = stage.build(shard.context(kernels, tuple(layers)))
        profile_run(model, builder, replace(limits, max_model_len=length, max_num_batched_tokens=rows), observe)
    elif isinstance(stage, DiffusionStage):
        denoiser, _ = stage.build(shard.context(kernels, (0, 0)))
        profile_call(stage.name, denoiser, stage.dummy_inputs(shard.frames), observe)
    else:
        assert isinstance(stage, BatchStage)
        jobs = [stage.dummy_inputs(shard.frames)] * (limits.max_num_batched_tokens // limits.max_model_len)
        profile_call(stage.name, stage.build(shard.context(kernels, None))[0], jobs, observe)
    return calls


def reference_caller() -> str | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals["__name__"].startswith(_PASSED_OVER):
        frame = frame.f_back
    if frame and (module := frame.f_globals["__name__"]).startswith(_REFERENCE):
        return f"{module.removeprefix(_REFERENCE)}.{frame.f_code.co_name}"
    return None
