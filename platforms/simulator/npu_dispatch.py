"""torch_npu's fused dispatch and combine (MC2), from Huawei's documentation and the checks in CANN's own source.

Where releases differ, the narrowest limit stands. Options that polystage does not use are left out.
"""

import math
import os
from typing import NamedTuple

import torch
from torch import Tensor

from polystage.platforms.collectives import Group
from polystage.platforms.simulator.fused import HALVES, require, require_alike

_MIB = 1 << 20


class Communicator(NamedTuple):
    group: Group  # of host tensors
    a3: bool


COMMUNICATORS: dict[str, Communicator] = {}  # by the names that HCCL has given out


def npu_moe_distribute_dispatch_v2(
    x: Tensor,
    expert_ids: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    x_active_mask: Tensor | None = None,
    expert_scales: Tensor | None = None,
    group_tp: str = "",
    tp_world_size: int = 0,
    comm_alg: str = "",
) -> tuple[Tensor, ...]:
    group, a3 = _checked(x, expert_ids, group_ep, ep_world_size, ep_rank_id, moe_expert_num, tp_world_size, comm_alg)
    (rows, top_k), local = expert_ids.shape, moe_expert_num // ep_world_size
    require(len(x) == rows, "each row must have its experts")
    if expert_scales is not None:
        require(not a3, "the A3 takes expert_scales only with the hierarchy algorithm")
        _require_scales(expert_scales, expert_ids)
    terms = group.all_gather(torch.tensor([rows, top_k, x.shape[1], moe_expert_num]))
    require((terms == terms[0]).all(), "with global_bs 0, all ranks must have the same BS, K, H and moe_expert_num")

    ids = group.all_gather(expert_ids.masked_fill(~_active(x_active_mask, rows)[:, None], -1)).flatten()
    runs = [(ids == expert).nonzero()[:, 0] for expert in range(ep_rank_id * local, (ep_rank_id + 1) * local)]
    choices, room = torch.cat(runs), rows * ep_world_size * min(local, top_k)
    arrived = x.new_full((room, x.shape[1]), math.nan)
    arrived[: len(choices)] = group.all_gather(x.contiguous()).flatten(0, 1)[choices // top_k]
    assist = torch.full((max(rows * top_k, 128 * room),), -1, dtype=torch.int32)  # its meaning is the operators' own
    assist[: len(choices)] = choices
    hierarchy = 0 if expert_scales is None else 2 * rows * ep_world_size * top_k * (ep_world_size // 8)
    return (
        arrived,
        torch.full((room,), math.nan),
        assist,
        torch.tensor([len(each) for each in runs]),
        torch.zeros(moe_expert_num + hierarchy, dtype=torch.int32),
        torch.zeros(tp_world_size, dtype=torch.int32),
        torch.full((0 if expert_scales is None else room,), math.nan),
    )


def npu_moe_distribute_combine_v2(
    expand_x: Tensor,
    expert_ids: Tensor,
    assist_info_for_combine: Tensor,
    ep_send_counts: Tensor,
    expert_scales: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    tp_send_counts: Tensor | None = None,
    x_active_mask: Tensor | None = None,
    expand_scales: Tensor | None = None,
    group_tp: str = "",
    tp_world_size: int = 0,
    comm_alg: str = "",
) -> Tensor:
    place = group_ep, ep_world_size, ep_rank_id, moe_expert_num
    group, a3 = _checked(expand_x, expert_ids, *place, tp_world_size, comm_alg)
    (rows, top_k), room = expert_ids.shape, len(expand_x)
    require(room >= rows * ep_world_size * min(moe_expert_num // ep_world_size, top_k), "expand_x must have A rows")
    require_alike((torch.int32,), assist_info_for_combine, ep_send_counts)
    require(len(assist_info_for_combine) >= 128 * room, "assist_info_for_combine must be the dispatch's")
    require(len(ep_send_counts) >= moe_expert_num, "ep_send_counts must be the dispatch's ep_recv_counts")
    require(a3 or (expand_scales is not None and expand_scales.shape == (room,)), "the A2 needs expand_scales")
    _require_scales(expert_scales, expert_ids)

    choices = group.all_gather(assist_info_for_combine[:room].contiguous()).flatten() - ep_rank_id * rows * top_k
    results, mine = group.all_gather(expand_x.contiguous()).flatten(0, 1), (choices >= 0) & (choices < rows * top_k)
    returned = torch.full((rows * top_k, expand_x.shape[1]), math.nan)
    returned[choices[mine].long()] = results[mine].float()
    mixed = (returned.view(rows, top_k, -1) * expert_scales[..., None]).sum(1)
    return mixed.masked_fill(~_active(x_active_mask, rows)[:, None], math.nan).to(expand_x.dtype)


def _checked(
    x: Tensor, ids: Tensor, name: str, ranks: int, rank: int, experts: int, tp_ranks: int, algorithm: str
) -> Communicator:
    """What both operators ask."""
    require(name in COMMUNICATORS, "group_ep must name a communicator")
    group, a3 = COMMUNICATORS[name]
    require((ranks, rank) == (group.size, group.rank), "ep_world_size and ep_rank_id must be the communicator's")
    require_alike(HALVES, x)
    require_alike((torch.int32,), ids)
    require(x.dim() == ids.dim() == 2, "x and expert_ids must be matrices")
    (rows, top_k), hidden, local = ids.shape, x.shape[1], experts // ranks
    require(experts % ranks == 0, "moe_expert_num must be a multiple of ep_world_size")
    require(0 < top_k <= min(16, experts), "K must be 1 to 16, and at most moe_expert_num")
    require(((ids >= 0) & (ids < experts)).all(), "ids must be below moe_expert_num, and not negative")
    require((ids.sort().values.diff() > 0).all(), "a row must not choose an expert twice")
    require(tp_ranks in (0, 1), "tp_world_size must be 0 or 1")
    if a3:
        require(algorithm == "", "only the default algorithm is simulated")
        require(2 <= ranks <= 768 and experts <= 1024, "there may be 2 to 768 ranks, and up to 1024 experts")
        require(1024 <= hidden <= 8192 and 0 < rows <= 512, "H must be 1024 to 8192, and BS 1 to 512")
        sent, returned = 512 * math.ceil((32 * math.ceil(hidden / 16) + 64) / 512), 512 * math.ceil(hidden / 256)
        needed = 2 * (local * rows * ranks * sent + (top_k + 1) * rows * returned)
    else:
        require(algorithm == "fullmesh", "only the fullmesh algorithm is simulated")
        require(ranks in (16, 32, 64, 128, 256), "ep_world_size must be 16, 32, 64, 128 or 256")
        require(experts <= 512 and local <= 24, "there may be up to 512 experts, and 24 on a rank")
        require(hidden <= 7168 and hidden % 32 == 0, "H must be a multiple of 32, up to 7168")
        require(0 < rows <= 256, "BS must be 1 to 256")
        needed = 2 * (rows * ranks * min(local, top_k) * hidden * 2 + 2 * _MIB)
    require(needed <= int(os.environ.get("HCCL_BUFFSIZE", 200)) * _MIB, "HCCL_BUFFSIZE is too SMALL")
    return COMMUNICATORS[name]


def _active(mask: Tensor | None, rows: int) -> Tensor:
    if mask is None:
        return torch.ones(rows, dtype=torch.bool)
    require(mask.dtype == torch.bool and mask.shape == (rows,), "x_active_mask must have a flag for each row")
    require(not (mask[1:] & ~mask[:-1]).any(), "the active rows must come first")
    return mask


def _require_scales(scales: Tensor, ids: Tensor) -> None:
    require(scales.dtype == torch.float32 and scales.shape == ids.shape, "expert_scales must be float32, as [BS, K]")


OPERATORS = (npu_moe_distribute_dispatch_v2, npu_moe_distribute_combine_v2)
