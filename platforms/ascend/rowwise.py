"""Norms, rotary positions and expert routing on Ascend.

On the meta device each is its reference, which needs more memory: a plan must hold even if the operator is missing.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from polystage.platforms.ascend.operators import extension
from polystage.platforms.reference import rowwise
from polystage.platforms.reference.rowwise import SOFTMAX, Rotation, Scoring

_ROTARY_CHANNELS = 896  # the operator takes fewer than these
_ROTARY_HEADS = 1000
_MOST_CHOICES = 1024
_MOST_GROUPED = 2048  # experts, with each group padded to a multiple of 32
# The operator takes cosines and sines within one, and a stretched context gives them a gain. Halving them is exact.
_HEADROOM = 2
_WIDENED = WeakTensorKeyDictionary()  # by a step's cosines, so that all its layers share them


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if not _fused(x):
        return rowwise.rms_norm(x, weight, eps)
    return extension().npu_rms_norm(x.to(weight.dtype).contiguous(), weight, epsilon=eps)[0].to(x.dtype)


def add_rms_norm(residual: Tensor, update: Tensor, scale: float, weight: Tensor, eps: float) -> Tensor:
    update = update if scale == 1 else update * scale
    if not (_fused(residual) and residual.dtype == update.dtype == weight.dtype):
        return rms_norm(residual.add_(update), weight, eps)
    normed, _, total = extension().npu_add_rms_norm(residual, update, weight, epsilon=eps)
    residual.copy_(total)
    return normed


def rotate(queries: Tensor, keys: Tensor, rotation: Rotation) -> None:
    channels, heads = 2 * rotation.cos.shape[-1], (queries.shape[1], keys.shape[1])
    if not (0 < channels < _ROTARY_CHANNELS and max(heads) < _ROTARY_HEADS and _fused(queries) and _fused(keys)):
        rowwise.rotate(queries, keys, rotation)
        return
    mode = "interleave" if rotation.interleaved else "half"
    for x in (queries, keys):
        part = x[None, :, :, :channels]
        cos, sin = _widened(rotation, x.dtype)
        torch.mul(extension().npu_rotary_mul(part.contiguous(), cos, sin, rotary_mode=mode), _HEADROOM, out=part)


def _widened(rotation: Rotation, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The cosines and sines with one for each channel, [1, rows, 1, channels]."""

    def widen(each: Tensor) -> Tensor:
        narrow = (each / _HEADROOM).to(dtype)
        return torch.stack([narrow, narrow], -1 if rotation.interleaved else -2).view(1, len(each), 1, -1)

    made, key = _WIDENED.setdefault(rotation.cos, {}), (dtype, rotation.interleaved)
    if key not in made:
        made[key] = widen(rotation.cos), widen(rotation.sin)
    return made[key]


def route(
    logits: Tensor, top_k: int, normalize: bool, bias: Tensor | None, scoring: Scoring = SOFTMAX
) -> tuple[Tensor, Tensor]:
    size = logits.shape[1] // scoring.groups
    within = size > 2 and -(-size // 32) * 32 * scoring.groups <= _MOST_GROUPED
    if scoring.sigmoid and normalize and within and _fused(logits):
        weights, ids, _ = extension().npu_moe_gating_top_k(
            logits.float(),
            top_k,
            bias=bias,
            k_group=scoring.top_groups,
            group_count=scoring.groups,
            group_select_mode=1,  # a group is ranked by its two best
            norm_type=1,  # sigmoid
            routed_scaling_factor=scoring.scale,
        )
        return ids, weights
    if bias is not None or scoring != SOFTMAX or top_k > _MOST_CHOICES or not _fused(logits):
        return rowwise.route(logits, top_k, normalize, bias, scoring)
    weights, ids, _ = extension().npu_moe_gating_top_k_softmax(logits.float().contiguous(), None, k=top_k)
    return ids, weights / weights.sum(-1, keepdim=True) if normalize else weights


def _fused(x: Tensor) -> bool:
    return x.numel() > 0 and not x.is_meta
