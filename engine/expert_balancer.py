"""Counting each expert's rows and, with EPLB, moving experts between the steps of a running model.

The ranks that share a layer's experts all run every step, so a count of steps is the same on each. Every few steps
they add up their counts, and read the sum two steps later, by when the device has it. With the counts goes a flag for
whether each rank is still reading the weights of its next experts. Once none is, all switch one layer, before the same
step. Nothing is stored, so a replica that restarts begins from the first placement.
"""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from polystage.engine.expert_load import ExpertLoad, LoadWindow
from polystage.engine.expert_placement import rank_loads, rebalance
from polystage.models.layers.expert_map import ExpertMap
from polystage.models.movable_stack import HostExpert
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.block_table import Ints
from polystage.platforms.collectives import Group
from polystage.platforms.eplb_config import EplbConfig
from polystage.platforms.errors import PolystageError

PERIOD, _DELAY = 4, 2  # steps from one sum to the next, and from a sum to its reading
_READING, _FAILED = -2, -1  # after the counts: how many ranks are still reading weights, and how many could not
_log = logging.getLogger(__name__)


class _Switch(NamedTuple):
    layer: int  # among this rank's
    placement: Ints
    weights: dict[int, list[HostExpert]]  # for each stack, by the slot of this rank that they go in


class ExpertBalancer:
    def __init__(self, builder: WeightBuilder) -> None:
        self._maps: list[ExpertMap] = builder.expert_maps
        self._ctx, mesh = builder.ctx, builder.ctx.mesh
        self._config = mesh.eplb or EplbConfig()
        # One attention group's first rank sees all rows, and need tell nobody unless experts move.
        self._group = mesh.experts if mesh.eplb or mesh.data.size > 1 else Group()
        self._firsts = [
            np.array([mesh.experts.share(each.slots, rank=rank).start for rank in range(mesh.experts.size)])
            for each in self._maps
        ]
        self._shape = layers, width = len(self._maps), max(each.experts for each in self._maps)
        self._counts = torch.zeros(layers * width + 2, dtype=torch.float32, device=self._ctx.device)
        for number, each in enumerate(self._maps):
            each.counts = self._counts.narrow(0, number * width, each.experts) if mesh.tensor.rank == 0 else None
        self._window = LoadWindow(self._shape, -(-self._config.window_size // PERIOD))
        self._steps = self._moves = self._failures = 0
        self._warming_up = True
        self._sum: Callable[[], Tensor] | None = None  # on its way from the device
        self._next_rebalancing, self._next_log = self._config.step_interval, 0
        self._reader = ThreadPoolExecutor(1, "eplb")
        self._switch: Future[_Switch | None] | None = None  # the next, during a rebalancing
        self._load = self._window.read()[1]  # that it is for
        read_again = {each.checkpoint for each in self._maps if each.movable and not self._counts.is_meta}
        self._files = {each: each.file_stamps() for each in read_again}

    @classmethod
    def of(cls, builder: WeightBuilder) -> "ExpertBalancer | None":
        """None for a rank that has nothing to count, add up or move."""
        mesh = builder.ctx.mesh
        needed = mesh.eplb or mesh.data.size > 1 or mesh.tensor.rank == 0
        return cls(builder) if builder.expert_maps and needed else None

    @property
    def nbytes(self) -> int:
        """What it holds on the device during a step."""
        return 2 * self._counts.nbytes

    @property
    def switch_bytes(self) -> int:
        """What a switch takes on the device, between steps."""
        return max((stack.matrix.rewrite_bytes for each in self._maps for stack in each.stacks), default=0)

    def before_step(self, warm_up: bool) -> None:
        """Unless it rewrites slots, it waits for nothing that the last two steps have queued on the device."""
        if self._counts.is_meta:
            return
        if self._warming_up:  # or capturing graphs, before the first step
            self._counts.zero_()
        self._warming_up = warm_up
        if self._steps % PERIOD == 0:
            self._add_up()
        elif self._steps % PERIOD == _DELAY:
            self._take_sum()
        self._steps += 1

    def report(self) -> ExpertLoad:
        """Any thread may ask."""
        total, recent = self._window.read()
        layers = zip(self._maps, self._firsts, recent, strict=True)
        loads = np.array([rank_loads(load[: each.experts], each.placement, firsts) for each, firsts, load in layers])
        balancedness = float(loads.mean(1).sum() / loads.max(1).sum()) if loads.any() else 1.0
        rows: dict[str, list[int]] = {}
        for number, each in enumerate(self._maps):
            # A drafter's layers come last, and some checkpoints number them afresh.
            drafts = any(other.layer >= each.layer for other in self._maps[:number])
            rows[f"{'draft-' * drafts}{each.layer}"] = total[number, : each.experts].tolist()
        return ExpertLoad(rows, (loads.sum(0) / (loads.sum() or 1)).tolist(), balancedness, self._moves, self._failures)

    def _add_up(self) -> None:
        mine = self._counts.clone()
        self._counts.zero_()
        if self._switch and not self._switch.done():
            mine[_READING].fill_(1)
        elif self._switch and self._switch.exception():
            mine[_FAILED].fill_(1)
        self._sum = self._ctx.kernels.read(self._group.all_reduce(mine))

    def _take_sum(self) -> None:
        assert self._sum
        summed = self._sum().numpy().astype(np.int64)
        self._window.add(summed[:_READING].reshape(self._shape))
        if self._switch is None:
            if self._ctx.mesh.eplb and self._steps >= self._next_rebalancing:
                self._next_rebalancing, self._load = self._steps + self._config.step_interval, self._window.read()[1]
                self._switch = self._reader.submit(self._prepare, 0)
        elif summed[_FAILED] and not summed[_READING]:
            if error := self._switch.exception():
                _log.warning("Experts stay where they are until the next rebalancing: %s", error)
            self._switch, self._failures = None, self._failures + 1
        elif not summed[_READING]:
            switch, self._switch = self._switch.result(), None
            if switch:
                self._apply(switch)
                self._switch = self._reader.submit(self._prepare, switch.layer + 1)
        if self._config.log_balancedness and self._ctx.mesh.experts.rank == 0 and self._steps >= self._next_log:
            self._next_log = self._steps + self._config.log_balancedness_interval
            _log.warning("EPLB step %d: balancedness %.4f", self._steps, self.report().balancedness)

    def _prepare(self, start: int) -> _Switch | None:
        """On the reader's thread: the first layer from ``start`` on that gains by a new placement, if any does."""
        for layer, each in list(enumerate(self._maps))[start:]:
            placement = rebalance(self._load[layer, : each.experts], each.placement, self._firsts[layer])
            if placement is None:
                continue
            moved = (slot for slot in each.mine if placement[slot] != each.placement[slot])
            weights = {
                slot - each.mine.start: [stack.read(int(placement[slot])) for stack in each.stacks] for slot in moved
            }
            if weights and each.checkpoint.file_stamps() != self._files[each.checkpoint]:
                raise PolystageError("The checkpoint's files have changed since they were loaded.")
            return _Switch(layer, placement, weights)
        return None

    def _apply(self, switch: _Switch) -> None:
        """The device does this after the steps before it, which still use the old placement."""
        each = self._maps[switch.layer]
        while switch.weights:
            slot, parts = switch.weights.popitem()
            for stack, part in zip(each.stacks, parts, strict=True):
                stack.write(slot, part)
        self._moves += int((switch.placement != each.placement).sum())
        each.place(switch.placement)
