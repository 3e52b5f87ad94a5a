"""The kernels for each generation of card."""

from polystage.platforms.cards import Card
from polystage.platforms.kernels import Kernels
from polystage.platforms.nvidia import rowwise
from polystage.platforms.nvidia.capture import Capture
from polystage.platforms.nvidia.matrix import SmallBlockMatrix, TritonMatrix
from polystage.platforms.nvidia.pages import SmallBlockPages, TritonPages


def triton_kernels(card: Card) -> Kernels:
    """The same with or without Triton. Where it is missing, or cannot compile one, the start-up check finds out."""
    ampere = "bfloat16" in card.dtypes
    return Kernels(
        matrix=TritonMatrix if ampere else SmallBlockMatrix,
        pages=TritonPages if ampere else SmallBlockPages,
        rms_norm=rowwise.rms_norm,
        add_rms_norm=rowwise.add_rms_norm,
        rotate=rowwise.rotate,
        capture=Capture(),
    )
