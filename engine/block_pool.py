"""A pool of KV cache blocks: reference counts, prefix caching and LRU eviction."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """A block is in use by one or more sequences, idle with a cached prefix in it, or free."""

    def __init__(self, size: int, max_idle: int | None = None) -> None:
        self.size = size
        self._max_idle = size if max_idle is None else max_idle
        self._ref_counts: list[int] = []  # one count per block that has ever been used
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def touched(self) -> int:
        """Blocks that have ever been used. The others have cost no host memory."""
        return len(self._ref_counts)

    @property
    def available(self) -> int:
        return self.size - self.touched + len(self._free) + len(self._idle)

    def __contains__(self, key: bytes) -> bool:
        return key in self._block_of

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def fits(self, count: int, keys: Iterable[bytes]) -> bool:
        """Whether there is room to ``acquire`` these."""
        return count + sum(self._block_of[key] in self._idle for key in keys) <= self.available

    def acquire(self, count: int, keys: Iterable[bytes] = ()) -> list[int]:
        """The cached blocks that hold ``keys``, and then ``count`` new ones."""
        blocks = [self._block_of[key] for key in keys]
        for block in blocks:
            self._idle.pop(block, None)
        blocks += [self._allocate() for _ in range(count)]
        for block in blocks:
            self._ref_counts[block] += 1
        return blocks

    def _allocate(self) -> int:
        if self._free:
            return self._free.pop()
        if self.touched < self.size and len(self._idle) <= self._max_idle:
            self._ref_counts.append(0)
            return self.touched - 1
        block, _ = self._idle.popitem(last=False)
        del self._block_of[self._key_of.pop(block)]
        return block

    def publish(self, block: int, key: bytes) -> None:
        """Add a full block, which will not be written again, to the prefix cache."""
        if key not in self._block_of:
            self._block_of[key], self._key_of[block] = block, key

    def evict_first(self, block: int) -> None:
        """If it is idle, let it be reused before any other that is."""
        if block in self._idle:
            self._idle.move_to_end(block, last=False)

    def release(self, blocks: list[int]) -> None:
        # Last first, so that a prefix is evicted from its end.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block] == 0:
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    self._free.append(block)
