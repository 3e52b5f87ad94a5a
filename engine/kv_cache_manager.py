"""The KV cache's accounting: which blocks and which recurrent states each sequence holds.

Layers are grouped by what they keep, and each group has a pool of its own. Full and latent attention keep a block for
every position, a sliding window only its last blocks, and recurrent layers one state, of which snapshots are taken at
block boundaries. A prefix is cached if every group can resume from its end.

A step in flight may still use what is released here. Steps run in order, so the next holder writes later.
"""

from collections.abc import Callable
from typing import NamedTuple

from polystage.engine.block_pool import BlockPool
from polystage.engine.request import EngineConfig
from polystage.engine.sequence import BlockTable, Sequence


class StateCopies(NamedTuple):
    """What is copied around a sequence's step. Each is a source and a target among the rows of the recurrent state."""

    before: tuple[int, int] | None = None
    after: tuple[int, int] | None = None


NO_COPIES = StateCopies()


def window_blocks(window: int, rows: int, block_size: int) -> int:
    """The most blocks that a sequence holds for a sliding window while so many of its rows are in flight."""
    return -(-(window - 1) // block_size) + -(-(rows + block_size - 1) // block_size)


class _PagedGroup:
    """The layers with one size of window, or with none."""

    def __init__(self, window: int, blocks: int, limits: EngineConfig) -> None:
        self.window, self.pool = window, BlockPool(blocks, limits.max_idle_blocks)
        size = self._block_size = limits.block_size
        self.most = -(-(limits.max_model_len - 1) // size)  # the blocks that one sequence cannot do without
        if window:
            self.most = min(self.most, window_blocks(window, limits.max_num_batched_tokens, size))
        if blocks < self.most:
            raise ValueError("the cache must hold one sequence of the longest length")

    def needed(self, end: int) -> range:
        """The blocks that a sequence needs in order to resume after its first ``end``."""
        first = max(0, end * self._block_size - self.window + 1) if self.window else 0
        return range(first // self._block_size, end)

    def longest_hit(self, key: Callable[[int], bytes], most: int) -> int:
        if not self.window:
            return next((block for block in range(most) if key(block) not in self.pool), most)
        end = most
        for block in reversed(range(most)):
            if block not in self.needed(end):
                break
            if key(block) not in self.pool:
                end = block
        return end

    def slide(self, sequence: Sequence, table: BlockTable, end: int) -> None:
        """Release what is behind the window. Only a checkpoint's blocks compete for a place in the prefix cache."""
        behind = range(table.first, self.needed(end).start)
        released, table.blocks = table.blocks[: len(behind)], table.blocks[len(behind) :]
        table.first += len(behind)
        self.pool.release(released)
        kept = [self.needed(each) for each in sequence.checkpoints]
        for number, block in zip(behind, released, strict=True):
            if not any(number in each for each in kept):
                self.pool.evict_first(block)


class _StateGroup:
    """The recurrent layers. A sequence's own state is in its slot, and the snapshots are in the rows after those."""

    def __init__(self, limits: EngineConfig) -> None:
        self.pool, self._first_row = BlockPool(limits.snapshots), limits.max_num_seqs

    def longest_hit(self, key: Callable[[int], bytes], most: int) -> int:
        return next((end for end in range(most, 0, -1) if key(end - 1) in self.pool), 0)

    def begin(self, sequence: Sequence, drafts: bool, save: bool) -> StateCopies:
        before = after = saved = None
        backup, sequence.restore = sequence.restore, None
        if backup is not None:
            before = self._first_row + backup, sequence.slot
        elif drafts:
            (backup,) = self.pool.acquire(1)
            before = sequence.slot, self._first_row + backup
        if save and self.pool.available:
            (saved,) = self.pool.acquire(1)
            after = sequence.slot, self._first_row + saved
        sequence.snapshots.append((backup, saved))
        return StateCopies(before, after) if before or after else NO_COPIES

    def commit(self, sequence: Sequence, end: int, accepted: bool) -> None:
        backup, saved = sequence.snapshots.popleft()
        if not accepted:
            sequence.restore, backup = backup, None
        elif saved is not None:
            # Apart from its checkpoints, only a sequence's latest snapshot is worth a place.
            if sequence.latest_snapshot and (earlier := self.pool.find(sequence.latest_snapshot)) is not None:
                self.pool.evict_first(earlier)
            self.pool.publish(saved, key := sequence.key(end - 1))
            sequence.latest_snapshot = None if end in sequence.checkpoints else key
        self._release(backup, saved)

    def free(self, sequence: Sequence) -> None:
        self._release(sequence.restore, *(each for step in sequence.snapshots for each in step))
        sequence.restore = None
        sequence.snapshots.clear()

    def _release(self, *snapshots: int | None) -> None:
        self.pool.release([each for each in snapshots if each is not None])


class KVCacheManager:
    """A sequence is admitted, then each of its steps is grown into, begun and committed, and at last it is freed."""

    def __init__(self, limits: EngineConfig, recurrent: bool = False) -> None:
        self._block_size = limits.block_size
        self._paged = [_PagedGroup(0, limits.blocks, limits)]
        self._paged += (_PagedGroup(each.window, each.blocks, limits) for each in limits.windows)
        self._state = _StateGroup(limits) if recurrent else None
        self._caching = limits.prefix_caching and (limits.snapshots > 0 or not recurrent)
        self._slots = list(reversed(range(limits.max_num_seqs)))

    @property
    def pools(self) -> list[BlockPool]:
        """Each paged group's, and then any of snapshots."""
        return [group.pool for group in (*self._paged, self._state) if group]

    @property
    def usage(self) -> float:
        """The share that is in use of the fullest group's blocks."""
        return max(1 - group.pool.available / group.pool.size for group in self._paged)

    @property
    def resumes_anywhere(self) -> bool:
        """Whether part of a transfer is of use. Windows and recurrent state are sent only as they are at its end."""
        return len(self.pools) == 1

    def admit(self, sequence: Sequence) -> int | None:
        """Give it a slot and blocks, starting with its cached prefix. Returns the length of that, or None for no room.

        It gets blocks for all the tokens that it has, or for as many as a window and a step hold.
        """
        if not self._slots:
            return None
        size, length = self._block_size, len(sequence.tokens)
        shared, hit = self._longest_hit(sequence)
        # A transfer is not worth its round trip for the rest of a block. It brings windows and recurrent state whole.
        receives = sequence.receiving and not (hit and length - hit * size <= size)
        hit, resumes = (shared, (length - 1) // size) if receives else (hit, hit)
        wants = []
        for group in self._paged:
            first = group.needed(resumes).start
            keys = [] if receives and group.window else [sequence.key(block) for block in range(first, hit)]
            wants.append((group, first, min(-(-length // size) - first, group.most) - len(keys), keys))
        if not all(group.pool.fits(count, keys) for group, _, count, keys in wants):
            return None
        sequence.tables = [
            BlockTable(group.pool.acquire(count, keys), first, unsent=len(keys) + count)
            for group, first, count, keys in wants
        ]
        if sequence.receiving and not receives:
            sequence.pause = None
        sequence.slot, sequence.full_blocks = self._slots.pop(), hit
        sequence.checkpoints = sorted({hit, shared, (len(sequence.request.prompt) - 1) // size})
        if self._state and hit and not receives:
            (sequence.restore,) = self._state.pool.acquire(0, [sequence.key(hit - 1)])
        return hit * size

    def receive(self, sequence: Sequence, stop: int, firsts: dict[int, int]) -> None:
        """Every rank now has its cache up to ``stop``, from the position that ``firsts`` gives for each window."""
        size, whole = self._block_size, stop == len(sequence.tokens) - 1
        for group, table in zip(self._paged, sequence.tables, strict=True):
            if self._caching and (whole or not group.window):
                first = -(-firsts[group.window] // size) if group.window else sequence.full_blocks
                for block in range(first, stop // size):
                    group.pool.publish(table.blocks[block - table.first], sequence.key(block))
        sequence.full_blocks = max(sequence.full_blocks, stop // size)

    def chunk_end(self, sequence: Sequence, start: int, stop: int) -> int:
        """Where a step over these of its known tokens should end. A snapshot can be taken only at the end of one."""
        if not self._state or not self._caching:
            return stop
        size = self._block_size
        ends = [each * size for each in sequence.checkpoints] + [stop // size * size] * (stop < len(sequence.tokens))
        return min((end for end in ends if start < end < stop), default=stop)

    def draft_room(self, sequence: Sequence, known: int, rows: int) -> int:
        """How many draft tokens may follow ``known`` rows, given that ``rows`` cost about as much as one."""
        free = min(group.pool.available for group in self._paged) * self._block_size
        free += max(0, sequence.capacity - len(sequence.tokens))
        if not self._state:
            return min(rows - 1, free)
        if sequence.restore is None and not self._state.pool.available:
            return 0
        # A rejected draft has all of the step's rows run again, so they count too. Nor may drafts skip a snapshot.
        return min(rows - known, free, -len(sequence.tokens) % self._block_size if self._caching else rows)

    def grow(self, sequence: Sequence, length: int) -> bool:
        """Get blocks for ``length`` positions. False if some group has too few."""
        if length <= sequence.capacity:
            return True
        end = -(-length // self._block_size)
        for group, table in zip(self._paged, sequence.tables, strict=True):
            if (count := end - table.first - len(table.blocks)) > 0:
                if count > group.pool.available:
                    return False
                table.blocks += group.pool.acquire(count)
                table.unsent += count
        sequence.capacity = end * self._block_size
        return True

    def begin(self, sequence: Sequence, stop: int, drafts: bool) -> StateCopies:
        """Note a step that ends at ``stop``."""
        if not self._state:
            return NO_COPIES
        return self._state.begin(sequence, drafts, save=self._caching and stop % self._block_size == 0)

    def commit(self, sequence: Sequence, start: int, stop: int, accepted: int) -> int:
        """Take in its oldest step, whose rows before the position ``accepted`` were right.

        Returns the position that the cache is right up to. Recurrent state can only go back to the step's start.
        """
        if self._state:
            self._state.commit(sequence, stop // self._block_size, accepted == stop)
            accepted = stop if accepted == stop else start
        if (end := accepted // self._block_size) > sequence.full_blocks:
            for group, table in zip(self._paged, sequence.tables, strict=True):
                for block in range(sequence.full_blocks, end) if self._caching else ():
                    group.pool.publish(table.blocks[block - table.first], sequence.key(block))
                if group.window:
                    group.slide(sequence, table, end)
            sequence.full_blocks = end
        return accepted

    def free(self, sequence: Sequence) -> None:
        for group, table in zip(self._paged, sequence.tables, strict=True):
            group.pool.release(table.blocks)
        if self._state:
            self._state.free(sequence)
        self._slots.append(sequence.slot)
        sequence.tables, sequence.capacity = [], 0

    def _longest_hit(self, sequence: Sequence) -> tuple[int, int]:
        """In blocks: the prefix that it shares with earlier sequences, and the part that all groups can resume from."""
        most = sequence.reusable // self._block_size if self._caching else 0
        shared = hit = self._paged[0].longest_hit(sequence.key, most)
        others = [group for group in (*self._paged[1:], self._state) if group]
        while (shorter := min((group.longest_hit(sequence.key, hit) for group in others), default=hit)) < hit:
            hit = shorter
        return shared, hit
