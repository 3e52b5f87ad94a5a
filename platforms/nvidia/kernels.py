"""The kernels for each generation of card."""

from collections.abc import Callable

import torch
from torch import Tensor

from polystage.platforms.cards import Card
from polystage.platforms.kernels import Kernels
from polystage.platforms.nvidia import rowwise
from polystage.platforms.nvidia.graphs import GraphCapture
from polystage.platforms.nvidia.latent_attention import TritonLatentCache
from polystage.platforms.nvidia.matrix import SmallBlockMatrix, TritonMatrix
from polystage.platforms.nvidia.paged_attention import SmallBlockKVCache, TritonKVCache
from polystage.platforms.reference.latent_attention import LatentCache


def triton_kernels(card: Card) -> Kernels:
    """The same with or without Triton. Where it is missing, or cannot compile one, the start-up check finds out."""
    ampere = "bfloat16" in card.dtypes
    return Kernels(
        matrix=TritonMatrix if ampere else SmallBlockMatrix,
        pages=TritonKVCache if ampere else SmallBlockKVCache,
        latents=TritonLatentCache if ampere else LatentCache,  # a latent is too wide for their shared memory
        rms_norm=rowwise.rms_norm,
        add_rms_norm=rowwise.add_rms_norm,
        rotate=rowwise.rotate,
        capture=GraphCapture(),
        read=_read_early,
    )


def _read_early(results: Tensor) -> Callable[[], Tensor]:
    """The copy is queued now, into pinned memory, so that waiting for it is not waiting for the next step."""
    if not results.is_cuda:
        return results.cpu
    host, copied = results.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record()

    def read() -> Tensor:
        copied.synchronize()
        return host

    return read
