"""Norms, rotary positions and the gated activation, each in one pass over its rows."""

from torch import Tensor

from polystage.platforms.nvidia.launch import covering, launch, pieces
from polystage.platforms.reference import rowwise

_HEADS_AT_ONCE = 8
_ACTIVATED_AT_ONCE = 1024


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _norm(x if x.stride(-1) == 1 else x.contiguous(), None, 1, weight, eps)


def add_rms_norm(residual: Tensor, update: Tensor, scale: float, weight: Tensor, eps: float) -> Tensor:
    if residual.stride(-1) != 1:
        return rowwise.add_rms_norm(residual, update, scale, weight, eps)
    return _norm(residual, update.contiguous(), scale, weight, eps)


def _norm(x: Tensor, update: Tensor | None, scale: float, weight: Tensor, eps: float) -> Tensor:
    out, by_head = x.new_empty(x.shape), x if x.dim() == 3 else x[:, None]
    rows, heads, width = by_head.shape
    arguments = x, update, weight, out, *by_head.stride()[:2], float(scale), float(eps)
    warps = min(16, max(1, covering(width) // 512))
    launch("rowwise.norm", (rows, heads), *arguments, WIDTH=width, BLOCK=covering(width), num_warps=warps)
    return out


def rotate(queries: Tensor, keys: Tensor, rotation: rowwise.Rotation) -> None:
    if queries.stride(2) != 1 or keys.stride(2) != 1:
        rowwise.rotate(queries, keys, rotation)
        return
    (rows, heads, _), kv_heads, pairs = queries.shape, keys.shape[1], rotation.cos.shape[1]
    launch(
        "rowwise.rotate",
        (rows, pieces(max(heads, kv_heads), _HEADS_AT_ONCE)),
        *(queries, keys, rotation.cos.contiguous(), rotation.sin.contiguous()),
        *(*queries.stride()[:2], *keys.stride()[:2]),
        HEADS=heads,
        KV_HEADS=kv_heads,
        PAIRS=pairs,
        STEP=2 if rotation.interleaved else 1,
        APART=1 if rotation.interleaved else pairs,
        RUN=_HEADS_AT_ONCE,
        BLOCK=covering(pairs),
    )


def activate(halves: Tensor) -> Tensor:
    """``silu(gate) * up``, from rows that are [gate; up]."""
    width = halves.shape[-1] // 2
    out = halves.new_empty((*halves.shape[:-1], width))
    grid = out.numel() // width, pieces(width, _ACTIVATED_AT_ONCE)
    launch("rowwise.activate", grid, halves.contiguous(), out, WIDTH=width, BLOCK=_ACTIVATED_AT_ONCE)
    return out
