"""Choosing a stage's dtype and weight format, from what its card supports and what the model does not overflow in."""

from typing import Any

import torch

from polystage.models.checkpoint.online_quantization import RECODED
from polystage.models.config import Config
from polystage.models.stage import Stage, TokenStage
from polystage.placement.memory_estimate import MemoryEstimate
from polystage.placement.stage_cache import cached_per_stage
from polystage.platforms.cards import Card
from polystage.platforms.errors import PolystageError

_RECODABLE = ("fp8", "mxfp4")


def choose_dtype(stage: Stage[Any], card: Card, asked: str) -> tuple[str, str]:
    """The type, and the reason for it."""
    declared = str(stage.declared_dtype).removeprefix("torch.")
    wanted = declared if asked == "auto" else asked
    possible = [each for each in card.dtypes if each in stage.dtypes]
    if asked == "auto" and declared == "float32" and _float32_is_assumed(stage):
        if "bfloat16" in possible:
            return "bfloat16", "the config names no dtype, and this has the range of float32 in half the memory"
        if "float32" in possible:
            return "float32", "the config names no dtype"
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


def automatic_weights(stage: TokenStage, card: Card, dtype: str) -> list[str]:
    """The ways that ``--quantization auto`` may hold a quantised checkpoint, best first. None changes a value."""
    if has_kernels(stage, card, dtype):
        return ["packed"]
    recoding = None if _has_fp8(stage) else _fused_recoding(stage, card, dtype)
    return ["expanded", recoding, "packed"] if recoding else ["expanded", "packed"]


def _has_fp8(stage: Stage[Any]) -> bool:
    return stage.quantization is not None and any(each.format == "fp8" for each in stage.quantization.schemes)


def _fused_recoding(stage: TokenStage, card: Card, dtype: str) -> str | None:
    """The most precise of the ``RECODED`` modes that the card has kernels for."""
    modes = RECODED if stage.packing in _RECODABLE else ()
    return next((mode for mode in modes if has_kernels(stage, card, dtype, mode)), None)


@cached_per_stage
def _float32_is_assumed(stage: Stage[Any]) -> bool:
    """Whether neither its config nor its tensors say so."""
    values, seen = stage.source.json("config.json"), bool(stage.table) and stage.stored_dtype == torch.float32
    return values is not None and Config(values).dtype_name is None and not seen


@cached_per_stage
def has_kernels(stage: TokenStage, card: Card, dtype: str, weights: str = "packed") -> bool:
    """Whether the card computes on a quantised checkpoint's weights as this mode holds them."""
    estimate = MemoryEstimate(stage, card, dtype, weights)
    return estimate.build(0, estimate.kinds, ends=False)[1].native


def check_recoding(stage: Stage[Any], quantization: str) -> None:
    if quantization in RECODED and stage.packing not in _RECODABLE:
        raise PolystageError(
            f"--quantization {quantization} converts an FP8 or MXFP4 checkpoint, which this is not. "
            "Leave it out, or use --quantization int8."
        )


def recoding_note(stage: Stage[Any], card: Card, mode: str, asked: bool) -> str:
    why = "as asked" if asked else f"{card.name} has no kernel for them, and there is no room to expand them"
    return f"The {stage.packing} weights are converted to int8 as they load: {why}. That {_loss(stage, mode)}."


def recoding_offer(stage: TokenStage, card: Card, dtype: str) -> list[str]:
    """A note on the faster way, if there is one, for weights that each step decodes."""
    mode = _fused_recoding(stage, card, dtype)
    if mode is None:
        return []
    room = " MXFP4 then takes over twice the memory." if stage.packing == "mxfp4" else ""
    offer = f"That is slow. --quantization {mode} converts them to int8 for fused kernels."
    return [f"{offer} It {_loss(stage, mode)}.{room}"]


def _loss(stage: Stage[Any], mode: str) -> str:
    if not _has_fp8(stage):
        return "changes no value"
    if mode == "w8a8":
        return "loses some precision: FP8 weights are rounded again, and their activations to int8"
    return "loses a little precision: FP8 weights are rounded again"
