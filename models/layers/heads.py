"""Sharding query heads and KV heads among tensor-parallel ranks."""

from dataclasses import dataclass

from polystage.platforms.collectives import Group


@dataclass(frozen=True)
class GroupedHeads:
    heads: int
    kv_heads: int  # each serves a run of heads

    def splits(self, ranks: int) -> bool:
        """Whether so many ranks can each take whole KV heads, or an equal part of those that one serves."""
        return ranks <= self.kv_heads or (ranks % self.kv_heads == 0 and self.heads % ranks == 0)

    def splits_evenly(self, ranks: int) -> bool:
        return self.splits(ranks) and (ranks > self.kv_heads or self.kv_heads % ranks == 0)

    def share(self, group: Group) -> tuple[range, range]:
        """A rank's query heads and KV heads. KV heads are replicated when there are more ranks than KV heads."""
        per_key = self.heads // self.kv_heads
        if group.size <= self.kv_heads:
            keys = group.share(self.kv_heads)
            return range(keys.start * per_key, keys.stop * per_key), keys
        heads = group.share(self.heads)
        return heads, range(heads.start // per_key, heads.start // per_key + 1)


def channels(heads: range, size: int, offset: int = 0) -> range:
    return range(offset + heads.start * size, offset + heads.stop * size)
