"""Tracking live and peak tensor memory where there is no allocator: on the meta device and on simulated cards."""

import weakref

from torch import Tensor


class MemoryTracker:
    def __init__(self) -> None:
        self.live = 0
        self.peak = 0
        self._known: set[int] = set()

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor.untyped_storage()) in self._known

    def track(self, tensor: Tensor) -> None:
        """Count a tensor's storage from now until it is freed. Views and repeats cost nothing."""
        storage = tensor.untyped_storage()
        if id(storage) not in self._known:
            self._known.add(id(storage))
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            # Torch keeps a storage's Python object alive for exactly as long as the storage.
            weakref.finalize(storage, self._release, id(storage), storage.nbytes()).atexit = False

    def _release(self, key: int, size: int) -> None:
        self._known.discard(key)
        self.live -= size
