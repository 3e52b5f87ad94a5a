"""Running steps on one rank's part of a model. It owns the cache's memory."""

import torch
from torch import Tensor

from polystage.engine.packing import Ints, PackedStep
from polystage.engine.request import Limits
from polystage.engine.scheduler import UNREAD
from polystage.models.batch import Batch, SlotSpec, TokenModel
from polystage.models.scope import Scope
from polystage.platforms.reference.pages import Layout, Pages


class Runner:
    def __init__(self, model: TokenModel, scope: Scope, limits: Limits) -> None:
        self.model = model
        self.site = site = scope.site
        self._block_size = limits.block_size
        self._states: list[Tensor | Pages] = [
            torch.empty(limits.max_num_seqs, *spec.shape, dtype=spec.dtype, device=site.device)
            if isinstance(spec, SlotSpec)
            else site.kernels.pages(spec, limits.blocks, limits.block_size, site.dtype, site.device)
            for spec in scope.states
        ]
        self.has_slots = any(isinstance(spec, SlotSpec) for spec in scope.states)
        self._last = torch.zeros(limits.max_num_seqs, dtype=torch.int64, device=site.device)

    @property
    def cache_bytes(self) -> int:
        return sum(state.nbytes for state in self._states)

    def put(self, array: Ints) -> Tensor:
        return torch.from_numpy(array).to(self.site.device, non_blocking=True)

    def forward(self, step: PackedStep, hidden: Tensor | None = None) -> Tensor:
        """The output of this rank's layers for every row. ``hidden`` is that of the ranks before it, if any."""
        batch = self._batch(step)
        return self.model.forward(batch, self.model.embed(batch) if hidden is None else hidden)

    def remember(self, slots: Ints, tokens: Tensor) -> None:
        """Keep sampled tokens on the device, for a next step that is scheduled before they are read."""
        self._last.index_copy_(0, self.put(slots), tokens)

    def _batch(self, step: PackedStep) -> Batch:
        layout, tokens = Layout(step.starts, step.counts, step.tables), self.put(step.tokens)
        if (step.tokens == UNREAD).any():
            tokens = torch.where(tokens == UNREAD, self._last[self.put(step.slots.repeat(step.counts))], tokens)
        index = self.site.kernels.pages.index(layout, self._block_size, self.site.device)
        batch = Batch(tokens, self.put(step.positions), layout, index, self.put(step.slots), self._states)
        if step.embedded_rows is not None:
            batch.embedded = self.put(step.embedded_rows), step.embedded.to(self.site.dtype).to(self.site.device)
        if step.codes is not None:
            batch.codes = self.put(step.codes)
        return batch
