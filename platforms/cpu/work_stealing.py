"""Work stealing among threads that do not run equally fast.

Each thread has a run of pieces and takes them from its front, so that it reads memory in order. One that finishes
takes from the backs of the others' runs. A run's counter holds how many pieces have gone from either end.
"""

from typing import Any

from llvmlite import ir
from numba.core import types

from polystage.platforms.cpu.jit import routine
from polystage.platforms.cpu.simd import Pointer, primitive

MOST_THREADS = 256
_APART = 8  # a cache line for each counter
COUNTERS = MOST_THREADS * _APART
_BACK = 1 << 32


@primitive
def _fetch_and_add(_: Any, place: Any, amount: Any) -> Any:
    def emit(_: Any, builder: ir.IRBuilder, __: Any, args: Any) -> ir.Value:
        return builder.atomic_rmw("add", *args, "monotonic")

    return types.int64(place, types.int64), emit


@routine
def reset(counters: Pointer, threads: int) -> None:
    for run in range(threads):
        counters[run * _APART] = 0


@routine
def claim(counters: Pointer, pieces: int, runs: int, run: int, own: bool) -> int:
    """A piece of that run which no other call has been given, or -1."""
    begin, end = pieces * run // runs, pieces * (run + 1) // runs
    seen = counters[run * _APART]  # it only grows, and merely reading it does not take its line from the other threads
    if seen // _BACK + seen % _BACK >= end - begin:
        return -1
    back, front = divmod(_fetch_and_add(counters + run * _APART, 1 if own else _BACK), _BACK)
    if front + back >= end - begin:
        return -1
    return begin + front if own else end - 1 - back
