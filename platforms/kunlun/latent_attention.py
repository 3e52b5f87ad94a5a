"""Latent attention and its indexer on Kunlun. Latents have the reference's layout, and the indexer's keys are int8.

Dense attention and the indexer take each row as a sequence of its own. The vendor's operator for dense prompts needs
every head's keys and values, which are never made here.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from polystage.platforms.kunlun import operators
from polystage.platforms.kunlun.graphs import uncaptured
from polystage.platforms.kunlun.metadata import LATENT_BLOCK_SIZE, LONGEST, Index, Indexed, Step
from polystage.platforms.reference.latent_attention import LatentCache, LatentCacheSpec

_RANK, _ROPE, _INDEX_SIZE = 512, 64, 128
_ROWS_AT_ONCE = 256
_LARGEST_CODE = 127


class KunlunLatentCache(Indexed, LatentCache):
    def __init__(
        self, spec: LatentCacheSpec, blocks: int, block_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        taken = dtype in operators.HALVES and block_size % LATENT_BLOCK_SIZE == 0
        self._fused = taken and (spec.rank, spec.rope) == (_RANK, _ROPE)
        self._int8_keys = taken and spec.index_size == _INDEX_SIZE
        super().__init__(replace(spec, index_size=0) if self._int8_keys else spec, blocks, block_size, dtype, device)
        self.spec, slots = spec, blocks * block_size
        self._key_scales = torch.empty(slots * self._int8_keys, dtype=torch.float32, device=device)
        if self._int8_keys:
            self.index_keys = torch.empty(slots, _INDEX_SIZE, dtype=torch.int8, device=device)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._key_scales.nbytes

    def attend(
        self,
        queries: Tensor,
        query_ropes: Tensor,
        latents: Tensor,
        ropes: Tensor,
        index: Index,
        scale: float,
        selected: Tensor | None = None,
    ) -> Tensor:
        inputs = torch.cat([queries, query_ropes], -1), latents, ropes, *([] if selected is None else [selected])
        return uncaptured(partial(self._attend, index, scale), queries.new_empty(queries.shape), *inputs)

    def select(self, queries: Tensor, weights: Tensor, keys: Tensor, index: Index, top_k: int) -> Tensor:
        out = queries.new_empty((len(queries), top_k), dtype=torch.int32)
        if not self._int8_keys:
            return uncaptured(partial(self._select_in_reference, index), out, queries, weights, keys)
        (queries, query_scales), (keys, key_scales) = _rounded(queries), _rounded(keys)
        return uncaptured(partial(self._select, index), out, queries, weights * query_scales, keys, key_scales)

    def _write_keys(self, slots: Tensor, keys: Tensor) -> None:
        if self._int8_keys:
            keys, scales = _rounded(keys)
            self._key_scales.index_copy_(0, slots, scales)
        self.index_keys.index_copy_(0, slots, keys)

    def _read_keys(self, slots: Tensor) -> Tensor:
        """Sixteen bits are enough for ``_write_keys`` to find the same codes again."""
        keys = self.index_keys.index_select(0, slots)
        if not self._int8_keys:
            return keys
        return (keys.float() * self._key_scales.index_select(0, slots)[:, None]).to(self.latents.dtype)

    def _attend(
        self,
        index: Index,
        scale: float,
        out: Tensor,
        queries: Tensor,
        latents: Tensor,
        ropes: Tensor,
        selected: Tensor | None = None,
    ) -> None:
        """``queries`` end in their rotary parts."""
        step = index.step
        if not self._fused or step.longest > LONGEST:
            plain, rotary = queries.split([self.spec.rank, self.spec.rope], -1)
            out.copy_(super().attend(plain, rotary, latents, ropes, step.for_reference, scale, selected))
            return
        cache, stored = self.latents.view(-1, LATENT_BLOCK_SIZE, _RANK + _ROPE), len(step.slots)
        operators.call("concat_and_cache_mla", out, latents[:stored], ropes[:stored], step.long_slots, cache)
        if selected is not None:
            self._attend_to_selected(step, scale, out.zero_(), queries, selected)
            return
        for rows in _runs(len(out)):
            some = queries[rows, None]
            inputs = out[rows, None], some, cache[:, None], None, step.latent_tables[rows], *step.row_contexts.of(rows)
            # It is not a prompt, it is causal, and values have no size of their own.
            operators.call("paged_attention", out, *inputs, False, True, -1, _RANK, _ROPE, scale, q_r=some)

    def _attend_to_selected(self, step: Step, scale: float, out: Tensor, queries: Tensor, positions: Tensor) -> None:
        blocks = step.latent_tables.gather(1, (positions.clamp(min=0) // LATENT_BLOCK_SIZE).long())
        slots = (blocks * LATENT_BLOCK_SIZE + positions % LATENT_BLOCK_SIZE).masked_fill_(positions < 0, -1)[:, None]
        peaks, sums = out.new_zeros((2, *out.shape[:2]), dtype=torch.float32)
        if step.decoding:
            operators.call(
                "fwd_kvcache_mla",
                out,
                q_c=queries[:, None],
                kv_cache=self.latents,
                indices=slots,
                **step.row_contexts.named("kv_lod"),
                max_seq_kv=step.longest,
                softmax_scale=scale,
                out=out[:, None],
                max_logits=peaks[:, None],
                p_sums=sums[:, None],
            )
        else:
            operators.call(
                "sparse_prefill_fwd_opt",
                out,
                q=queries,
                kv=self.latents,
                indices=slots,
                **step.query_starts.named("qlod"),
                **step.context_starts.named("kvlod"),
                sm_scale=scale,
                d_v=_RANK,
                is_causal=True,
                use_xfa_boost=False,
                out=out,
                max_logits=peaks,
                lse=sums,
            )

    def _select_in_reference(self, index: Index, out: Tensor, queries: Tensor, weights: Tensor, keys: Tensor) -> None:
        out.copy_(super().select(queries, weights, keys, index.step.for_reference, out.shape[1]))

    def _select(
        self, index: Index, out: Tensor, queries: Tensor, weights: Tensor, keys: Tensor, key_scales: Tensor
    ) -> None:
        step = index.step
        self.index_keys.index_copy_(0, step.long_slots, keys[: len(step.slots)])
        self._key_scales.index_copy_(0, step.long_slots, key_scales[: len(step.slots)])
        out.fill_(-1)
        for rows in _runs(len(out)):
            tables, contexts = step.latent_tables[rows], step.row_contexts.of(rows)
            scales = self._key_scales.view(-1, LATENT_BLOCK_SIZE).index_select(0, tables.flatten())
            scales = scales.view(len(tables), -1)
            scores = torch.empty_like(scales)
            operators.call(
                "I8_paged_mqa_logits",
                out,
                q=queries[rows, None],
                fused_kv_cache=[self.index_keys.view(-1, LATENT_BLOCK_SIZE, 1, _INDEX_SIZE), scales],
                weights=weights[rows, None],
                context_lens=list(contexts),
                block_table=tables,
                max_context_len=scores.shape[1],
                clean_logits=True,
                out=scores[:, None],
                use_xfa_boost=False,
            )
            # The vendor's topk_per_row writes 2,048 positions, however many it is asked for.
            ends = contexts.xpu[:, None]
            scores.masked_fill_(torch.arange(scores.shape[1], device=out.device) >= ends, -torch.inf)
            best = scores.topk(min(out.shape[1], step.longest)).indices
            out[rows, : best.shape[1]] = best.masked_fill_(best >= ends, -1)


def _runs(rows: int) -> list[slice]:
    return [slice(top, top + _ROWS_AT_ONCE) for top in range(0, rows, _ROWS_AT_ONCE)]


def _rounded(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each run of the last axis in int8, and its scale."""
    codes, maxima = operators.rounded(x.flatten(0, -2))
    return codes.view(x.shape), maxima.view(x.shape[:-1]) / _LARGEST_CODE
