"""Copying a sequence's KV cache out of a rank and into one, in the layout that all platforms share.

Both are queued on the device like a step, so they are ordered with steps, and neither waits for it. They go through
the device's memory a layer and at most a step's rows at a time, which is less than a step takes.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polystage.engine.kv_transfer import Extent, Location, Part
from polystage.engine.model_runner import ModelRunner
from polystage.engine.request import EngineConfig
from polystage.models.state_shard import StateShard
from polystage.platforms.transfer import to_device


class _Layer(NamedTuple):
    state: Any  # pages, or [rows, ...] of recurrent state
    shard: StateShard
    parts: list[Part]


class KVShard:
    def __init__(self, runner: ModelRunner, limits: EngineConfig) -> None:
        self.device, self._read = runner.ctx.device, runner.ctx.kernels.read
        self._block_size, self._rows = limits.block_size, limits.max_num_batched_tokens
        self._layers = list(self._describe(runner))
        self.parts = [part for layer in self._layers for part in layer.parts]

    @torch.inference_mode()
    def export(
        self, names: Container[str], extent: Extent, location: Location, start: int, stop: int
    ) -> dict[str, Callable[[], Tensor]]:
        """For each of the named parts that has entries in this chunk, a function that gives them on the host."""
        slots = self._slot_mapping(location)
        found: dict[str, Callable[[], Tensor]] = {}
        for state, shard, parts in self._layers:
            entries = extent.entries(parts[0], start, stop)
            if not entries or not any(part.name in names for part in parts):
                continue
            if parts[0].ratio:
                values = state.gather(slots(parts[0].window, entries))
            else:
                values = shard.split(state[location.row : location.row + 1].clone())
            found |= {part.name: self._read(each) for part, each in zip(parts, values, strict=True)}
        return found

    @torch.inference_mode()
    def restore(self, values: dict[str, Tensor], extent: Extent, location: Location, start: int, stop: int) -> None:
        """Write a chunk, given on the host all the parts that have entries in it."""
        slots = self._slot_mapping(location)
        for state, shard, parts in self._layers:
            entries = extent.entries(parts[0], start, stop)
            for top in range(0, len(entries), self._rows):
                rows = slice(top, top + self._rows)
                some = [to_device(values[part.name][rows], self.device) for part in parts]
                if parts[0].ratio:
                    state.scatter(slots(parts[0].window, entries[rows]), some)
                else:
                    state[location.row : location.row + 1].copy_(shard.join(some))

    @torch.inference_mode()
    def pad(self, extent: Extent, location: Location) -> None:
        """Zero what a window's blocks have before the extent. Kernels mask that out, but a NaN would get through."""
        slots = self._slot_mapping(location)
        for state, _, parts in self._layers:
            window = parts[0].window
            if window and (before := range(location.skipped[window] * self._block_size, extent.firsts[window])):
                zeros = [empty_part(part, len(before), self.device).zero_() for part in parts]
                state.scatter(slots(window, before), zeros)

    def _slot_mapping(self, location: Location) -> Callable[[int, range], Tensor]:
        """From a group's window and some positions to their slots. Layers share the results."""

        @functools.cache
        def slots(window: int, positions: range) -> Tensor:
            blocks, offsets = np.divmod(np.arange(positions.start, positions.stop, positions.step), self._block_size)
            table = np.array(location.tables[window], np.int64)
            return to_device(table[blocks - location.skipped[window]] * self._block_size + offsets, self.device)

        return slots

    def _describe(self, runner: ModelRunner) -> Iterator[_Layer]:
        """An entry of each state is copied out, which shows its shapes and types."""
        cache, named = runner.cache, Counter[str]()
        slot = torch.zeros(1, dtype=torch.int64, device=self.device)
        for number, (state, shard) in enumerate(zip(cache.states, runner.shards, strict=True)):
            # A whole draft model needs only the tokens, and runs over them on the decode engine.
            if (drafts := number in cache.whole) and not runner.model.feeds_drafter:
                continue
            module = f"drafter {shard.module}" if drafts else shard.module
            named[module] += 1
            recurrent = isinstance(state, Tensor)
            samples = shard.split(state[:1]) if recurrent else state.gather(slot)
            placed = cache.window(number), 0 if recurrent else state.spec.ratio
            parts = []
            for index, (sample, heads) in enumerate(zip(samples, itertools.cycle(shard.heads))):
                assert sample.shape[1] == len(heads)
                typed = tuple(sample.shape[2:]), str(sample.dtype).removeprefix("torch."), sample.element_size()
                parts.append(Part(f"{module}{named[module]}/{index}", heads.start, heads.stop, *typed, *placed))
            yield _Layer(state, shard, parts)


def empty_part(part: Part, entries: int, device: torch.device | str = "cpu") -> Tensor:
    return torch.empty(entries, part.stop - part.first, *part.shape, dtype=getattr(torch, part.dtype), device=device)
