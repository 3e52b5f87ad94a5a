"""Counting the rows that choose each expert, on the device."""

import torch
from torch import Tensor


def count(counts: Tensor, ids: Tensor, amounts: Tensor) -> None:
    """Add each of ``amounts`` to the count that its id names. All are vectors, of float32 but for the int64 ids."""
    chosen = ids[:, None] == torch.arange(len(counts), device=ids.device)
    counts.add_((chosen * amounts[:, None]).sum(0))


def scatter_count(counts: Tensor, ids: Tensor, amounts: Tensor) -> None:
    """The same in one operator, which a card may lack, or be unable to capture."""
    counts.scatter_add_(0, ids, amounts)
