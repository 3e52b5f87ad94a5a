"""The speed of this machine's cores and memory. It is measured in about a second, and kept for a day."""

import contextlib
import functools
import json
import os
import platform
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from polystage.platforms.cards import CardSpeed
from polystage.platforms.cpu.platform import cores, free_memory
from polystage.platforms.folders import cache_folder

_FORMAT = 1
_NETWORK_GB_S = 1.0  # assumed
_KEPT_SECONDS = 86_400
_READ_BYTES, _SIDE = 1 << 29, 1024
# Seconds. A virtual machine's bandwidth can stay a quarter lower for the first moments of a load.
_READING, _MULTIPLYING = 1.2, 0.1


class HostSpeed(NamedTuple):
    """Of all its cores, as numpy's BLAS reaches them. Our own kernels might have to be compiled first."""

    memory_gb_s: float
    tflops: float

    def for_rank(self, threads: int, ranks: int) -> CardSpeed:
        """For one of so many ranks, which talk through memory."""
        share = min(threads / cores(), 1 / ranks)
        memory, tflops = share * self.memory_gb_s, share * self.tflops
        return CardSpeed(
            memory, tflops, tflops, memory / 2, _NETWORK_GB_S, memory_efficiency=0.85, matmul_efficiency=0.9
        )


@functools.cache
def host_speed() -> HostSpeed:
    path, key = cache_folder() / "host-speed.json", [_FORMAT, platform.node(), cores()]
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        kept = json.loads(path.read_text())
        speed = HostSpeed(*map(float, kept["speed"]))
        if kept["key"] == key and abs(time.time() - path.stat().st_mtime) < _KEPT_SECONDS and min(speed) > 0:
            return speed
    speed = measure_host()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        written = path.with_suffix(f".{os.getpid()}")
        written.write_text(json.dumps({"key": key, "speed": speed}))
        written.replace(path)
    return speed


def measure_host() -> HostSpeed:
    rows = max(_SIDE, min(_READ_BYTES, free_memory() // 8) // (4 * _SIDE))
    tall = np.ones((rows, _SIDE), np.float32)
    square, other = tall[:_SIDE], tall[-_SIDE:].copy()
    reading, multiplying = _least(lambda: tall @ other[0], _READING), _least(lambda: square @ other, _MULTIPLYING)
    return HostSpeed(tall.nbytes / reading / 1e9, 2 * _SIDE**3 / multiplying / 1e12)


def _least(work: Callable[[], object], seconds: float) -> float:
    """The shortest time that it takes, in as many tries as begin within so long."""
    times = [time.perf_counter()]
    while times[-1] < times[0] + seconds:
        work()
        times.append(time.perf_counter())
    return float(np.diff(times).min())
