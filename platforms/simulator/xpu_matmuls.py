"""The W8A8 operators of kunlun_ops, as the vendor's own server calls them. Any other call is refused."""

import itertools

import torch
from torch import Tensor

from polystage.platforms.simulator import fused
from polystage.platforms.simulator.fused import HALVES, require, require_alike, require_contiguous


def quant2d(*, x: Tensor, y: Tensor, max: Tensor, force_sdnn: bool) -> None:
    require_alike(HALVES, x)
    require_contiguous(x, y, max)
    require(force_sdnn and x.dim() == 2 and x.numel(), "the input must be a matrix with some values")
    require(y.dtype == torch.int8 and y.shape == x.shape, "the codes must be int8, shaped as the input")
    require(max.dtype == torch.float32 and max.shape == (len(x), 1), "the maxima must be [M, 1] in float32")
    for out, values in zip((y, max), fused.rounded_rows(x), strict=True):
        out.copy_(values)


def matmul(
    *, x: Tensor, w: Tensor, out: Tensor, x_pc_max: Tensor, w_pc_max: Tensor, bias: Tensor | None, **rest: object
) -> None:
    plain = {"x_trans": False, "w_trans": True, "alpha": 1, "beta": 0, "x_max": None, "w_max": None}
    require(rest == plain, "only x @ w.T with maxima for each row is simulated")
    require_alike(HALVES, out)
    require(x.dim() == w.dim() == 2 and out.shape == (len(x), len(w)), "the output must be [M, N]")
    require(bias is None or (bias.dtype == torch.float32 and bias.shape == (len(w),)), "a bias must be [N] in float32")
    out.copy_(_values(x, x_pc_max) @ _values(w, w_pc_max).T + (0 if bias is None else bias))


def gen_block_statistic(topk_ids: Tensor, block_statistic: Tensor) -> None:
    require_alike((torch.int32,), topk_ids, block_statistic)
    require_contiguous(topk_ids, block_statistic)
    blocks, experts = block_statistic.shape
    require(blocks == 12 and not block_statistic.any(), "the counts must be [12, E], and start at zero")
    require(((topk_ids >= 0) & (topk_ids < experts)).all(), "ids must be those of experts")
    for counts, ids in zip(block_statistic, topk_ids.flatten().tensor_split(blocks), strict=True):
        counts.copy_(ids.bincount(minlength=experts))


def moe_pre_sorted(
    x: Tensor, topk_index: Tensor, block_statistic: Tensor, rows: Tensor, places: Tensor, counts: Tensor, edges: Tensor
) -> None:
    require_alike(HALVES, x, rows)
    require_alike((torch.int32,), topk_index, block_statistic, places, counts, edges)
    require_contiguous(x, topk_index, rows)
    require(rows.shape == (topk_index.numel(), x.shape[1]), "there must be a row for each choice")
    require(len(edges) - 1 == len(counts) == block_statistic.shape[1], "there must be a count for each expert")
    order = topk_index.flatten().argsort(stable=True)
    rows.copy_(x[order // topk_index.shape[1]])
    places.copy_(order.argsort())
    counts.copy_(block_statistic.sum(0))
    edges[1:] = counts.cumsum(0)


def moe_fc(
    *,
    x: Tensor,
    weight: Tensor,
    x_perchannel_max: Tensor,
    w_perchannel_max: Tensor,
    sorted_tokens_num_lod: Tensor,
    sorted_tokens_idx: Tensor,
    topk_ids: Tensor,
    moe_topk: int,
    y: Tensor,
    sort_mode: bool,
    **rest: object,
) -> None:
    require(sort_mode and not any(rest.values()), "only sorted rows, with no bias or activation, are simulated")
    require_alike(HALVES, y)
    require_alike((torch.int32,), sorted_tokens_num_lod, sorted_tokens_idx, topk_ids)
    require(y.shape == (len(topk_ids), moe_topk, weight.shape[1]), "the output must be [M, top k, N]")
    require(len(x) == len(sorted_tokens_idx) == topk_ids.numel(), "there must be a row for each choice")
    rows, runs = _values(x, x_perchannel_max), itertools.pairwise(sorted_tokens_num_lod.tolist())
    for matrix, (start, stop) in zip(_values(weight, w_perchannel_max), runs, strict=True):
        y.view(len(x), -1)[start:stop] = rows[start:stop] @ matrix.T


def moe_post(x: Tensor, moe_index: Tensor, normed_scale: Tensor, dequant_scale: Tensor, y: Tensor) -> None:
    require_alike(HALVES, x, y)
    require_alike((torch.float32,), normed_scale, dequant_scale)
    require_contiguous(x, moe_index, normed_scale, dequant_scale, y)
    require(x.shape[:2] == moe_index.shape == normed_scale.shape == dequant_scale.shape, "each must be [M, top k]")
    y.copy_(torch.einsum("mk,mkn->mn", normed_scale * dequant_scale, x.flatten(0, 1)[moe_index].float()))


def _values(codes: Tensor, maxima: Tensor) -> Tensor:
    require_contiguous(codes, maxima)
    require(codes.dtype == torch.int8 and maxima.dtype == torch.float32, "codes must be int8, and maxima float32")
    require(maxima.shape == (*codes.shape[:-1], 1), "each row must have a maximum")
    return codes * (maxima / 127)


OPERATORS = (quant2d, matmul, gen_block_statistic, moe_pre_sorted, moe_fc, moe_post)
