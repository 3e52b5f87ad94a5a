"""A drafter's passes on one rank of the first pipeline stage. Nothing here waits for the device."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from polystage.engine.data_parallel import dummy_layouts
from polystage.engine.graph_runner import GraphRunner, capture_sizes
from polystage.engine.input_batch import PackedStep, PersistentBatch, runs
from polystage.engine.kv_cache import KVCache
from polystage.engine.request import EngineConfig
from polystage.engine.sampler import Sampler
from polystage.models.batch import Batch, TokenModel
from polystage.models.weight_builder import ModelContext
from polystage.platforms.block_table import Ints
from polystage.platforms.transfer import to_device


class DraftRunner:
    """A drafter that is fed holds at each position the target's hidden state there, joined with the next token."""

    def __init__(
        self, target: TokenModel, ctx: ModelContext, limits: EngineConfig, cache: KVCache, persistent: PersistentBatch
    ) -> None:
        assert target.drafter
        self._drafter, self._fed = target.drafter, target.feeds_drafter
        self._ctx, self._limits, self._cache, self._persistent = ctx, limits, cache, persistent
        # For each slot, the states of the rows that it sampled last. The next draft starts from the last one accepted.
        self._ring = 1 + limits.max_draft_tokens
        rows = self._fed * limits.max_num_seqs * self._ring
        self._states = torch.empty(rows, self._drafter.hidden_size, dtype=ctx.dtype, device=ctx.device)
        self._graphs: GraphRunner | None = None

    @property
    def nbytes(self) -> int:
        return self._states.nbytes

    def graphs(self) -> GraphRunner | None:
        """New ones, not yet captured, if any are allowed."""
        # A pass has one row for a sequence, or for a draft model two.
        limits = replace(self._limits, max_draft_tokens=int(not self._fed))
        sizes = capture_sizes(self._drafter, self._ctx, limits) if limits.drafter_graphs else []
        return GraphRunner(self._drafter, self._ctx, limits, self._cache, sizes) if sizes else None

    def record(self) -> str | None:
        """Capture passes as graphs. Returns what went wrong, if anything did."""
        graphs = self.graphs()
        fault = graphs.record() if graphs else None
        self._graphs = None if fault else graphs
        return fault

    def propose(self, step: PackedStep, tokens: Tensor, sampler: Sampler | None) -> Tensor:
        """The step's ``tokens``, with drafts for their placeholders. Only the driver has a ``sampler``."""
        drafts: list[Tensor] = []
        previous, places = None, []
        for number, each in enumerate(step.draft_passes):
            count = len(each.tokens)
            if each.dummy:
                self._forward(each, self._put(each.tokens), self._states.new_zeros(1, self._drafter.hidden_size))
                continue
            if self._fed and not number:
                previous = self._states.index_select(0, self._place(each.slots, each.starts))
            inputs = drafts[-1][:count] if number else self._put(each.tokens)
            previous = self._forward(each, inputs, previous[:count] if self._fed and previous is not None else None)
            if not len(each.sampled):
                continue
            if len(each.sampled) < count:
                previous = previous.index_select(0, self._put(each.sampled))
            places.append(step.first_sampled(each.slots[: len(previous)]) + number)
            logits = self._drafter.logits(previous)
            drawn = sampler.draft(logits, places[-1]) if sampler else tokens.new_empty(len(logits))
            drafts.append(self._ctx.mesh.tensor.broadcast(drawn))
        if not drafts:
            return tokens
        tokens = tokens.index_copy(0, self._put(step.sampled[np.concatenate(places)] + 1), torch.cat(drafts))
        if sampler:
            sampler.inputs = tokens.index_select(0, self._put(step.sampled))
        return tokens

    def feed(self, step: PackedStep, batch: Batch, hidden: Tensor, sampled: Tensor | None) -> None:
        """Give the drafter the target's output for every row of a step, and the tokens that were ``sampled``.

        A row after a rejected draft gets a wrong entry, which the step that has that position again overwrites.
        """
        assert step.next_tokens is not None
        following = np.roll(step.tokens, -1)
        following[step.counts.cumsum() - 1] = step.next_tokens
        tokens, states = self._put(following), self._drafter.condition(hidden)
        if sampled is not None:
            rows = self._put(step.sampled)
            tokens.index_copy_(0, rows, sampled)
            places = self._place(step.slots.repeat(step.samples), runs(step.starts + step.counts, step.samples))
            self._states.index_copy_(0, places, states.index_select(0, rows))
        self._drafter.fill(replace(batch, tokens=tokens, previous=states, embedded=None, selected=None))

    def _forward(self, step: PackedStep, tokens: Tensor, previous: Tensor | None) -> Tensor:
        cache, graphs = self._cache, self._graphs if self._graphs and self._graphs.covers(step) else None
        layouts = dummy_layouts(self._limits) if step.dummy else self._persistent.layouts(step)
        indices = [] if graphs else cache.by_state(cache.indices(layouts))
        positions, slots = self._put(step.positions), self._put(step.slots)
        batch = Batch(tokens, positions, layouts[0], indices, slots, cache.states, previous=previous)
        hidden = self._drafter.embed(batch)
        with self._ctx.mesh.rows.agreed(*step.agreed_rows):
            return graphs(layouts, step.positions, hidden) if graphs else self._drafter.forward(batch, hidden)

    def _place(self, slots: Ints, positions: Ints) -> Tensor:
        return self._put(slots * self._ring + positions % self._ring)

    def _put(self, array: Ints) -> Tensor:
        return to_device(array, self._ctx.device)
