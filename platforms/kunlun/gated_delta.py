"""The gated delta rule on the P800: a recurrent operator for decodes, and flash-linear-attention's chunked form.

Some of the chunked form's operators take only float16, so everything is computed in that, as on the vendor's server.
Memories stay in float32 between steps, and are [value heads, value size, key size].
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polystage.platforms.kunlun import operators
from polystage.platforms.kunlun.metadata import Lengths
from polystage.platforms.reference.gated_delta import UNIT_EPS, DeltaRule
from polystage.platforms.reference.paged_attention import AttentionMetadata
from polystage.platforms.transfer import to_device

_SIZES = 128, 128, 4  # of keys, values and the convolution. They are Qwen's, the only ones that the vendor runs
_CHUNK = 64
_PREFILLS_AT_ONCE = 32  # each has its memory copied a few times


class _Chunks(NamedTuple):
    indices: Tensor  # [chunks, 2]: each one's sequence, and its number within that
    offsets: Tensor  # [sequences + 1]: of each sequence's first
    fresh: Tensor | None  # [sequences]: those that start at 0, if any do
    ones: Lengths  # [sequences]


class _Group(NamedTuple):
    """Sequences that are computed together: decodes, or else prefills, which have ``chunks``."""

    rows: Tensor | None  # theirs among the step's, if not all
    slots: Tensor  # [sequences]
    narrow_slots: Tensor  # the same in int32
    numbers: Lengths  # [sequences]: counting from 0
    edges: Lengths  # [sequences + 1]: of each sequence's rows
    chunks: _Chunks | None


@dataclass
class _Index:
    """Only a call shows the type, and with it which form is needed."""

    layout: AttentionMetadata
    slots: Tensor
    for_reference: Callable[[], Any]

    @functools.cached_property
    def groups(self) -> list[_Group]:
        decoding = (self.layout.counts == 1) & (self.layout.starts > 0)
        decodes, prefills = np.flatnonzero(decoding), np.flatnonzero(~decoding)
        groups = [self._group(decodes, chunked=False)] if len(decodes) else []
        return groups + [self._group(each, chunked=True) for each in _runs(prefills)]

    def _group(self, members: NDArray[np.int64], chunked: bool) -> _Group:
        device, counts, rows, slots = self.slots.device, self.layout.counts[members], None, self.slots
        mirrored = functools.partial(Lengths.on, device)
        if len(members) < len(slots):
            owners = np.repeat(np.arange(len(slots)), self.layout.counts)
            rows = to_device(np.flatnonzero(np.isin(owners, members)), device)
            slots = slots.index_select(0, to_device(members, device))
        numbers, chunks = np.arange(len(members)), None
        if chunked:
            offsets, fresh = np.append(0, (-(-counts // _CHUNK)).cumsum()), self.layout.starts[members] == 0
            owners = np.repeat(numbers, np.diff(offsets))
            indices = np.stack([owners, np.arange(len(owners)) - offsets[owners]], 1)
            chunks = _Chunks(
                mirrored(indices).xpu,
                mirrored(offsets).xpu,
                to_device(fresh, device) if fresh.any() else None,
                mirrored(np.ones_like(numbers)),
            )
        return _Group(rows, slots, slots.int(), mirrored(numbers), mirrored(np.append(0, counts.cumsum())), chunks)


def _runs(sequences: NDArray[np.int64]) -> Iterator[NDArray[np.int64]]:
    return (sequences[start : start + _PREFILLS_AT_ONCE] for start in range(0, len(sequences), _PREFILLS_AT_ONCE))


class KunlunDeltaRule(DeltaRule):
    @property
    def _sized(self) -> bool:
        """Whether the operators take these sizes. Memories then have their layout, whatever the type."""
        return (self.shape.key_size, self.shape.value_size, self.shape.taps) == _SIZES

    def split_memories(self, memories: Tensor) -> list[Tensor]:
        return [memories.mT if self._sized else memories]

    def join_memories(self, parts: list[Tensor]) -> Tensor:
        return parts[0].mT if self._sized else parts[0]

    def index(self, layout: AttentionMetadata, slots: Tensor) -> _Index:
        return _Index(layout, slots, functools.cache(functools.partial(super().index, layout, slots)))

    def __call__(self, x: Tensor, controls: Tensor, tails: Tensor, memories: Tensor, index: _Index) -> Tensor:
        shape = self.shape
        if not self._sized or x.dtype not in operators.HALVES:
            return super().__call__(x, controls, tails, self.split_memories(memories)[0], index.for_reference())
        if len(index.groups) == 1:
            return self._advance(x, controls, tails, memories, index.groups[0])
        out = x.new_empty(len(x), shape.widths[2])
        for group in index.groups:
            assert group.rows is not None
            inputs = x.index_select(0, group.rows), controls.index_select(0, group.rows)
            out.index_copy_(0, group.rows, self._advance(*inputs, tails, memories, group))
        return out

    @functools.cached_property
    def _narrow_weights(self) -> tuple[Tensor, Tensor]:
        """The [channels, taps] filters and the norm's weight. They are loaded only after this object is made."""
        return _half(self.weights.filters.T), _half(self.weights.norm)

    def _advance(self, x: Tensor, controls: Tensor, tails: Tensor, memories: Tensor, group: _Group) -> Tensor:
        shape, weights, rows = self.shape, self.weights, len(x)
        mixed = self._convolution(_half(x[:, : shape.channels]), tails, group)
        q, k, v = (each.contiguous().view(1, rows, -1, shape.key_size) for each in mixed.split(shape.widths, 1))
        strengths, steps = map(_half, controls.chunk(2, 1))
        given = weights.log_rates, steps, weights.step_biases
        g = operators.call("fused_gdn_gating", x, *given, meta=lambda: torch.empty_like(steps, dtype=torch.float32))
        inputs = q, k, v, g.view(1, rows, -1), strengths.sigmoid_()[None], memories
        read = _chunked(*inputs, group, group.chunks) if group.chunks else _recurrent(*inputs, group)

        read, gates = read.view(-1, shape.value_size), _half(x[:, shape.channels :]).view(-1, shape.value_size)
        out = torch.empty_like(read)
        operators.call("rms_norm_gated", x, read, out, gates, self._narrow_weights[1], weights.eps, None, True, True)
        return out.view(rows, -1).to(x.dtype)

    def _convolution(self, x: Tensor, tails: Tensor, group: _Group) -> Tensor:
        """The operators want slots on the host too, where they are not known. So they get the tails gathered."""
        filters, kept, (rows, channels) = self._narrow_weights[0], tails.index_select(0, group.slots).half(), x.shape
        if group.chunks:
            if group.chunks.fresh is not None:
                kept.masked_fill_(group.chunks.fresh[:, None, None], 0)
            out = torch.empty_like(x)
            operators.call(
                "causal_conv1d_fn",
                x,
                *(x, out, channels, rows, filters, self.shape.taps),
                *(kept, len(kept), kept.shape[1], *group.edges, len(kept), None),
                cache_indices_cpu=group.numbers.cpu,
                cache_indices_xpu=group.numbers.xpu,
                has_initial_state_cpu=group.chunks.ones.cpu,
                has_initial_state_xpu=group.chunks.ones.xpu,
                act="SWISH",
                state_seq_stride=kept.stride(0),
            )
        else:
            out = _convolve_one_row(x[:, None], filters, kept, group.numbers)[:, 0]
        tails.index_copy_(0, group.slots, kept.to(tails.dtype))
        return out


