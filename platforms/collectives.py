"""How the ranks of one stage replica combine their work."""

from dataclasses import dataclass, field

from torch import Tensor


class Group:
    """Ranks that split the same layers.

    This base class has no peers to talk to. That is right for a lone rank, and gives a rehearsal the right shapes.
    """

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size

    def share(self, count: int, unit: int = 1, rank: int | None = None) -> range:
        """A rank's run of ``count`` items, cut at multiples of ``unit`` if there are enough. Rank 0's is longest."""
        rank = self.rank if rank is None else rank
        if count < unit * self.size:
            unit = 1
        each, extra = divmod(-(-count // unit), self.size)
        start, stop = (min(count, (each * r + min(r, extra)) * unit) for r in (rank, rank + 1))
        return range(start, stop)

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of every rank's contiguous ``x``, with the same bits on each. May overwrite ``x``."""
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's contiguous ``x``, stacked along a new first axis."""
        return x.expand(self.size, *x.shape).contiguous()


@dataclass(frozen=True)
class Mesh:
    """One rank's place among the others."""

    tensor: Group = field(default_factory=Group)
    whole_experts: bool = False  # the tensor group deals out experts rather than slicing each
    layers: range | None = None  # its part of a pipeline; None is all of them
