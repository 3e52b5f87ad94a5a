"""Dividing the KV cache's memory among its groups: full attention, each sliding window, and snapshots of state.

One sequence of the full length comes first. Beyond that the groups grow together, since a short sequence needs as many
blocks in a window as elsewhere, until the windows and the snapshots have all that they can use.
"""

from dataclasses import dataclass, replace

from polystage.engine.kv_cache_manager import window_blocks
from polystage.engine.request import EngineConfig, WindowPool
from polystage.placement.memory_estimate import Footprint
from polystage.platforms.cards import GIB

_KEPT_PREFIXES = GIB  # host memory that prefixes nobody is using may keep: in blocks, and again in snapshots
_PREFIX_ENDS = 64  # cached prefixes whose last window or state there is room for, beside the running sequences'
_LEAST_SNAPSHOTS = 2  # one to resume from, and one to take


@dataclass(frozen=True)
class CacheSizing:
    limits: EngineConfig  # all but the cache's sizes
    whole: Footprint  # of all the layers
    snapshots: bool  # whether there is any use for them
    host: bool

    @property
    def least(self) -> int:
        """The blocks of one sequence of the full length."""
        return -(-self.limits.max_model_len // self.limits.block_size)

    def sized(self, blocks: int) -> EngineConfig:
        """The cache that goes with so many blocks of full attention."""
        limits, spare = self.limits, max(0, blocks - self.least)
        windows = (
            WindowPool(window, min(blocks, self._one_sequence(window) + min(spare, self._all_sequences(window))))
            for window, _ in self.whole.paged
            if 0 < window < limits.max_model_len
        )
        return replace(limits, blocks=blocks, windows=tuple(windows), snapshots=self._snapshots(spare))

    def twice(self, blocks: int) -> EngineConfig:
        """One that takes twice the memory of that."""
        limits = self.sized(blocks)
        windows = tuple(replace(each, blocks=2 * each.blocks) for each in limits.windows)
        return replace(limits, blocks=2 * blocks, windows=windows, snapshots=2 * limits.snapshots)

    def final(self, blocks: int) -> EngineConfig:
        """As ``sized``, but for at least one sequence of the full length, and at most as many as may run."""
        limits = self.sized(max(blocks, self.least))
        blocks, windowed = limits.blocks, {each.window for each in limits.windows}
        if windowed and all(window in windowed for window, _ in self.whole.paged):
            # No layer holds its whole context, so those blocks cost nothing, and the windows are the limit.
            counts = (
                (each.blocks - self._one_sequence(each.window)) // self._decoding(each.window)
                for each in limits.windows
            )
            blocks = max(blocks, (1 + min(counts)) * self.least)
        blocks = min(blocks, limits.max_num_seqs * self.least)
        return replace(
            limits,
            blocks=blocks,
            windows=tuple(replace(each, blocks=min(each.blocks, blocks)) for each in limits.windows),
            snapshots=min(limits.snapshots, max(_LEAST_SNAPSHOTS, blocks)),
            max_idle_blocks=_KEPT_PREFIXES // max(1, self.whole.block) if self.host else None,
        )

    def _decoding(self, window: int) -> int:
        return window_blocks(window, 1, self.limits.block_size)

    def _one_sequence(self, window: int) -> int:
        limits = self.limits
        return window_blocks(window, limits.steps_in_flight * limits.max_num_batched_tokens, limits.block_size)

    def _all_sequences(self, window: int) -> int:
        return (self.limits.max_num_seqs + _PREFIX_ENDS * self.limits.prefix_caching) * self._decoding(window)

    def _snapshots(self, spare: int) -> int:
        """They get a third of the memory that is spare."""
        if not self.snapshots:
            return 0
        most = self.limits.max_num_seqs + _PREFIX_ENDS * self.limits.prefix_caching
        most = min(most, _KEPT_PREFIXES // self.whole.slot) if self.host else most
        return max(_LEAST_SNAPSHOTS, min(most, spare * self.whole.block // (2 * self.whole.slot)))