def _half(x: Tensor) -> Tensor:
    """A contiguous copy in float16."""
    return x.new_empty(x.shape, dtype=torch.float16).copy_(x)


def _convolve_one_row(x: Tensor, filters: Tensor, tails: Tensor, numbers: Lengths) -> Tensor:
    out, name = torch.empty_like(x), "causal_conv1d_update"
    given: dict[str, Any] = {"conv_state_indices_cpu": numbers.cpu, "conv_state_indices_xpu": numbers.xpu}
    try:
        operators.call(
            name,
            x,
            x,
            filters,
            out,
            tails,
            None,
            None,
            **given,
            act="SWISH",
            state_seq_stride=tails.stride(0),
            is_ncw=False,
        )
    except TypeError:  # in releases after 0.1.58 it works in place
        given = {"bias": None, "silu_activation": True, "cache_seqlens": None, "is_ncw": False, "pad_slot_id": -1}
        operators.call(name, x, x, tails, filters, conv_state_indices=numbers.xpu, **given)
        return x
    return out


def _recurrent(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, memories: Tensor, group: _Group) -> Tensor:
    out: Tensor = operators.call(
        "fused_recurrent_gated_delta_rule_fwdv2",
        q,
        *(q, k, v, g.float(), beta, k.shape[-1] ** -0.5, memories),
        inplace_final_state=True,
        cu_seqlens=group.edges.xpu,
        h0_indices=group.narrow_slots,
        num_accepted_tokens=None,
        use_qk_l2norm_in_kernel=True,
        is_h0_transposed=True,
        meta=lambda: (torch.empty_like(v), memories),
    )[0]
    return out


def _chunked(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, memories: Tensor, group: _Group, chunks: _Chunks
) -> Tensor:
    """The names are those of the operators' arguments."""
    h0 = _half(memories.index_select(0, group.slots).mT)
    if chunks.fresh is not None:
        h0.masked_fill_(chunks.fresh[:, None, None, None], 0)
    q, k, launch = _unit(q), _unit(k), operators.xspeedgate
    cut: dict[str, Any] = {"cu_seqlens": group.edges.xpu, "chunk_indices": chunks.indices, "chunk_size": _CHUNK}

    def like_v() -> Tensor:
        return torch.empty_like(v)

    def states() -> tuple[Tensor, ...]:
        return v.new_empty(len(chunks.indices), *h0.shape[1:]), like_v(), h0.float()

    sums = launch("chunk_local_cumsum", q, g, reverse=False, head_first=False, **cut, meta=g.clone)
    a = launch("chunk_scaled_dot_kkt_fwd", q, k, beta, sums, *cut.values(), meta=lambda: g.new_empty(*g.shape, _CHUNK))
    launch("solve_tril_ns", q, a, *cut.values())
    w, u = launch(
        "recompute_w_u_fwd", q, k=k, v=v, beta=beta, A=a, g_cumsum=sums, **cut, meta=lambda: (like_v(), like_v())
    )
    given = k, u, w, sums, h0, group.edges.xpu, chunks.indices, chunks.offsets, _CHUNK, True, True
    h, corrections, final = launch("chunk_gated_delta_rule_fwd_h", q, *given, meta=states)
    memories.index_copy_(0, group.slots, final.mT.contiguous().float())
    out: Tensor = launch(
        "chunk_fwd_o", q, q=q, k=k, v=corrections, h=h, g=sums, scale=k.shape[-1] ** -0.5, **cut, meta=like_v
    )
    return out.half()


def _unit(x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    operators.call("l2norm", x, x, out, UNIT_EPS)
    return out
