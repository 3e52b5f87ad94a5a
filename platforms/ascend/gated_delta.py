"""The gated delta rule on Ascend: CANN's recurrent operator for decode, and its chunked one for prefill.

Both compute in bfloat16, on memories of [value heads, value size, key size]. A float32 memory may be rounded for a
long chunk, but to round it for every token would undo it, so that is advanced in plain torch. The convolution always
is: torch_npu has one only for later cards.
"""

import enum
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from polystage.platforms.ascend import rowwise
from polystage.platforms.ascend.operators import extension
from polystage.platforms.ascend.releases import cann
from polystage.platforms.reference.gated_delta import UNIT_EPS, DeltaRule, DeltaShape, DeltaWeights, advance
from polystage.platforms.reference.paged_attention import AttentionMetadata
from polystage.platforms.transfer import to_device

_RECURRENT_HEADS, _RECURRENT_SIZE = 256, 512
_CHUNKED_HEADS, _CHUNKED_SIZE = 64, 128
_LONG_CHUNK = 32  # rows, which is more than a step of draft tokens has
_COPIED_AT_ONCE = 64  # memories


class _Kernel(enum.IntEnum):
    REFERENCE = 0
    RECURRENT = 1
    CHUNKED = 2


class _Part(NamedTuple):
    """Some of a step's sequences, which go through one kernel."""

    kernel: _Kernel
    rows: Tensor | None  # unless it has them all
    slots: Tensor
    fresh: Tensor | None  # those that begin their sequence, if any do
    lengths: Tensor
    index: Any  # the reference's, unless the kernel is the recurrent one


