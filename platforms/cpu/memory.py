"""Host memory as the kernels want it: few page faults and few misses in the address translation cache."""

import ctypes
import mmap
import sys

from torch import Tensor

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_MADV_HUGEPAGE = 14
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def in_huge_pages(tensor: Tensor) -> Tensor:
    """Ask for huge pages behind a tensor that has not been written yet. They too are taken only when touched."""
    if _LIBC is not None and not tensor.is_meta:
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        _LIBC.madvise(
            ctypes.c_void_p(start), ctypes.c_size_t(tensor.data_ptr() + tensor.nbytes - start), _MADV_HUGEPAGE
        )
    return tensor


def keep_freed_memory() -> None:
    """Stop the allocator from handing each layer's activations back to the system and faulting them in again."""
    if _LIBC is not None and hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def return_freed_memory() -> None:
    """Hand back to the system what the allocator has kept, after work that will not come again."""
    if _LIBC is not None and hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
