"""The slot mapping of a batch in the paged KV cache, for the vendors whose operators take it as a tensor."""

import numpy as np
from numpy.typing import NDArray

from polystage.platforms.reference.paged_attention import AttentionMetadata


def rows_of(layout: AttentionMetadata) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each row's sequence, and its position there."""
    starts, counts, _ = layout
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) + (starts + counts - counts.cumsum())[owners]


def slots_of(layout: AttentionMetadata, block_size: int) -> NDArray[np.int64]:
    """For each row, its block times the block size, plus its place in the block."""
    owners, positions = rows_of(layout)
    return layout.tables[owners, positions // block_size] * block_size + positions % block_size
