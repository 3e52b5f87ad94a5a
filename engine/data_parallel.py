"""Data-parallel attention: the groups share their experts, so each takes every step, with or without requests.

One that has nothing to run takes a dummy step of one row. That row has a block in each pool and a recurrent state of
its own, beyond those that the scheduler hands out, so it touches nothing of any request's.
"""

from dataclasses import replace

import numpy as np

from polystage.engine.dp_coordinator import Coordinator, GroupSizes
from polystage.engine.graph_runner import regular
from polystage.engine.input_batch import PackedStep
from polystage.engine.request import EngineConfig
from polystage.models.batch import TokenModel
from polystage.platforms.reference.paged_attention import AttentionMetadata


def allocated(limits: EngineConfig, groups: int) -> EngineConfig:
    """The cache that a rank holds for these limits, in a replica of so many attention groups."""
    if groups == 1:
        return limits
    windows = tuple(replace(each, blocks=each.blocks + 1) for each in limits.windows)
    return replace(limits, blocks=limits.blocks + 1, windows=windows, snapshots=limits.snapshots + 1)


def dummy_step(model: TokenModel, limits: EngineConfig) -> PackedStep:
    def zeros(*shape: int) -> np.ndarray:
        return np.zeros(shape, np.int64)

    slots = zeros(1) + limits.max_num_seqs + limits.snapshots
    step = PackedStep(zeros(1), zeros(model.axes, 1), zeros(1), zeros(1) + 1, slots, zeros(1), [], dummy=True)
    if model.code_width:
        step.codes, step.following = zeros(1, model.code_width), zeros(1, 1 + model.code_width)
    return step


def dummy_layouts(limits: EngineConfig) -> list[AttentionMetadata]:
    """For each group of the KV cache. The dummy row is in no persistent block table."""
    blocks = [limits.blocks, *(each.blocks for each in limits.windows)]
    return [AttentionMetadata(np.zeros(1, np.int64), np.ones(1, np.int64), np.array([[each]])) for each in blocks]


def agree(
    coordinator: Coordinator, step: PackedStep | None, model: TokenModel, limits: EngineConfig, *extra: int
) -> PackedStep | None:
    """This group's step or else a dummy one, with every group's sizes. None if no group has a step.

    Every group must give as many ``extra`` numbers.
    """
    sizes = 0, 0, 0, 0
    if step:
        pairs = int(step.counts @ (step.starts + step.counts))
        sizes = len(step.tokens), pairs, not regular(step, model), step.draft_rows
    table = coordinator.exchange(*sizes, *extra)
    rows, attended, irregular, draft_rows = table.T[: len(sizes)]
    if not rows.any():
        return None
    step = step or dummy_step(model, limits)
    step.groups = GroupSizes(
        rows.clip(1).tolist(), attended.tolist(), bool(irregular.any()), table[:, len(sizes) :], draft_rows.tolist()
    )
    return step
