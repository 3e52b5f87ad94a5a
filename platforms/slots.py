"""Where a batch's rows go in a paged cache, for the vendors whose operators take that as a tensor."""

import numpy as np
from numpy.typing import NDArray

from polystage.platforms.reference.pages import Layout


def slots_of(layout: Layout, block_size: int) -> NDArray[np.int64]:
    """For each row, its block times the block size, plus its place in the block."""
    starts, counts, tables = layout
    owners = np.repeat(np.arange(len(counts)), counts)
    positions = np.arange(len(owners)) + (starts + counts - counts.cumsum())[owners]
    return tables[owners, positions // block_size] * block_size + positions % block_size
