"""What the stand-ins for a vendor's fused operators share. Each is a function of host tensors that checks them."""

import math

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


class ContractError(Exception):
    """A call is outside its operator's contract. The text is the rule that it breaks."""


def require(holds: object, rule: str) -> None:
    if not holds:
        raise ContractError(rule)


def require_alike(dtypes: tuple[torch.dtype, ...], first: Tensor, *others: Tensor) -> None:
    require(first.dtype in dtypes, f"the type must be one of {dtypes}, not {first.dtype}")
    require(all(each.dtype == first.dtype for each in others), "the inputs must have one type")


def require_contiguous(*tensors: Tensor) -> None:
    require(all(each.is_contiguous() for each in tensors), "the inputs must be contiguous")


def require_slots(slots: Tensor, rows: int, room: int) -> None:
    require(slots.shape == (rows,), "there must be one slot for each row")
    require(((slots >= 0) & (slots < room)).all(), "the slots must lie in the cache")
    require(len(slots.unique()) == rows, "no slot may be named twice")


def normalised(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The RMS norm, and the reciprocal that it multiplied by."""
    require(gamma.shape == x.shape[-1:], "the weight must be as long as the last axis")
    reciprocal = 1 / (x.double().pow(2).sum(-1, keepdim=True) / len(gamma) + epsilon).sqrt()
    return (x * reciprocal * gamma).to(x.dtype), reciprocal.float()


def gated(x: Tensor, dim: int) -> Tensor:
    require(x.numel() and x.shape[dim] % 2 == 0, "the axis must split into two halves")
    first, second = x.float().chunk(2, dim)
    return (first * first.sigmoid() * second).to(x.dtype)


def rounded_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row in int8, and its largest magnitude, which becomes 127."""
    maxima = x.float().abs().amax(-1, keepdim=True)
    return (x * (127 / maxima)).nan_to_num(0).round().to(torch.int8), maxima


def grouped_top_k(
    x: Tensor, bias: Tensor | None, k: int, groups: int, kept: int, scale: float
) -> tuple[Tensor, Tensor]:
    """Normalised sigmoid weights and their ids, in order of id, since no vendor promises an order."""
    require(x.shape[1] % groups == 0 and 0 < kept <= groups, "the groups must be equal, and some must be kept")
    require(0 < k <= x.shape[1] // groups * kept, "the groups that are kept must hold k experts")
    scores = x.float().sigmoid()
    merits = (scores + (0 if bias is None else bias)).view(len(x), groups, -1)
    places = merits.sort(descending=True).values[..., :2].sum(2).argsort(descending=True).argsort()
    ids = (
        merits.masked_fill(places[..., None] >= kept, -math.inf)
        .flatten(1)
        .argsort(descending=True)[:, :k]
        .sort()
        .values
    )
    chosen = scores.gather(1, ids)
    return chosen * scale / chosen.sum(1, keepdim=True), ids.int()


def paged_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: Tensor,
    counts: list[int],
    lengths: list[int],
    scale: float,
    reach: int | None = None,
    masks: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Queries are [rows, heads, size] and end their sequences. The caches are [blocks, block size, heads, size].

    A query sees no more than ``reach`` positions before its own, and none that its sequence's row of ``masks`` marks.
    Returns the result, and the [rows, heads] log-sum-exp of the scores.
    """
    (blocks, block_size, kv_heads, size), heads = keys.shape, queries.shape[1]
    require(heads % kv_heads == 0 and queries.shape[2] == size, "the queries' heads must match the cache's")
    require(tables.dtype == torch.int32 and tables.dim() == 2, "the block table must be a matrix of int32")
    require(len(tables) == len(counts) == len(lengths), "each sequence must have a table and its lengths")
    require(sum(counts) == len(queries), "the queries' lengths must add up to their rows")
    results, log_sums = [], []
    for number, (own, table, length) in enumerate(zip(queries.split(counts), tables, lengths, strict=True)):
        needed = math.ceil(length / block_size)
        require(0 < len(own) <= length, "a sequence must have a query, and no more queries than keys")
        require(needed <= len(table), "the block table must cover the longest sequence")
        # A card would read whatever lay there.
        require(((table[:needed] >= 0) & (table[:needed] < blocks)).all(), "the blocks must lie in the cache")
        k, v = (each[table[:needed]].flatten(0, 1)[:length].float() for each in (keys, values))
        scores = torch.einsum("qhgd,khd->hgqk", own.float().unflatten(1, (kv_heads, -1)), k) * scale
        behind = torch.arange(length - len(own), length)[:, None] - torch.arange(length)
        hidden = (behind < 0) | (behind > (length if reach is None else reach))
        scores = scores.masked_fill(hidden if masks is None else hidden | masks[number, :length], -math.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(kv_heads, -1, 1, 1).expand(-1, -1, len(own), 1)], -1)
        results.append(torch.einsum("hgqk,khd->qhgd", scores.softmax(-1)[..., :length], v))
        log_sums.append(scores.logsumexp(-1).flatten(0, 1).T)
    return torch.cat(results).flatten(1, 2).to(queries.dtype).contiguous(), torch.cat(log_sums)
