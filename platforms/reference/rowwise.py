"""Operations that treat each row by itself: norms, gates, rotary positions and expert routing."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rotation(NamedTuple):
    """One angle per row and pair of channels. Channels beyond the pairs are not rotated."""

    cos: Tensor  # [rows, pairs], float32
    sin: Tensor
    interleaved: bool  # a pair is channels (2i, 2i + 1) rather than (i, i + pairs)


class Scoring(NamedTuple):
    """How a router scores its experts. The default is a softmax, and a choice among them all."""

    sigmoid: bool = False
    groups: int = 1  # equal runs of experts, each ranked by the sum of its two best
    top_groups: int = 1  # experts are chosen from so many of those
    scale: float = 1.0  # multiplies the weights, last of all


SOFTMAX = Scoring()


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalise the last axis of ``x``, which is [rows, width] or [rows, heads, width].

    ``weight`` has the type of ``x``, or is float32 and is applied before the result is rounded.
    """
    wide = x.float()
    normed = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(weight.dtype) * weight
    return normed if weight.dtype == x.dtype else normed.to(x.dtype)


def add_rms_norm(residual: Tensor, update: Tensor, scale: float, weight: Tensor, eps: float) -> Tensor:
    """Add ``scale * update`` to ``residual`` in place, and return its norm."""
    residual += update if scale == 1 else update * scale
    return rms_norm(residual, weight, eps)


def gate(x: Tensor, logits: Tensor) -> Tensor:
    """Multiply ``x``, [rows, width], by a sigmoid in place. ``logits`` has one for each value, or one for each row."""
    return x.mul_(logits.sigmoid())


def rotate(queries: Tensor, keys: Tensor, rotation: Rotation) -> None:
    """Rotate both, each [rows, heads, head size], in place."""
    cos, sin = rotation.cos[:, None], rotation.sin[:, None]
    pairs = cos.shape[-1]
    for x in (queries, keys):
        if rotation.interleaved:
            first, second = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
        else:
            first, second = x[..., :pairs], x[..., pairs : 2 * pairs]
        turned = first * cos - second * sin
        second.copy_(second * cos + first * sin)
        first.copy_(turned)


def route(
    logits: Tensor, top_k: int, normalize: bool, bias: Tensor | None, scoring: Scoring = SOFTMAX
) -> tuple[Tensor, Tensor]:
    """Choose ``top_k`` experts for each row of ``logits``. Returns their ids and float32 weights, in any order.

    ``bias`` is added to the scores for the choice only. ``normalize`` makes a row's weights sum to one.
    """
    scores = logits.float().sigmoid() if scoring.sigmoid else logits.float().softmax(-1)
    merits = scores if bias is None else scores + bias
    if scoring.top_groups < scoring.groups:
        grouped = merits.unflatten(-1, (scoring.groups, -1))
        ranks = grouped.topk(2, dim=-1).values.sum(-1)
        penalties = torch.full_like(ranks, -torch.inf).scatter_(-1, ranks.topk(scoring.top_groups, dim=-1).indices, 0)
        merits = (grouped + penalties[..., None]).flatten(-2)
    ids = merits.topk(top_k, dim=-1).indices
    weights = scores.gather(-1, ids)
    if normalize:
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-20 if scoring.sigmoid else 1e-12)
    return ids, weights if scoring.scale == 1 else weights * scoring.scale
