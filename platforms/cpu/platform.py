"""A node's processors and memory, as one device that any number of ranks may share."""

import os
from pathlib import Path
from typing import Any

import psutil
import torch

from polystage.platforms.base import Diagnosis, Platform
from polystage.platforms.cards import GIB, Card, Device
from polystage.platforms.collectives import Group
from polystage.platforms.cpu.memory import keep_freed_memory
from polystage.platforms.kernels import Kernels
from polystage.platforms.system import System

CPU = Card("cpu", "cpu", 0, GIB, ("float32",), block_size=32, batch_tokens=512, batch_sequences=64, host=True)


class CpuPlatform(Platform):
    name = "cpu"
    device_type = "cpu"
    resource = None
    mask = None
    backend = "gloo"

    def discover(self) -> list[Device]:
        return [Device(CPU, "0", free_memory())]

    def activate(self, card_id: str) -> torch.device:
        keep_freed_memory()
        return torch.device("cpu")

    def free_memory(self, device: torch.device) -> int:
        return free_memory()

    def used_memory(self, device: torch.device) -> int:
        return psutil.Process().memory_info().rss

    def kernels(self, card: Card) -> Kernels:
        from polystage.platforms.cpu.kernels import KERNELS  # importing Numba takes half a second

        return KERNELS

    def group(self, handle: Any, one_host: bool) -> Group:
        from polystage.platforms.cpu.collectives import OrderedGroup, SharedMemoryGroup

        return SharedMemoryGroup(handle) if one_host else OrderedGroup(handle)

    def diagnose(self, error: BaseException) -> Diagnosis:
        # Torch reports a failed host allocation as a plain RuntimeError.
        return super().diagnose(MemoryError() if "DefaultCPUAllocator" in str(error) else error)

    def versions(self) -> dict[str, str]:
        return {name: version for name in ("numba", "llvmlite") if (version := System().version(name))}


def cores() -> int:
    """Physical cores that this process may use, within its container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = min(allowed, psutil.cpu_count(logical=False) or allowed)
    quota = _cgroup("cpu.max") or _cgroup("cpu/cpu.cfs_quota_us") + _cgroup("cpu/cpu.cfs_period_us")
    return max(1, min(count, quota[0] // quota[1])) if len(quota) == 2 else count


def free_memory() -> int:
    """Bytes that can be taken without swapping, within this container's limit."""
    free = psutil.virtual_memory().available
    for limit, stat, key in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        if found := _cgroup(limit):
            # The usage counters include the page cache, which gives way.
            used = dict(line.split() for line in _cgroup_text(stat).splitlines()).get(key, 0)
            free = min(free, found[0] - int(used))
    return free


def _cgroup_text(name: str) -> str:
    try:
        return Path("/sys/fs/cgroup", name).read_text()
    except OSError:
        return ""


def _cgroup(name: str) -> list[int]:
    """The numbers in a control file. None if it is absent or sets no limit."""
    words = _cgroup_text(name).split()
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []
