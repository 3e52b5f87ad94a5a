"""Keeping Python's cycle collector out of the way of the hundreds of thousands of objects that imports create."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def long_lived() -> Iterator[None]:
    """For start-up work: nothing is collected during it, and what it leaves is never scanned again.

    That takes a fifth off importing torch, and no later collection stalls a step or a stream to look through it.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        defer_full_collections()
        gc.enable()


def defer_full_collections() -> None:
    """A tenth as many. With a thousand requests open each stalls the process for 0.3 s, and frees next to nothing."""
    gc.set_threshold(*gc.get_threshold()[:2], 100)
