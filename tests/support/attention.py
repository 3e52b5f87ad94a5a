"""Attention in float64, and caches and block tables that punish a kernel for reading what it should not."""

import numpy as np
import torch


def dirty(pages):
    for each in pages.tensors:
        each.fill_(torch.nan if each.is_floating_point() else 255)
    return pages


def forget(layout, pages):
    """With the blocks that lie wholly before the window replaced by one that is far outside the cache."""
    if not pages.spec.window:
        return layout
    ends = (np.arange(layout.tables.shape[1]) + 1) * pages.block_size
    behind = ends <= (layout.starts + 1 - pages.spec.window)[:, None]
    return layout._replace(tables=np.where(behind, 1 << 30, layout.tables))


def as_stored(x, dtype):
    """What an eight-bit cache gives back, by torch's own rounding."""
    if dtype == "auto":
        return x.double()
    scales = x.abs().amax(-1, keepdim=True) / {"fp8": 448, "int8": 127}[dtype]
    scaled = (x / scales).nan_to_num()
    return (scaled.to(torch.float8_e4m3fn) if dtype == "fp8" else scaled.round()).double() * scales


def exact_attention(sequence, spec, scale, softcap=0, sinks=None):
    """``sequence`` is float32 [positions, heads + 2 * kv heads, size]."""
    length, heads = len(sequence), sequence.shape[1] - 2 * spec.kv_heads
    q, *stored = sequence.transpose(0, 1).split([heads, spec.kv_heads, spec.kv_heads])
    k, v = (as_stored(each, spec.dtype).repeat_interleave(heads // spec.kv_heads, 0) for each in stored)
    scores = q.double() @ k.mT * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    behind = torch.arange(length)[:, None] - torch.arange(length)
    scores = scores.masked_fill((behind < 0) | (behind >= (spec.window or length)), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double().view(-1, 1, 1).expand(-1, length, 1)], -1)
    return (scores.softmax(-1)[..., :length] @ v).transpose(0, 1).flatten(1)
