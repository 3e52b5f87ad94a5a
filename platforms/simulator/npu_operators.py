"""torch_npu's fused operators, from Huawei's documentation for the 910B and 910C, in the modes that kernels use."""

import functools
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from polystage.platforms.simulator import fused, latent_operators, npu_matmuls
from polystage.platforms.simulator.fused import FLOATS, HALVES, require, require_alike, require_contiguous


def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    require_alike(FLOATS, input, gamma)
    require(2 <= input.dim() <= 8 and input.numel(), "the input must have 2 to 8 axes and some values")
    return fused.normalised(input, gamma, epsilon)


def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor, Tensor]:
    require_alike(FLOATS, x1, x2, gamma)
    require(x1.shape == x2.shape, "the terms must have one shape")
    return *fused.normalised(x1 + x2, gamma, epsilon), x1 + x2


def npu_rotary_mul(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Tensor:
    require_alike(FLOATS, input, r1, r2)
    require(input.dim() == 4 and input.numel(), "the input must have four axes and some values")
    batch, rows, heads, size = input.shape
    require(r1.shape == r2.shape == (1, rows, 1, size), "cos and sin must be 1S1D for an input of BSND")
    require(size % 2 == 0 and size < 896 and batch * heads < 1000, "D must be even and below 896, and B * N below 1000")
    require(not (r1.abs() > 1).any() and not (r2.abs() > 1).any(), "cos and sin must lie in [-1, 1]")
    require(rotary_mode in ("half", "interleave"), "the mode must be half or interleave")
    x = input.float()
    if rotary_mode == "half":
        quarter_turn = x.roll(size // 2, -1) * torch.tensor([-1, 1]).repeat_interleave(size // 2)
    else:
        quarter_turn = (x.unflatten(-1, (-1, 2)).flip(-1) * torch.tensor([-1, 1])).flatten(-2)
    return (x * r1 + quarter_turn * r2).to(input.dtype)


def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    require_alike(FLOATS, input)
    return fused.gated(input, dim)


def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    cache_mode: str | None = "PA_NZ",
) -> None:
    require(cache_mode in (None, "Norm"), "a cache that is not in the NZ format needs cache_mode='Norm'")
    require_alike(FLOATS, key, value, key_cache, value_cache)
    require_alike((torch.int32, torch.int64), slot_mapping)
    require_contiguous(key, value, key_cache, value_cache, slot_mapping)
    for rows, cache in ((key, key_cache), (value, value_cache)):
        require(rows.dim() == 3 and cache.shape[2:] == rows.shape[1:], "a cache must be [blocks, block size, N, D]")
        fused.require_slots(slot_mapping, len(rows), cache.shape[0] * cache.shape[1])
        cache[slot_mapping // cache.shape[1], slot_mapping % cache.shape[1]] = rows


def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    block_table: Tensor,
    actual_seq_lengths_kv: list[int],
    actual_seq_lengths: list[int] | None = None,
    atten_mask: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    pre_tokens: int = 2**31 - 1,
    next_tokens: int = 2**31 - 1,
    block_size: int = 0,
    softmax_lse_flag: bool = False,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Paged only: one query for each sequence, or causal runs of them, of one length in BSH or of any in TND."""
    require_alike(HALVES, query, key, value)
    require_contiguous(query, key, value, block_table)
    require(isinstance(actual_seq_lengths_kv, list), "lengths must be lists on the host")
    require(query.dim() == key.dim() == 3 and key.shape == value.shape, "the caches must be [blocks, block size, H]")
    kv_heads, size = num_key_value_heads or num_heads, query.shape[2] // (1 if input_layout == "TND" else num_heads)
    require(key.shape[1:] == (block_size, kv_heads * size), "the caches must match block_size and the heads")
    require(key.shape[2] <= 65535 and key.numel() < 1 << 31, "H must fit 16 bits, and a cache's size 31")
    needed = sum(math.ceil(length / block_size) for length in actual_seq_lengths_kv)
    require(needed <= len(key), "the cache must have as many blocks as the sequences have in all")
    if query_rope is not None and key_rope is not None:
        require(input_layout == "TND" and query.shape[1] == num_heads, "rotary parts are simulated only in TND")
        require(sparse_mode == 3 and _is_causal(atten_mask), "sparse_mode 3 needs the 2048 x 2048 upper triangle")
        batch = block_table, actual_seq_lengths or [0], actual_seq_lengths_kv, scale
        return latent_operators.fused_attention_with_rope(query, key, value, query_rope, key_rope, *batch), torch.zeros(
            1
        )
    require(query_rope is None and key_rope is None, "query_rope and key_rope go together")
    require(num_heads <= 256 and num_heads <= 64 * kv_heads, "there may be 256 heads, and 64 to a key")
    reach = masks = None
    if input_layout == "BSH" and query.shape[1] == 1:  # it ignores sparse_mode
        if (masks := atten_mask) is not None:
            require_contiguous(masks)
            require(masks.dim() == 2 and len(masks) == len(query), "a single query's mask must be [B, KV_S]")
            require(masks.shape[1] >= block_table.shape[1] * block_size, "a mask must cover the whole block table")
        require(block_size % 16 == 0 and block_size <= 512, "a block must be a multiple of 16 up to 512")
        require(max(actual_seq_lengths_kv) <= 262_144, "a single query may have 262144 keys")
    else:
        require(block_size in (128, 256, 384, 512), "with several queries a block must be a multiple of 128 to 512")
        require(sparse_mode in (3, 4) and _is_causal(atten_mask), "sparse_mode needs the 2048 x 2048 upper triangle")
        require(sparse_mode == 3 or next_tokens == 0, "only a causal band is simulated")
        reach = pre_tokens if sparse_mode == 4 else None
    if input_layout == "TND":
        require(size in (128, 192) and query.shape[1] == num_heads, "TND needs num_heads heads of 128 or 192")
        require(isinstance(actual_seq_lengths, list) and len(actual_seq_lengths) <= 4096, "TND needs 1 to 4096 ends")
        counts = [end - start for start, end in itertools.pairwise([0, *(actual_seq_lengths or [])])]
    else:
        require(input_layout == "BSH" and actual_seq_lengths is None, "only TND and unpadded BSH are simulated")
        require(size % 16 == 0 and size <= 512, "D must be a multiple of 16 up to 512")
        require(query.shape[2] < 65535, "N * D must be below 65535")
        counts = [query.shape[1]] * len(query)
    keys, values = (each.unflatten(2, (kv_heads, size)) for each in (key, value))
    queries = query.view(-1, num_heads, size)
    out, log_sums = fused.paged_attention(
        queries, keys, values, block_table, counts, actual_seq_lengths_kv, scale, reach, masks
    )
    if input_layout == "BSH":
        log_sums = log_sums.view(len(query), -1, num_heads).transpose(1, 2)
    return out.view(query.shape), log_sums[..., None].contiguous() if softmax_lse_flag else torch.zeros(1)


def _is_causal(mask: Tensor | None) -> bool:
    if mask is None or mask.dtype not in (torch.bool, torch.int8, torch.uint8) or mask.shape != (2048, 2048):
        return False
    return mask.is_contiguous() and mask.view(torch.int64).equal(_triangle())


@functools.cache
def _triangle() -> Tensor:
    return (torch.arange(2048) > torch.arange(2048)[:, None]).view(torch.int64)


def npu_moe_gating_top_k_softmax(x: Tensor, finished: None = None, k: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    require_alike(FLOATS, x)
    require(x.dim() == 2 and len(x) and finished is None, "the input must be a matrix of unfinished rows")
    require(0 < k <= min(x.shape[1], 1024), "k must be at most the number of experts, and 1024")
    ranked, ids = x.float().softmax(1).sort(dim=1, descending=True, stable=True)
    sources = torch.arange(k * len(x), dtype=torch.int32).view(k, -1).T
    return ranked[:, :k].to(x.dtype).contiguous(), ids[:, :k].int(), sources.contiguous()


def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    routed_scaling_factor: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    require_alike(FLOATS, x, *([] if bias is None else [bias]))
    require((group_select_mode, renorm, norm_type) == (1, 0, 1), "only sigmoids, and sums of two, are simulated")
    require(x.dim() == 2 and len(x) and (bias is None or bias.shape == x.shape[1:]), "each expert must have a bias")
    size = x.shape[1] // group_count
    require(size > 2 and math.ceil(size / 32) * 32 * group_count <= 2048, "groups must exceed 2, and align within 2048")
    weights, ids = fused.grouped_top_k(x, bias, k, group_count, k_group, routed_scaling_factor)
    return weights.to(x.dtype), ids, x.new_zeros(x.shape, dtype=torch.float32)


def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    active_num: int = -1,
    expert_num: int = -1,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = -1,
    active_expert_range: Sequence[int] = (),
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    require_alike(FLOATS, x)
    require_alike((torch.int32,), expert_idx)
    require(x.dim() == expert_idx.dim() == 2 and len(x) == len(expert_idx), "each row must have its experts")
    require(0 < expert_num <= 10240, "expert_num must be 1 to 10240")
    require(((expert_idx >= 0) & (expert_idx < expert_num)).all(), "ids must be below expert_num, and not negative")
    require(expert_tokens_num_type == 1 and expert_tokens_num_flag, "only counts are simulated, and they are needed")
    require(quant_mode == -1 and active_num in (-1, 0, expert_idx.numel()), "only whole, plain rows are simulated")
    require(len(active_expert_range) == 2, "active_expert_range must have a start and an end")
    first, end = active_expert_range
    require(0 <= first < end <= expert_num, "active_expert_range must lie within expert_num")
    ids = expert_idx.flatten()
    order = ids.argsort(stable=True)
    order = order[(ids[order] >= first) & (ids[order] < end)]
    rows, places = x.new_full((len(ids), x.shape[1]), math.nan), torch.full_like(ids, -1)
    rows[: len(order)] = x[order // expert_idx.shape[1]]
    places[order] = torch.arange(len(order), dtype=torch.int32)
    return rows, places, ids.bincount(minlength=expert_num)[first:end], torch.full((len(ids),), math.nan)


def npu_moe_token_unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor) -> Tensor:
    require_alike(FLOATS, permuted_tokens, probs)
    require_alike((torch.int32,), sorted_indices)
    require(probs.dim() == 2 and probs.shape[1] <= 512, "probs must be a matrix of at most 512 columns")
    require(len(permuted_tokens) == probs.numel(), "there must be a row for each of probs")
    everything = torch.arange(probs.numel(), dtype=torch.int32)
    require(sorted_indices.sort().values.equal(everything), "the indices must name each row once")
    copies = permuted_tokens[sorted_indices].float().unflatten(0, probs.shape)
    return torch.einsum("tk,tkh->th", probs.float(), copies).to(probs.dtype).contiguous()


OPERATORS = (
    npu_rms_norm,
    npu_add_rms_norm,
    npu_rotary_mul,
    npu_swiglu,
    npu_scatter_pa_kv_cache,
    npu_fused_infer_attention_score,
    npu_moe_gating_top_k,
    npu_moe_gating_top_k_softmax,
    npu_moe_init_routing_v2,
    npu_moe_token_unpermute,
    *latent_operators.NPU_OPERATORS,
    *npu_matmuls.OPERATORS,
)
