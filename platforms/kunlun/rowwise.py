"""Expert routing on the P800."""

import torch
from torch import Tensor

from polystage.platforms.kunlun import operators
from polystage.platforms.reference import rowwise
from polystage.platforms.reference.rowwise import SOFTMAX, Scoring

_CLUSTERS = 12  # each counts its rows for every expert
_MOST_EXPERTS = 256  # DeepSeek V3's, which is what the vendor runs it on


def route(
    logits: Tensor, top_k: int, normalize: bool, bias: Tensor | None, scoring: Scoring = SOFTMAX
) -> tuple[Tensor, Tensor]:
    rows, experts = logits.shape
    grouped = scoring.sigmoid and scoring.groups > 1 and experts <= _MOST_EXPERTS
    if bias is None or not (grouped and normalize and rows) or logits.is_meta:
        return rowwise.route(logits, top_k, normalize, bias, scoring)
    ids, weights = (logits.new_empty((rows, top_k), dtype=each) for each in (torch.int32, torch.float32))
    operators.call(
        "moe_sigmoid_group_topk_norm",
        logits,
        x=logits.float().contiguous(),
        topk_index=ids,
        norm_score=weights,
        block_statistic=ids.new_zeros((_CLUSTERS, experts)),
        bias=bias,
        scale=scoring.scale,
        n_group=scoring.groups,
        topk_group=scoring.top_groups,
    )
    return ids, weights
