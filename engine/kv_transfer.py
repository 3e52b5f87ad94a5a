"""What moves between two engines' KV caches: which positions, which parts, and from which rank to which.

Positions and heads are counted over the whole model, so neither side knows the other's blocks or memory layout.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from polystage.engine.request import EngineConfig
from polystage.engine.sequence import Sequence

STAGING_BYTES = 512 << 20  # of KV cache on its way, in each rank's host memory


def mismatch(prefill: EngineConfig, decode: EngineConfig) -> str | None:
    """The setting that keeps one engine's cache from serving the other, if there is any."""
    if prefill.kv_cache_dtype != decode.kv_cache_dtype:
        return "kv_cache_dtype"
    windows = [{each.window for each in limits.windows} for limits in (prefill, decode)]
    # The length also chooses the rotary scaling, and which windows are too long to have blocks of their own.
    return "max_model_len" if prefill.max_model_len != decode.max_model_len or windows[0] != windows[1] else None


@dataclass(frozen=True)
class Part:
    """A rank's heads of one tensor of one layer's state. It travels as [entries, heads, *shape]."""

    name: str
    first: int
    stop: int
    shape: tuple[int, ...]
    dtype: str
    itemsize: int
    window: int  # that of its group of the cache, or 0
    ratio: int  # the positions for each entry, or 0 for recurrent state, which is one entry

    @property
    def layer(self) -> str:
        return self.name.rpartition("/")[0]

    @property
    def entry_bytes(self) -> int:
        return (self.stop - self.first) * math.prod(self.shape) * self.itemsize

    def serves(self, other: "Part") -> bool:
        """Whether its heads are like the other's. Any type of float is converted on arrival."""
        typed = self.dtype == other.dtype or ("float" in self.dtype and "float" in other.dtype)
        return typed and (self.shape, self.window, self.ratio) == (other.shape, other.window, other.ratio)


@dataclass(frozen=True)
class Extent:
    """The positions that a transfer covers. It is sent in chunks, each of which is a run of them."""

    firsts: dict[int, int]  # for each group of the cache, by its window
    end: int

    @classmethod
    def of(cls, cached: int, end: int, windows: list[int], block_sizes: tuple[int, int]) -> "Extent":
        """After the ``cached`` positions. Of a window, it has what engines of both block sizes keep at the end."""

        def kept(window: int) -> int:
            return max(max(0, end // size * size - window + 1) // size * size for size in block_sizes)

        return cls({0: cached} | {window: kept(window) for window in windows}, end)

    @property
    def start(self) -> int:
        """There is always a last chunk, for any recurrent state."""
        return min(self.end - 1, *self.firsts.values())

    def entries(self, part: Part, start: int, stop: int) -> range:
        """A chunk's, each as the last position that it stands for."""
        if not part.ratio:
            return range(self.end - 1, stop)
        start = max(start, self.firsts[part.window])
        return range(start + (-start - 1) % part.ratio, stop, part.ratio)


@dataclass(frozen=True)
class Location:
    """Where a sequence's cache is, on every rank of its engine."""

    tables: dict[int, list[int]]  # each group's blocks, by its window
    skipped: dict[int, int]  # how many come before those
    row: int  # of the recurrent state

    @classmethod
    def of(cls, sequence: Sequence, limits: EngineConfig) -> "Location":
        tables = dict(zip(limits.group_windows, sequence.tables, strict=True))
        # Until its first step, a sequence's state is still in the snapshot that it resumes from.
        row = sequence.slot if sequence.restore is None else limits.max_num_seqs + sequence.restore
        blocks = {window: list(table.blocks) for window, table in tables.items()}
        return cls(blocks, {window: table.first for window, table in tables.items()}, row)


class Route(NamedTuple):
    sender: int
    receiver: int


def plan_routes(senders: list[list[Part]], receivers: list[list[Part]]) -> dict[Route, list[Part]]:
    """From each rank's parts, what each sends to each. Raises ValueError if the caches are not of one model.

    A head that several ranks have, as all do a latent, is sent by one of them. They take turns by layer.
    """
    holders: dict[str, list[tuple[int, Part]]] = defaultdict(list)
    for sender, parts in enumerate(senders):
        for part in parts:
            holders[part.name].append((sender, part))
    turns = {layer: turn for turn, layer in enumerate(dict.fromkeys(each[0][1].layer for each in holders.values()))}
    routes: dict[Route, list[Part]] = defaultdict(list)
    for receiver, parts in enumerate(receivers):
        if not parts:  # it must still hear of each chunk
            routes[Route(0, receiver)] = []
        for wanted in parts:
            head = wanted.first
            while head < wanted.stop:
                able = [each for each in holders[wanted.name] if each[1].first <= head < each[1].stop]
                if not able or not able[0][1].serves(wanted):
                    raise ValueError(f"the prefill engine has no {wanted.name} like the decode engine's")
                sender, held = able[turns[wanted.layer] % len(able)]
                routes[Route(sender, receiver)].append(replace(held, first=head, stop=min(held.stop, wanted.stop)))
                head = held.stop
    return dict(routes)