class AscendDeltaRule(DeltaRule):
    def __init__(self, shape: DeltaShape, weights: DeltaWeights) -> None:
        super().__init__(shape, weights)
        heads, size = shape.value_heads, max(shape.key_size, shape.value_size)
        within = heads <= _RECURRENT_HEADS and size <= _RECURRENT_SIZE
        self._narrow = shape.narrow_memory and cann() >= (8, 5) and within
        sized = heads <= _CHUNKED_HEADS and shape.key_size == shape.value_size == _CHUNKED_SIZE
        self._chunks = cann() >= (9, 1) and sized
        # With this gain, an RMS norm gives unit vectors.
        self._unit_gain = weights.norm.new_full((shape.key_size,), shape.key_size**-0.5)

    @property
    def memory_shape(self) -> tuple[int, ...]:
        heads, keys, values = super().memory_shape
        return (heads, values, keys) if self._narrow else (heads, keys, values)

    @property
    def memory_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self._narrow else torch.float32

    def split_memories(self, memories: Tensor) -> list[Tensor]:
        return [memories.mT if self._narrow else memories]

    def join_memories(self, parts: list[Tensor]) -> Tensor:
        return parts[0].mT if self._narrow else parts[0]

    def index(self, layout: AttentionMetadata, slots: Tensor) -> Any:
        counts, parts = layout.counts, []
        kernels = np.full(len(counts), _Kernel.REFERENCE)
        if self._chunks:
            kernels[counts >= (2 if self._narrow else _LONG_CHUNK)] = _Kernel.CHUNKED
        kernels[counts == 1] = _Kernel.RECURRENT
        for kernel in _Kernel:
            chosen = np.flatnonzero(kernels == kernel)
            in_place = kernel == (_Kernel.RECURRENT if self._narrow else _Kernel.REFERENCE)
            step = len(counts) if in_place else _COPIED_AT_ONCE
            parts += [self._part(kernel, layout, slots, chosen[at : at + step]) for at in range(0, len(chosen), step)]
        return parts

    def _part(self, kernel: _Kernel, layout: AttentionMetadata, slots: Tensor, chosen: NDArray[np.int64]) -> _Part:
        device, rows, index = slots.device, None, None
        starts, counts = layout.starts[chosen], layout.counts[chosen]
        if len(chosen) < len(slots):
            rows = to_device(np.flatnonzero(np.isin(np.arange(len(slots)), chosen).repeat(layout.counts)), device)
            slots = slots.index_select(0, to_device(chosen, device))
        if kernel != _Kernel.RECURRENT:
            on_copies = kernel == _Kernel.REFERENCE and self._narrow
            places = torch.arange(len(chosen), device=device) if on_copies else slots
            index = super().index(AttentionMetadata(starts, counts, np.zeros((len(chosen), 0), np.int64)), places)
        fresh = to_device(starts == 0, device) if (starts == 0).any() else None
        return _Part(kernel, rows, slots, fresh, to_device(counts, device, torch.int32), index)

    def __call__(self, x: Tensor, controls: Tensor, tails: Tensor, memories: Tensor, index: Any) -> Tensor:
        if len(index) == 1:
            return self._run(x, controls, tails, memories, index[0])
        out = x.new_empty(len(x), self.shape.widths[2])
        for part in index:
            own = x.index_select(0, part.rows), controls.index_select(0, part.rows)
            out.index_copy_(0, part.rows, self._run(*own, tails, memories, part))
        return out

    def _run(self, x: Tensor, controls: Tensor, tails: Tensor, memories: Tensor, part: _Part) -> Tensor:
        if part.kernel == _Kernel.REFERENCE or (part.kernel == _Kernel.CHUNKED and x.dtype != torch.bfloat16):
            return self._in_reference(x, controls, tails, memories, part)
        inputs, gates = x[:, : self.shape.channels], x[:, self.shape.channels :]
        if part.kernel == _Kernel.RECURRENT:
            out = self._recurrent(self._convolve_row(inputs, tails, part), controls, memories, part)
        else:
            out = self._chunked(self._convolve(inputs, tails, part.index), controls, memories, part)
        normed = rowwise.rms_norm(out.float(), self.weights.norm, self.weights.eps).flatten(1)
        return normed.mul_(F.silu(gates.float())).to(x.dtype)

    def _in_reference(self, x: Tensor, controls: Tensor, tails: Tensor, memories: Tensor, part: _Part) -> Tensor:
        if not self._narrow:
            return super().__call__(x, controls, tails, memories, part.index)
        own_tails = tails.index_select(0, part.slots)
        own_memories = memories.index_select(0, part.slots).mT.contiguous().float()
        out = super().__call__(x, controls, own_tails, own_memories, part.index)
        tails.index_copy_(0, part.slots, own_tails)
        memories.index_copy_(0, part.slots, own_memories.to(memories.dtype).mT)
        return out

    def _convolve_row(self, x: Tensor, tails: Tensor, part: _Part) -> Tensor:
        """With one row for each sequence, a window is its tail and that row."""
        windows = torch.cat([_states(tails, part), x[:, None]], 1)
        tails.index_copy_(0, part.slots, windows[:, 1:])
        return F.silu((windows * self.weights.filters).sum(1), inplace=True)

    def _operands(self, mixed: Tensor, controls: Tensor, dtype: torch.dtype) -> dict[str, Any]:
        """The arguments that the two operators share."""
        shape, weights = self.shape, self.weights
        both, values = mixed.split([2 * shape.widths[0], shape.widths[2]], 1)
        unit = rowwise.rms_norm(both.unflatten(1, (-1, shape.key_size)), self._unit_gain, UNIT_EPS / shape.key_size)
        queries, keys = (each.contiguous() for each in unit.to(dtype).chunk(2, 1))
        strengths, steps = controls.chunk(2, 1)
        return {
            "query": queries,
            "key": keys,
            "value": values.unflatten(1, (-1, shape.value_size)).to(dtype).contiguous(),
            "beta": strengths.to(dtype).sigmoid().contiguous(),
            "g": F.softplus(steps + weights.step_biases).mul_(weights.log_rates.exp()).neg_().contiguous(),
            "scale": shape.key_size**-0.5,
        }

    def _recurrent(self, mixed: Tensor, controls: Tensor, memories: Tensor, part: _Part) -> Tensor:
        operands = self._operands(mixed, controls, memories.dtype)
        if not self._narrow:
            own, served = _states(memories, part), self.shape.value_heads // self.shape.key_heads
            q, k = (operands[name].repeat_interleave(served, 1) for name in ("query", "key"))
            out = advance(own, q * operands["scale"], k, operands["value"], operands["beta"], operands["g"])
            memories.index_copy_(0, part.slots, own)
            return out
        if part.fresh is not None:
            memories.index_copy_(0, part.slots, _states(memories, part))
        if memories.is_meta:
            return torch.empty_like(operands["value"])
        return extension().npu_recurrent_gated_delta_rule(
            **operands, state=memories, actual_seq_lengths=part.lengths, ssm_state_indices=part.slots.int()
        )

    def _chunked(self, mixed: Tensor, controls: Tensor, memories: Tensor, part: _Part) -> Tensor:
        operands, before = self._operands(mixed, controls, torch.bfloat16), _states(memories, part)
        before = before if self._narrow else before.bfloat16().mT.contiguous()
        if memories.is_meta:
            out, after = torch.empty_like(operands["value"]), torch.empty_like(before)
        else:
            out, after = extension().npu_chunk_gated_delta_rule(
                **operands, initial_state=before, actual_seq_lengths=part.lengths
            )
        memories.index_copy_(0, part.slots, after if self._narrow else after.mT.float())
        return out


def _states(table: Tensor, part: _Part) -> Tensor:
    """A copy of the part's tails or memories, with zeros for sequences that begin."""
    own = table.index_select(0, part.slots)
    return own if part.fresh is None else own.masked_fill_(part.fresh.view(-1, *[1] * (own.dim() - 1)), 0)
