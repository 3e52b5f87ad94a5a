"""Collectives for ranks on the CPU. Both kinds sum in rank order, so a row's bits do not depend on its batch."""

import functools
import mmap
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from llvmlite import ir
from numba.core import cgutils, types
from torch import Tensor

from polystage.platforms.collectives import Group, TorchGroup
from polystage.platforms.cpu.jit import kernel, launch, routine
from polystage.platforms.cpu.simd import F32, I64, Pointer, pointer, primitive

_WORDS = 1 << 18  # a rank's slot; longer tensors go in pieces
_LINE = 16  # counters are this many int64 apart, so that no two share a cache line or its prefetched neighbour


class OrderedGroup(TorchGroup):
    """Between hosts. gloo's own sum takes its terms in an order that depends on an element's place in the tensor."""

    def all_reduce(self, x: Tensor) -> Tensor:
        if self.size == 2:
            return super().all_reduce(x)
        total, *rest = self.all_gather(x)
        x.copy_(total)
        for part in rest:
            x += part
        return x

    def reduce_scatter(self, x: Tensor) -> Tensor:
        ones = [1] * self.size
        return functools.reduce(Tensor.add_, self.all_to_all(x, ones, ones))


class SharedMemoryGroup(Group):
    """On one host, where a call takes microseconds rather than gloo's milliseconds.

    Each rank writes its slot, raises its counter and reads the others' slots once their counters have caught up. Two
    sets of slots take turns: a rank cannot get two calls ahead, so it never overwrites what a peer still reads.
    """

    def __init__(self, handle: Any) -> None:
        super().__init__(dist.get_rank(handle), dist.get_world_size(handle))
        self._gloo = TorchGroup(handle)
        size = self.size * (8 * _LINE + 2 * 4 * _WORDS)
        # The file has a name only until all have opened it, so nothing is left behind if they are killed.
        with tempfile.NamedTemporaryFile(
            prefix="polystage-", dir="/dev/shm" if Path("/dev/shm").is_dir() else None
        ) as own:
            if self.rank == 0:
                own.write(bytes(size))
                own.flush()
            name = torch.tensor(list(own.name.encode().ljust(1024)), dtype=torch.uint8)
            with Path(bytes(self._gloo.broadcast(name).tolist()).decode().rstrip()).open("r+b") as shared:
                self._memory = torch.frombuffer(mmap.mmap(shared.fileno(), size), dtype=torch.uint8)
            dist.barrier(handle)
        self._shape = (self._memory.data_ptr(), self.rank, self.size)

    @property
    def replayable(self) -> bool:
        return True

    def all_reduce(self, x: Tensor) -> Tensor:
        return launch(_exchange, x, x, x.numel(), False, self._shape)

    def all_gather(self, x: Tensor) -> Tensor:
        return launch(_exchange, x.new_empty((self.size, *x.shape)), x, x.nbytes // 4, True, self._shape)

    def broadcast(self, x: Tensor) -> Tensor:
        return self.all_gather(x)[0]

    def reduce_scatter(self, x: Tensor) -> Tensor:
        return self.all_reduce(x)[self.rank]

    def all_to_all(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Only large steps use it, and beside their work gloo's delay is small."""
        return self._gloo.all_to_all(x, sent, received)


@kernel
def _exchange(out: int, x: int, count: int, gather: bool, shape: Any) -> None:
    base, rank, size = shape
    counters, slots = pointer(base, I64), pointer(base + 8 * _LINE * size, F32)
    for start in range(0, count, _WORDS):
        length, turn = min(_WORDS, count - start), counters[rank * _LINE] + 1
        current, result = slots + turn % 2 * size * _WORDS, pointer(out, F32) + start
        _copy(current + rank * _WORDS, pointer(x, F32) + start, length)
        _publish(counters + rank * _LINE, turn)
        for peer in range(size):
            _await(counters + peer * _LINE, turn)
            theirs = current + peer * _WORDS
            if gather or peer == 0:
                _copy(result + peer * count, theirs, length)
            else:
                for at in range(length):
                    result[at] += theirs[at]


@routine
def _copy(to: Pointer, source: Pointer, count: int) -> None:
    for at in range(count):
        to[at] = source[at]


@routine
def _await(counter: Pointer, turn: int) -> None:
    # The peer may need this very core, when ranks outnumber them. One that is far behind is waited for asleep.
    tries = 0
    while _observe(counter) < turn:
        tries += 1
        if tries > 20_000:
            _libc("usleep", 200)
        elif tries > 200:
            _libc("sched_yield", 0)


@primitive
def _publish(_: Any, counter: Any, value: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> Any:
        builder.store_atomic(args[1], args[0], "release", 8)
        return context.get_dummy_value()

    return types.void(counter, types.int64), emit


@primitive
def _observe(_: Any, counter: Any) -> Any:
    return types.int64(counter), lambda _, builder, __, args: builder.load_atomic(args[0], "acquire", 8)


@primitive
def _libc(_: Any, name: Any, argument: Any) -> Any:
    def emit(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> ir.Value:
        signature = ir.FunctionType(ir.IntType(32), [ir.IntType(32)])
        return builder.call(cgutils.get_or_insert_function(builder.module, signature, name.literal_value), [args[1]])

    return types.int32(name, types.int32), emit
