"""Choosing a stage's dtype and weight format, from what its card supports and what the model does not overflow in."""

from typing import Any

from polystage.models.stage import Stage, TokenStage
from polystage.placement.memory_estimate import MemoryEstimate
from polystage.placement.stage_cache import cached_per_stage
from polystage.platforms.cards import Card


def choose_dtype(stage: Stage[Any], card: Card, asked: str) -> tuple[str, str]:
    """The type, and the reason for it."""
    declared = str(stage.declared_dtype).removeprefix("torch.")
    wanted = declared if asked == "auto" else asked
    possible = [each for each in card.dtypes if each in stage.dtypes]
    if asked == "auto" and declared == "float32" and "bfloat16" in possible:
        return "bfloat16", "it has the range of the checkpoint's float32 in half the memory"
    if wanted in possible:
        return wanted, "the checkpoint's own type" if asked == "auto" else "as asked"
    why = (
        f"{'the CPU' if card.host else card.name} does not compute in {wanted}"
        if wanted not in card.dtypes
        else f"this model fails in {wanted}"
    )
    if possible[0] == "float32" and wanted != "float16" and "float16" in card.dtypes:
        why += ", and this model fails in float16"
    return possible[0], why


@cached_per_stage
def has_kernels(stage: TokenStage, card: Card, dtype: str) -> bool:
    """Whether the card computes on a quantised checkpoint's weights as they are stored."""
    estimate = MemoryEstimate(stage, card, dtype, "packed", 1, False)
    return estimate.build(0, estimate.kinds, ends=False)[1].native
