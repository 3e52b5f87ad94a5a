"""Running steps on one rank's part of a model. It owns the cache's memory."""

import torch
from torch import Tensor

from polystage.engine.packing import Ints, PackedStep
from polystage.engine.request import Limits
from polystage.engine.sampler import Sampler
from polystage.engine.scheduler import UNREAD
from polystage.models.batch import Batch, SlotSpec, TokenModel
from polystage.models.scope import Scope
from polystage.platforms.reference.pages import Layout, Pages


class Runner:
    """Every rank of a replica calls ``start`` for each step, and those of the first part then call ``finish``.

    Neither waits for the device.
    """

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
        self.pipelined = site.mesh.downstream is not None
        # Steps in flight overlap the parts of a pipeline, or else the device with the host.
        self.runs_ahead = limits.steps_in_flight > 1 and not self.pipelined
        self._last = torch.zeros(limits.max_num_seqs, dtype=torch.int64, device=site.device)

    @property
    def cache_bytes(self) -> int:
        return sum(state.nbytes for state in self._states)

    def start(self, step: PackedStep) -> Tensor | None:
        """Run this rank's layers. Returns the rows to sample from, unless they go round a pipeline."""
        mesh, batch = self.site.mesh, self._batch(step)
        hidden = self.model.forward(batch, self.model.embed(batch) if mesh.first else self._receive(len(step.tokens)))
        if mesh.last:
            # A row goes back even if none is sampled. Otherwise a long prompt's chunks would pile up in the pipeline.
            hidden = hidden.index_select(0, self._put(step.sampled)) if len(step.sampled) else hidden[:1]
        if mesh.downstream is None:
            return hidden
        mesh.downstream.send(hidden)
        return None

    def finish(self, step: PackedStep, hidden: Tensor | None, sampler: Sampler | None) -> Tensor | None:
        """Sample. Only rank 0 has a ``sampler``, and the others take its tokens.

        Returns a row for each sampled one: its token, whether its logits were finite, and its codes.
        """
        hidden = self._receive(len(step.sampled) or 1) if hidden is None else hidden
        if not len(step.sampled):
            return None

        def draw(logits: Tensor, column: int) -> Tensor:
            tokens = sampler.draw(logits, column) if sampler else logits.new_empty(len(logits), dtype=torch.int64)
            return self.site.mesh.tensor.broadcast(tokens)

        logits = self.model.logits(hidden)
        finite = sampler.prepare(logits) if sampler else None
        tokens = draw(logits, 0)
        if self.runs_ahead:
            self._last.index_copy_(0, self._put(step.slots.repeat(step.counts)[step.sampled]), tokens)
        codes = [self.model.codes(hidden, tokens, lambda x, n: draw(x, 1 + n))] if self.model.code_width else []
        return None if finite is None else torch.cat([tokens[:, None], finite[:, None].to(tokens.dtype), *codes], 1)

    def _put(self, array: Ints) -> Tensor:
        return torch.from_numpy(array).to(self.site.device, non_blocking=True)

    def _receive(self, rows: int) -> Tensor:
        assert self.site.mesh.upstream is not None
        return self.site.mesh.upstream.receive((rows, self.model.hidden_size), self.site.dtype, self.site.device)

    def _batch(self, step: PackedStep) -> Batch:
        layout, tokens = Layout(step.starts, step.counts, step.tables), self._put(step.tokens)
        if (step.tokens == UNREAD).any():
            tokens = torch.where(tokens == UNREAD, self._last[self._put(step.slots.repeat(step.counts))], tokens)
        index = self.site.kernels.pages.index(layout, self._block_size, self.site.device)
        batch = Batch(tokens, self._put(step.positions), layout, index, self._put(step.slots), self._states)
        if step.embedded_rows is not None:
            batch.embedded = self._put(step.embedded_rows), step.embedded.to(self.site.dtype).to(self.site.device)
        if step.codes is not None:
            batch.codes = self._put(step.codes)
        return batch
