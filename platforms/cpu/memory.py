"""Host memory as the kernels want it: few page faults and few misses in the address translation cache."""

import ctypes
import math
import mmap
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_MADV_HUGEPAGE = 14
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_BLOCK, _LINE = 64 << 20, 64


def in_huge_pages(tensor: Tensor) -> Tensor:
    """Ask for huge pages behind a tensor that has not been written yet. They too are taken only when touched."""
    if _LIBC is not None and not tensor.is_meta:
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        _LIBC.madvise(
            ctypes.c_void_p(start), ctypes.c_size_t(tensor.data_ptr() + tensor.nbytes - start), _MADV_HUGEPAGE
        )
    return tensor


class _Arena:
    """Lays tensors end to end in large blocks, each of which goes when its last tensor does.

    Matrices of a few megabytes would get few huge pages from the allocator, whose own records lie between them.
    """

    def __init__(self) -> None:
        self._block: Callable[[], Any] = lambda: None
        self._used, self._lock = 0, threading.Lock()

    def __call__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if device.type != "cpu" or not 0 < size <= _BLOCK // 4:
            return in_huge_pages(torch.empty(shape, dtype=dtype, device=device))
        with self._lock:
            if (block := self._block()) is None or self._used + size > _BLOCK:
                in_huge_pages(torch.from_numpy(block := np.empty(_BLOCK, np.uint8)))
                self._block, self._used = weakref.ref(block), -block.ctypes.data % _LINE
            start, self._used = self._used, self._used + size + -size % _LINE
        return torch.from_numpy(block[start : start + size]).view(dtype).view(shape)


for_weights = _Arena()


def keep_freed_memory() -> None:
    """Stop the allocator from handing each layer's activations back to the system and faulting them in again."""
    if _LIBC is not None and hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def return_freed_memory() -> None:
    """Hand back to the system what the allocator has kept, after work that will not come again."""
    if _LIBC is not None and hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
