"""How one replica's ranks divide a model: the named axes, each rank's coordinates, and the groups along them."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal, NamedTuple

from polystage.platforms.eplb_config import EplbConfig

Axis = Literal["pipeline", "data", "sequence", "tensor"]


class Coordinates(NamedTuple):
    """A rank's place on each axis. Ranks are numbered in this order, so those that talk most are neighbours."""

    pipeline: int = 0
    data: int = 0
    sequence: int = 0
    tensor: int = 0


@dataclass(frozen=True)
class ParallelConfig:
    """Replicas are not an axis: they share nothing, and each has ranks of its own."""

    tensor: int = 1
    pipeline: int = 1
    data: int = 1  # attention groups, each with its own requests and KV cache, which share the experts
    sequence: int = 1
    expert_parallel: bool = False  # experts are held whole, and spread over the data and tensor axes
    eplb: EplbConfig | None = None  # with that: they are moved, and hot ones copied, to even out the ranks' load

    @property
    def world_size(self) -> int:
        return math.prod(self._shape)

    @property
    def expert(self) -> int:
        """The ranks that one layer's experts are spread over."""
        return self.data * self.tensor if self.expert_parallel else 1

    @property
    def redundant_experts(self) -> int:
        return self.eplb.num_redundant_experts if self.eplb else 0

    @property
    def layer_size(self) -> int:
        """The ranks that wait for each other in every layer."""
        return self.world_size // self.pipeline

    def coordinates(self, rank: int) -> Coordinates:
        """A rank of a later replica has those of its counterpart in the first."""
        places: list[int] = []
        for size in reversed(self._shape):
            rank, place = divmod(rank, size)
            places.insert(0, place)
        return Coordinates(*places)

    def groups(self, *axes: Axis) -> list[list[int]]:
        """Each set of ranks that differ only along these axes, in order."""
        found: dict[Coordinates, list[int]] = defaultdict(list)
        for rank, places in enumerate(itertools.product(*map(range, self._shape))):
            found[Coordinates(*places)._replace(**dict.fromkeys(axes, 0))].append(rank)
        return list(found.values())

    def group(self, rank: int, *axes: Axis) -> list[int]:
        """The one of ``groups`` that has this rank."""
        return next(each for each in self.groups(*axes) if rank in each)

    @property
    def _shape(self) -> tuple[int, ...]:
        return tuple(getattr(self, axis) for axis in Coordinates._fields)
