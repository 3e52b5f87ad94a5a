"""The roofline of this machine: its bandwidth and compute, and so the least time that a workload could take."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np
import torch

from polystage.models.stage import DecoderStage
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.cpu.jit import threaded
from polystage.platforms.cpu.memory import in_huge_pages
from polystage.platforms.cpu.simd import F32, LANES, fma, pointer, splat, total
from polystage.platforms.reference.matrix import Matrix

_TURNS, _CHAINS = 20_000_000, 6


class Machine(NamedTuple):
    bandwidth: float  # bytes read a second
    compute: float  # float32 operations a second


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


@threaded
def _multiply_and_add(share: int, shares: int, out: int) -> None:
    """In registers alone, with enough independent chains to keep every unit busy."""
    x = splat(pointer(out, F32)[share])
    a, b, c, d, e, f = splat(1), splat(2), splat(3), splat(4), splat(5), splat(6)
    for _ in range(_TURNS):
        a, b, c, d, e, f = fma(x, x, a), fma(x, x, b), fma(x, x, c), fma(x, x, d), fma(x, x, e), fma(x, x, f)
    pointer(out, F32)[share] = total(a + b + c + d + e + f)


def measured() -> Machine:
    """The best of several tries at summing 1 GiB, and at multiply-adds."""
    threads, values = torch.get_num_threads(), in_huge_pages(torch.empty(1 << 28)).fill_(1)
    out = np.zeros(threads, np.float32)
    on_threads = numba.njit(lambda shares, address: _multiply_and_add(shares, address))
    works = values.sum, lambda: on_threads(threads, out.ctypes.data)
    reading, multiplying = (min(seconds(work) for _ in range(30)) for work in works)
    return Machine(values.nbytes / reading, 2 * threads * _TURNS * _CHAINS * LANES / multiplying)


def least_seconds(
    stage: DecoderStage, builder: WeightBuilder, machine: Machine, requests: int, prompt: int, answer: int
) -> float:
    """For the matrices alone: each step takes the longer of reading its weights and multiplying by them."""
    experts = stage.spec.experts
    matrices = [each.value for each in builder.parameters if isinstance(each.value, Matrix)]

    def step(rows: int, sampled: int) -> float:
        read = operations = 0.0
        for each in matrices:
            spec = each.spec
            picks = experts.top_k if experts and spec.routed else 1
            read += each.nbytes * (1 - (1 - picks / spec.groups) ** rows)
            operations += 2 * spec.rows * spec.columns * picks * (sampled if spec.rows == stage.vocab_size else rows)
        return max(read / machine.bandwidth, operations / machine.compute)

    return step(requests * prompt, requests) + (answer - 1) * step(requests, requests)
