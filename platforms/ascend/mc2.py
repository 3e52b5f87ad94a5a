"""MC2, Ascend's fused dispatch and combine. The limits are those that hold in every release of CANN that we support."""

import os
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from polystage.platforms.ascend.matrix import AscendMatrix
from polystage.platforms.ascend.operators import HALVES, extension
from polystage.platforms.dispatch import DispatchConfig, ExpertsShape, FusedDispatch
from polystage.platforms.reference.matrix import Matrix
from polystage.platforms.token_dispatcher import padded

BUFFER_SIZE = "HCCL_BUFFSIZE"
_MIB = 1 << 20
_DEFAULT_MIB = 200


def dispatch_config(a3: bool) -> DispatchConfig:
    """As in vllm-ascend, only the A3 takes large steps by all-to-all. A communicator holds two buffers."""
    setting = os.environ.get(BUFFER_SIZE, "")
    buffer = (int(setting) if setting.isdigit() else _DEFAULT_MIB) * _MIB
    return DispatchConfig(
        all_to_all=a3, fused=MC2(a3, buffer), group_bytes=2 * buffer, reserved_bytes=2 * _DEFAULT_MIB * _MIB
    )


@dataclass(frozen=True)
class MC2(FusedDispatch):
    title = "MC2"

    a3: bool  # the 910C. The 910B is the A2
    buffer: int  # bytes
    communicator: str = ""
    rank: int = 0
    shape: ExpertsShape | None = None  # a communicator serves only one

    def most_rows(self, shape: ExpertsShape) -> int:
        if not self._applies(shape):
            return 0
        fixed, each = self._buffer_needed(shape)
        return max(0, min(512 if self.a3 else 256, (self.buffer - fixed) // each))

    def remedy(self, shape: ExpertsShape, rows: int) -> str | None:
        fixed, each = self._buffer_needed(shape)
        return f"{BUFFER_SIZE}={-(-(fixed + rows * each) // _MIB)}" if self._applies(shape) else None

    def connected(self, handle: Any, shape: ExpertsShape) -> "MC2":
        rank = dist.get_rank(handle)
        name = handle._get_backend(torch.device("npu")).get_hccl_comm_name(rank)
        return replace(self, communicator=name, rank=rank, shape=shape)

    def __call__(
        self, shape: ExpertsShape, up: Matrix, down: Matrix, x: Tensor, ids: Tensor, weights: Tensor, rows: int
    ) -> Tensor:
        count, active = len(x), torch.arange(rows, device=x.device) < len(x)
        x, weights = padded(x, rows), padded(weights.float(), rows)
        # Padding has no ids, and a router may give any for a row that has overflowed. Both still need valid ones.
        routed = active[:, None] & weights.isfinite().all(1, keepdim=True)
        spare = torch.arange(shape.top_k, dtype=torch.int32, device=x.device)
        ids = torch.where(routed, padded(ids.int(), rows), spare)
        if x.is_meta:
            arrived = x.new_empty(rows * shape.ranks * min(shape.per_rank, shape.top_k), shape.hidden)
            counts, assist = ids.new_empty(shape.per_rank, dtype=torch.int64), ids.new_empty(128 * len(arrived))
            return (_run_sorted(up, down, arrived, counts), assist, torch.empty_like(x))[-1][:count]
        both = {"group_ep": self.communicator, "ep_world_size": shape.ranks, "ep_rank_id": self.rank}
        both |= {"moe_expert_num": shape.ranks * shape.per_rank, "x_active_mask": active}
        both |= {"group_tp": self.communicator, "tp_world_size": 1} if self.a3 else {"comm_alg": "fullmesh"}
        arrived, _, assist, counts, ep_counts, tp_counts, scales = extension().npu_moe_distribute_dispatch_v2(
            x, ids, expert_scales=None if self.a3 else weights, **both
        )
        results = _run_sorted(up, down, arrived, counts)
        both |= {"tp_send_counts": tp_counts} if self.a3 else {"expand_scales": scales}
        return extension().npu_moe_distribute_combine_v2(results, ids, assist, ep_counts, weights, **both)[:count]

    def _applies(self, shape: ExpertsShape) -> bool:
        ranks, per_rank, top_k, hidden, dtype = shape
        if dtype not in HALVES or top_k > 16 or self.shape not in (None, shape):
            return False
        if self.a3:
            return 2 <= ranks <= 768 and ranks * per_rank <= 1024 and 1024 <= hidden <= 8192
        experts = per_rank <= 24 and ranks * per_rank <= 512
        return ranks in (16, 32, 64, 128, 256) and experts and hidden <= 7168 and hidden % 32 == 0

    def _buffer_needed(self, shape: ExpertsShape) -> tuple[int, int]:
        """Bytes in any case, and more for each row that a rank sends."""
        ranks, per_rank, top_k, row = *shape[:3], 2 * shape.hidden
        if self.a3:
            return 0, 2 * (ranks * per_rank * _aligned(_aligned(row, 32) + 64, 512) + (top_k + 1) * _aligned(row, 512))
        return 4 * _MIB, 2 * ranks * min(per_rank, top_k) * row


def _run_sorted(up: Matrix, down: Matrix, rows: Tensor, counts: Tensor) -> Tensor:
    """Each expert's run of ``rows`` through it. The rows after those may hold anything, as may their results."""
    counts = counts[: up.spec.groups]
    if isinstance(up, AscendMatrix) and (results := up.sorted_experts(down, rows, counts)) is not None:
        return results
    places = torch.arange(len(rows), dtype=torch.int32, device=rows.device)[:, None]
    ids = (places >= counts.cumsum(0, dtype=torch.int32)).sum(1, keepdim=True)
    return up.experts(down, rows, ids, torch.ones_like(ids, dtype=torch.float32))


def _aligned(size: int, unit: int) -> int:
    return -(-size // unit) * unit
