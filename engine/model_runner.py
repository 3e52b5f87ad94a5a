"""The model runner: runs steps on one rank's shard of a model, and owns the KV cache's memory."""

from collections import deque

import numpy as np
import torch
from torch import Tensor

from polystage.engine.data_parallel import allocated, dummy_layouts
from polystage.engine.draft_runner import DraftRunner
from polystage.engine.expert_balancer import ExpertBalancer
from polystage.engine.graph_runner import GraphRunner, capture_sizes
from polystage.engine.input_batch import PackedStep, PersistentBatch, SamplingGroup
from polystage.engine.kv_cache import KVCache
from polystage.engine.penalties import TokenCounts
from polystage.engine.request import EngineConfig
from polystage.engine.sampler import Sampler, SamplerOutput
from polystage.engine.scheduler import PLACEHOLDER_TOKEN
from polystage.models.batch import Batch, TokenModel
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.block_table import Ints
from polystage.platforms.collectives import Pipeline
from polystage.platforms.reference.paged_attention import AttentionMetadata
from polystage.platforms.transfer import to_device

_SCORED_AT_ONCE = 32  # rows of a prompt, each of whose logits are as wide as the vocabulary


class ModelRunner:
    """Every rank calls ``start`` for each step, and the ranks of the first pipeline stage then call ``finish``.

    Neither waits for the device.
    """

    def __init__(self, model: TokenModel, builder: WeightBuilder, limits: EngineConfig) -> None:
        self.model = model
        self.ctx = ctx = builder.ctx
        self._limits = limits
        whole = model.drafter.states if model.drafter else ()
        self.cache = KVCache(builder.states, ctx, allocated(limits, ctx.mesh.data.size), whole)
        self.shards = builder.shards  # one for each of the cache's states
        self.pipelined = ctx.mesh.downstream is not None
        self._pipeline = Pipeline(ctx.mesh, model.hidden_size, ctx.dtype, ctx.device)
        # Steps in flight overlap pipeline stages, or else the device with the host, which is async scheduling.
        self.async_scheduling = limits.steps_in_flight > 1 and not self.pipelined
        self._persistent = PersistentBatch(limits, ctx.device)
        self.token_counts = TokenCounts(model.vocab_size, self._persistent.last_tokens)
        self.drafts = DraftRunner(model, ctx, limits, self.cache, self._persistent) if model.drafter else None
        # Codes, and a drafter that is fed, need a step's batch and all of its rows again in order to finish it.
        self._revisits = bool(model.code_width or model.feeds_drafter)
        self._unfinished: deque[Batch] = deque(maxlen=limits.steps_in_flight if self.pipelined else 1)
        self._graphs: GraphRunner | None = None
        self.balancer = ExpertBalancer.of(builder)

    @property
    def persistent_bytes(self) -> int:
        """What it keeps on the device between steps, beside the cache and the graphs."""
        return sum(each.nbytes for each in (self._persistent, self.token_counts, self.drafts, self.balancer) if each)

    def graphs(self) -> GraphRunner | None:
        """New ones, not yet captured, if the platform and the model allow any."""
        sizes = capture_sizes(self.model, self.ctx, self._limits)
        return GraphRunner(self.model, self.ctx, self._limits, self.cache, sizes) if sizes else None

    @torch.inference_mode()
    def record(self) -> list[str]:
        """Capture decode steps as graphs. Every rank calls it, before the first step. Returns notes for the user."""
        graphs = self.graphs()
        if graphs and (fault := graphs.record()):
            return [f"Decode steps could not be recorded as graphs ({fault}), so they run eagerly, which is slower."]
        self._graphs = graphs
        if self.drafts and (fault := self.drafts.record()):
            return [f"Draft passes could not be recorded as graphs ({fault}), so they run eagerly, which is slower."]
        return []

    def start(self, step: PackedStep, sampler: Sampler | None = None) -> Tensor | None:
        """Draft, and run this rank's layers. Returns the rows for ``finish``, unless they go round a pipeline."""
        if self.balancer:
            self.balancer.before_step(step.warm_up)
        graphs = self._graphs if self._graphs and self._graphs.covers(step) else None
        layouts = dummy_layouts(self._limits) if step.dummy else self._persistent.update(step)
        if self._revisits and self.pipelined:  # later steps will have written the tables before this finishes
            layouts = [each._replace(tables=np.asarray(each.tables)) for each in layouts]
        mesh, tokens = self.ctx.mesh, self._put(step.tokens)
        if self.drafts and step.draft_passes:
            tokens = self.drafts.propose(step, tokens, sampler)
        batch = self._batch(step, tokens, layouts, indexed=not graphs or (self._revisits and mesh.first))
        hidden = self.model.embed(batch) if mesh.first else self._pipeline.receive(len(step.tokens))
        self.cache.copy_states(step.copies_before)
        with mesh.rows.agreed(*step.agreed_rows):
            hidden = graphs(layouts, step.positions, hidden) if graphs else self.model.forward(batch, hidden)
        self.cache.copy_states(step.copies_after)
        if self._revisits and mesh.first:
            self._unfinished.append(batch)
        # A pipeline is sent a copy even of a whole step, since the next may overwrite the model's own output.
        if mesh.last and not self._revisits and (self.pipelined or len(step.sampled) < len(step.tokens)):
            # A row goes back even if none is sampled. Otherwise a long prompt's chunks would pile up in the pipeline.
            hidden = hidden.index_select(0, self._put(step.wanted)) if len(step.wanted) else hidden[:1]
        if mesh.downstream is None:
            return hidden
        self._pipeline.send(hidden, len(step.tokens) if self._revisits else len(step.wanted) or 1)
        return None

    def finish(self, step: PackedStep, hidden: Tensor | None, sampler: Sampler | None) -> Tensor | None:
        """Sample. Only the driver has a ``sampler``, and the others take its tokens and codes.

        Returns a row for each sampled one: its token, whether its logits were finite, and its codes or any
        ``Sampler.inputs``.
        """
        hidden = self._pipeline.collect() if hidden is None else hidden
        if self.model.code_width:
            return self._finish_with_codes(step, hidden, sampler)
        if not self._revisits:
            return self._sample(step, hidden, sampler)[1]
        assert self.drafts
        batch, wanted = self._unfinished.popleft(), step.wanted
        rows = hidden.index_select(0, self._put(wanted)) if len(wanted) else hidden[:0]
        tokens, results = self._sample(step, rows, sampler)
        if not step.dummy:
            self.drafts.feed(step, batch, hidden, tokens)
        return results

    def _sample(self, step: PackedStep, hidden: Tensor, sampler: Sampler | None) -> tuple[Tensor | None, Tensor | None]:
        """From the rows that are ``wanted``: the tokens, and what ``finish`` returns."""
        if step.scored is not None:
            for rows in hidden[len(step.sampled) :].split(_SCORED_AT_ONCE):
                logits = self.model.logits(rows)
                if sampler:
                    sampler.logprobs.add_prompt_logits(logits)
            hidden = hidden[: len(step.sampled)]
        if not len(step.sampled):
            return None, None
        tokens, finite = self._choose(step, hidden, sampler)
        if self.async_scheduling:
            self._persistent.last_tokens.index_copy_(0, self._put(step.slots.repeat(step.samples)), tokens)
        if not sampler:
            return tokens, None
        inputs = [] if sampler.inputs is None else [sampler.inputs]
        return tokens, torch.stack([tokens, finite.to(tokens.dtype), *inputs], 1)

    def _finish_with_codes(self, step: PackedStep, hidden: Tensor, sampler: Sampler | None) -> Tensor | None:
        """Such a model sees every row again, sampled or not, since it may keep state about their codes."""
        batch, sampled = self._unfinished.popleft(), self._put(step.sampled)
        tokens, finite = self._choose(step, hidden[sampled], sampler) if len(sampled) else _empty_output(sampled)

        def draw(logits: Tensor, number: int) -> Tensor:
            drawn = sampler.code(logits, number) if sampler else _empty_output(logits)
            finite.logical_and_(drawn.finite)
            return self.ctx.mesh.tensor.broadcast(drawn.values)

        codes = self.model.codes(batch, hidden, sampled, tokens, draw)
        if not sampler or not len(sampled):
            return None
        return torch.cat([tokens[:, None], finite[:, None].to(tokens.dtype), codes], 1)

    def _choose(self, step: PackedStep, hidden: Tensor, sampler: Sampler | None) -> SamplerOutput:
        def among(rows: Tensor, choice: SamplingGroup | None) -> SamplerOutput:
            logits = self.model.logits(rows, choice.spans if choice else ())
            return sampler.choose(logits, choice) if sampler else _empty_output(logits)

        if step.choices is None or len(step.choices) == 1:
            tokens, finite = among(hidden, step.choices[0] if step.choices else None)
        else:
            parts = [among(hidden[self._put(np.array(choice.rows))], choice) for choice in step.choices]
            order = self._put(np.concatenate([choice.rows for choice in step.choices]).argsort())
            tokens, finite = (torch.cat(each)[order] for each in zip(*parts, strict=True))
        return SamplerOutput(self.ctx.mesh.tensor.broadcast(tokens), finite)

    def _put(self, array: Ints) -> Tensor:
        return to_device(array, self.ctx.device)

    def _batch(self, step: PackedStep, tokens: Tensor, layouts: list[AttentionMetadata], indexed: bool) -> Batch:
        cache, slots = self.cache, self._put(step.slots)
        if PLACEHOLDER_TOKEN in step.tokens:
            owners = slots if len(step.slots) == len(step.tokens) else self._put(step.slots.repeat(step.counts))
            last = self._persistent.last_tokens.index_select(0, owners)
            tokens = torch.where(tokens == PLACEHOLDER_TOKEN, last, tokens)
        indices = cache.by_state(cache.indices(layouts)) if indexed else []
        batch = Batch(tokens, self._put(step.positions), layouts[0], indices, slots, cache.states)
        if step.embedded_rows is not None:
            batch.embedded = self._put(step.embedded_rows), to_device(step.embedded, self.ctx.device, self.ctx.dtype)
        if step.codes is not None and step.following is not None:
            batch.codes, batch.following = self._put(step.codes), self._put(step.following)
        return batch


def _empty_output(rows: Tensor) -> SamplerOutput:
    """Buffers for tokens that the driver samples and broadcasts."""
    return SamplerOutput(rows.new_empty(len(rows), dtype=torch.int64), rows.new_empty(len(rows), dtype=torch.bool))
