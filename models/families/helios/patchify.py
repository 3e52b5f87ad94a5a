"""Patchifying latents into tokens, their rotary angles, and their shards for sequence parallelism."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from polystage.models.families.helios.geometry import PATCH
from polystage.platforms.collectives import Group


def patchify(latents: Tensor, coarseness: int) -> Tensor:
    """From [channels, time, height, width] to a row for each patch. The last row and column repeat to fill theirs."""
    channels, time, height, width = latents.shape
    side = PATCH * coarseness
    padded = F.pad(latents, (0, -width % side, 0, -height % side), mode="replicate")
    cut = padded.view(channels, time // coarseness, coarseness, -(-height // side), side, -(-width // side), side)
    return cut.permute(1, 3, 5, 0, 2, 4, 6).flatten(3).flatten(0, 2)


def unpatchify(rows: Tensor, shape: Sequence[int]) -> Tensor:
    channels, time, height, width = shape
    cut = rows.view(time, height // PATCH, width // PATCH, PATCH, PATCH, channels)
    return cut.permute(5, 0, 1, 3, 2, 4).reshape(*shape)


def rotary_angles(
    times: Sequence[int], size: Sequence[int], coarseness: int, widths: Sequence[int], theta: float
) -> Tensor:
    """The cosines and sines of each patch, as [rows, 2, pairs]. A coarse one has the means of those that it covers."""
    axes = []
    for places, width in zip((times, *(range(each // PATCH) for each in size)), widths, strict=True):
        filled = [*places, *[places[-1]] * (-len(places) % coarseness)]
        angles = torch.tensor(filled, dtype=torch.float32)[:, None] * (1 / theta ** (torch.arange(0, width, 2) / width))
        axes.append(torch.stack([angles.cos(), angles.sin()], 1).unflatten(0, (-1, coarseness)).mean(1))
    grid = [len(each) for each in axes]
    spread = (axes[0][:, None, None], axes[1][None, :, None], axes[2][None, None])
    return torch.cat([each.expand(*grid, -1, -1) for each in spread], -1).view(math.prod(grid), 2, -1)


class SequenceShards:
    """Each rank of a group holds a shard of each of several runs of rows. The shards need not be equal."""

    def __init__(self, group: Group, runs: Sequence[int]) -> None:
        self._group = group
        self._counts = [sum(len(group.share(run, rank=rank)) for run in runs) for rank in range(group.size)]

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's rows, one rank after another."""
        if self._group.size == 1:
            return x
        padding = x.new_zeros(self._counts[0] - len(x), *x.shape[1:])
        every = self._group.all_gather(torch.cat([x, padding]) if len(padding) else x.contiguous())
        if self._counts[0] == self._counts[-1]:
            return every.flatten(0, 1)
        return torch.cat([rows[:count] for rows, count in zip(every, self._counts, strict=True)])


def share(group: Group, rows: Tensor) -> Tensor:
    mine = group.share(len(rows))
    return rows[mine.start : mine.stop]
