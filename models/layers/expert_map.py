"""From the experts that a router chooses to the slots that hold them. Each rank has a run of a layer's slots."""

import itertools
import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from polystage.models.checkpoint.weights import Weight
from polystage.models.movable_stack import MovableStack
from polystage.models.weight_builder import Parameter, WeightBuilder
from polystage.platforms.block_table import Ints
from polystage.platforms.collectives import Group
from polystage.platforms.reference.activation import SILU, Activation
from polystage.platforms.reference.matrix import Matrix
from polystage.platforms.transfer import copy_to_device

_TABLE_ROWS = 256  # no graph has more. A longer step goes round them again


class ExpertMap:
    """One layer's. Without EPLB, each expert has one slot, of its own number."""

    def __init__(self, builder: WeightBuilder, experts: int) -> None:
        self._builder, self._mesh, self.checkpoint = builder, builder.ctx.mesh, builder.checkpoint
        self._count = builder.ctx.kernels.count
        group = self._mesh.experts
        eplb = self._mesh.eplb if group.size > 1 else None
        self.layer = int([0, *re.findall(r"(?<![^.])\d+(?=\.)", builder.prefix)][-1])  # its number in the checkpoint
        self.experts, self.movable = experts, eplb is not None
        self.slots = experts + (eplb.num_redundant_experts if eplb else 0)
        self.mine = group.share(self.slots)
        self.readable = range(experts) if self.movable else self.mine  # the experts that this rank may come to hold
        self.placement = first_placement(experts, self.slots, group)  # the expert in each slot
        self.stacks: list[MovableStack] = []
        self.counts: Tensor | None = None  # the rows that chose each expert are added to it, once it is given
        self._table: Tensor | None = None  # the slot for each row and expert
        if self.movable:
            self._table = torch.empty(_TABLE_ROWS, experts, dtype=torch.int64, device=builder.ctx.device)
            builder.parameters.append(Parameter(self._table, lambda: self.place(self.placement), self._table.nbytes))
        if group.size > 1:
            builder.expert_maps.append(self)
            builder.uses("count")

    def stack(
        self,
        groups: list[list[Weight]],
        gated: bool = False,
        activation: Activation = SILU,
        biases: Sequence[Weight] = (),
    ) -> Matrix:
        """As ``WeightBuilder.stack``, given the ``readable`` experts. The result has a group for each of ``mine``."""
        if not self.movable:
            return self._builder.stack(groups, gated, activation, biases)
        held = self.placement[self.mine.start : self.mine.stop].tolist()
        self.stacks.append(MovableStack(self._builder, groups, held, gated, activation, biases))
        return self.stacks[-1].matrix

    def place(self, placement: Ints) -> None:
        """Send later steps' rows to these slots. Rows take an expert's copies in turn, and so do attention groups."""
        assert self._table is not None
        copies = np.bincount(placement, minlength=self.experts)
        turns = np.arange(_TABLE_ROWS)[:, None] + self._mesh.data.rank
        copy_to_device(self._table, placement.argsort(kind="stable")[copies.cumsum() - copies + turns % copies])
        self.placement = placement

    def __call__(self, ids: Tensor) -> Tensor:
        """The slots for ``ids`` of [rows, top k], which are all the rows of this attention group."""
        if self.counts is None and self._table is None:
            return ids
        # A card's router may give any ids for a row that has overflowed, and an index out of range would stop the card.
        chosen = (ids if ids.is_cpu else ids.clamp(0, self.experts - 1)).long().contiguous()
        if self.counts is not None:
            self._count(self.counts, chosen.flatten(), self._mesh.rows.flags(chosen))
        if self._table is None:
            return ids
        if len(ids) <= _TABLE_ROWS:
            return torch.gather(self._table.narrow(0, 0, len(ids)), 1, chosen, out=torch.empty_like(chosen))
        firsts = torch.arange(len(ids), device=ids.device) % _TABLE_ROWS * self.experts
        return self._table.view(-1).index_select(0, (chosen + firsts[:, None]).view(-1)).view(ids.shape)


def first_placement(experts: int, slots: int, group: Group) -> Ints:
    """Before any load is known. Every rank gets its share of the redundant slots, and no expert twice."""
    if slots == experts:
        return np.arange(experts)
    placement, others = [], itertools.cycle(range(experts))
    for rank in range(group.size):
        own = group.share(experts, rank=rank)
        spare = len(group.share(slots, rank=rank)) - len(own)
        placement += [*own, *itertools.islice(itertools.filterfalse(own.__contains__, others), spare)]
    return np.array(placement)
