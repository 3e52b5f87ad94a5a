"""The kernels for each generation of card."""

from polystage.platforms.cards import Card
from polystage.platforms.dispatch import DispatchConfig
from polystage.platforms.expert_counts import scatter_count
from polystage.platforms.kernels import Kernels
from polystage.platforms.nvidia import flash_attention, rowwise
from polystage.platforms.nvidia.gated_delta import TritonDeltaRule
from polystage.platforms.nvidia.graphs import GraphCapture
from polystage.platforms.nvidia.latent_attention import TritonLatentCache
from polystage.platforms.nvidia.matrix import SmallBlockMatrix
from polystage.platforms.nvidia.paged_attention import SmallBlockKVCache, TritonKVCache
from polystage.platforms.nvidia.w8a8 import W8A8Matrix
from polystage.platforms.reference.latent_attention import LatentCache
from polystage.platforms.transfer import read_early


def triton_kernels(card: Card) -> Kernels:
    """The same with or without Triton. Where it is missing, or cannot compile one, the start-up check finds out."""
    ampere = "bfloat16" in card.dtypes
    pages = flash_attention.FlashKVCache if flash_attention.installed() else TritonKVCache
    return Kernels(
        matrix=W8A8Matrix if ampere else SmallBlockMatrix,
        pages=pages if ampere else SmallBlockKVCache,
        latents=TritonLatentCache if ampere else LatentCache,  # a latent is too wide for their shared memory
        rms_norm=rowwise.rms_norm,
        add_rms_norm=rowwise.add_rms_norm,
        rotate=rowwise.rotate,
        delta=TritonDeltaRule,
        count=scatter_count,
        dispatch=DispatchConfig(all_to_all=True),
        capture=GraphCapture(),
        read=read_early,
    )
