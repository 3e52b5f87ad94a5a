"""Process groups of one replica: tensor-parallel collectives, pipeline links and a rank's mesh."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from polystage.platforms.eplb_config import EplbConfig
from polystage.platforms.forward_rows import ForwardRows
from polystage.platforms.parallel_config import ParallelConfig


class Group:
    """Ranks that split the same layers. Tensors must be contiguous.

    This base class has no peers to talk to. That is right for a lone rank, and gives a profile run the right shapes.
    """

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size

    @property
    def replayable(self) -> bool:
        """Whether a ``Replayer`` would see all that its collectives do."""
        return self.size == 1

    def share(self, count: int, unit: int = 1, rank: int | None = None) -> range:
        """A rank's run of ``count`` items, cut at multiples of ``unit`` if there are enough. Rank 0's is longest."""
        rank = self.rank if rank is None else rank
        if count < unit * self.size:
            unit = 1
        each, extra = divmod(-(-count // unit), self.size)
        start, stop = (min(count, (each * r + min(r, extra)) * unit) for r in (rank, rank + 1))
        return range(start, stop)

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of every rank's ``x``, with the same bits on each. May overwrite ``x``."""
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's ``x``, stacked along a new first axis."""
        return x.expand(self.size, *x.shape).contiguous()

    def broadcast(self, x: Tensor) -> Tensor:
        """Rank 0's ``x``. May overwrite the others'."""
        return x

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """The sum of every rank's ``x[self.rank]``. The first axis has an entry for each rank. May overwrite ``x``."""
        return x[self.rank].clone()

    def all_to_all(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Rank r gets the r-th run of ``sent[r]`` rows. Returns ``received[r]`` rows from each rank r, end to end."""
        return x if self.size == 1 else x.new_empty((sum(received), *x.shape[1:]))

    def probe(self, dtype: torch.dtype, device: torch.device) -> bool:
        """Whether each collective gives the right result. Back ends connect, and fail, only on first use."""
        mine = torch.full((8,), self.rank + 1.0).to(dtype).to(device)
        results = (
            self.all_gather(mine)[:, 0],
            self.broadcast(mine.clone())[:1],
            self.all_reduce(torch.ones_like(mine))[:1],
        )
        return torch.cat(results).cpu().tolist() == [*range(1, self.size + 1), 1, self.size]


class TorchGroup(Group):
    """Over a ``torch.distributed`` process group."""

    def __init__(self, handle: Any) -> None:
        super().__init__(dist.get_rank(handle), dist.get_world_size(handle))
        self._handle = handle
        self._leader = dist.get_global_rank(handle, 0)

    def all_reduce(self, x: Tensor) -> Tensor:
        dist.all_reduce(x, group=self._handle)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty((self.size, *x.shape))
        dist.all_gather(list(gathered.unbind()), x, group=self._handle)
        return gathered

    def broadcast(self, x: Tensor) -> Tensor:
        dist.broadcast(x, self._leader, group=self._handle)
        return x

    def reduce_scatter(self, x: Tensor) -> Tensor:
        mine = x.new_empty(x.shape[1:])
        dist.reduce_scatter_tensor(mine, x.flatten(0, 1), group=self._handle)
        return mine

    def all_to_all(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        arrived = x.new_empty((sum(received), *x.shape[1:]))
        dist.all_to_all_single(arrived, x, list(received), list(sent), group=self._handle)
        return arrived


class Link:
    """Carries tensors one way between two stages of a pipeline.

    It broadcasts in a process group of its own, because not every back end has point-to-point sends. The vendors'
    libraries allow no call on one group while another's is pending, so a rank's later work waits for each send.
    """

    def __init__(self, handle: Any, sender: int) -> None:
        self._handle = handle
        self._sender = sender

    def send(self, x: Tensor) -> None:
        dist.broadcast(x, self._sender, group=self._handle)

    def receive(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        x = torch.empty(shape, dtype=dtype, device=device)
        dist.broadcast(x, self._sender, group=self._handle)
        return x


class BufferedLink(Link):
    """For gloo, whose groups are independent. A send returns without waiting for the receiver."""

    def __init__(self, handle: Any, sender: int) -> None:
        super().__init__(handle, sender)
        self._sending: deque[tuple[Any, Tensor]] = deque()

    def send(self, x: Tensor) -> None:
        while self._sending and self._sending[0][0].is_completed():
            self._sending.popleft()[0].wait()
        self._sending.append((dist.broadcast(x, self._sender, group=self._handle, async_op=True), x))


@dataclass(frozen=True)
class Mesh:
    """One rank's place among the others.

    A pipeline is a ring. Its first stage holds the embedding and the LM head, and the last sends its output back there.
    """

    tensor: Group = field(default_factory=Group)
    layers: Sequence[int] | None = None  # its part of a pipeline; None is all of them
    first: bool = True
    last: bool = True
    upstream: Link | None = None
    downstream: Link | None = None
    sequence: Group = field(default_factory=Group)  # ranks with the same weights, each of which takes some tokens
    capacity: int | None = None  # steps that the stages after the first can hold; None if the links buffer any number
    data: Group = field(default_factory=Group)  # its counterparts in the other attention groups
    experts: Group = field(default_factory=Group)  # the ranks that a layer's whole experts are spread over
    eplb: EplbConfig | None = None
    rows: ForwardRows = field(default_factory=ForwardRows, compare=False)

    @property
    def replayable(self) -> bool:
        """Whether a ``Replayer`` may repeat a pass. It cannot know what other attention groups will send."""
        return self.tensor.replayable and self.data.size == 1

    @classmethod
    def unconnected(
        cls, parallel: ParallelConfig, rank: int = 0, layers: Sequence[int] | None = None, first: bool = True
    ) -> "Mesh":
        """A rank's place without its peers, which gives a profile run the right shapes."""
        at = parallel.coordinates(rank)
        return cls(
            Group(at.tensor, parallel.tensor),
            layers,
            first,
            sequence=Group(at.sequence, parallel.sequence),
            data=Group(at.data, parallel.data),
            experts=Group(rank % parallel.expert, parallel.expert),
            eplb=parallel.eplb,
        )


class Pipeline:
    """One rank's use of its links, in an order that all ranks agree on.

    Once every later stage holds a step, none can take another until the last has sent its own back. So the first stage
    then receives the oldest step before it sends the newest. It has computed that by then, so all stages still overlap.
    """

    def __init__(self, mesh: Mesh, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self._mesh, self._width, self._dtype, self._device = mesh, width, dtype, device
        self._expected: deque[int] = deque()  # the rows that will come back of each step in the later stages
        self._returned: deque[Tensor] = deque()

    def send(self, hidden: Tensor, returning: int) -> None:
        """Pass a step on. The last stage sends ``returning`` rows of it back to the first."""
        assert self._mesh.downstream is not None
        if self._mesh.first:
            if len(self._expected) == self._mesh.capacity:
                self._returned.append(self.receive(self._expected.popleft()))
            self._expected.append(returning)
        self._mesh.downstream.send(hidden)

    def receive(self, rows: int) -> Tensor:
        """The previous stage's output."""
        assert self._mesh.upstream is not None
        return self._mesh.upstream.receive((rows, self._width), self._dtype, self._device)

    def collect(self) -> Tensor:
        """On the first stage, what the last made of the oldest step that has not been collected."""
        return self._returned.popleft() if self._returned else self.receive(self._expected.popleft())
