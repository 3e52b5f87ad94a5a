"""The encoder and decoder of diffusers' Wan VAE, as stages. Each can work in overlapping tiles, to save memory."""

import itertools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polystage.models.checkpoint.files import CheckpointFiles
from polystage.models.checkpoint.tensors import DIFFUSERS
from polystage.models.config import Config
from polystage.models.families.helios.geometry import CHUNK_FRAMES, CHUNK_LATENTS, SPACE, TIME, latent_size
from polystage.models.layers.external_modules import bind_weights
from polystage.models.stage import BatchModel, BatchStage, FrameLimits
from polystage.models.video import Frames
from polystage.models.weight_builder import WeightBuilder

_OVERLAP = 8  # latents that neighbouring tiles share, at the least
_UNIT = 64  # latents in a unit of a job's size


class LatentStats(NamedTuple):
    """The mean and deviation of each channel, which normalise the denoiser's latents."""

    mean: Tensor
    deviation: Tensor


@dataclass
class EncoderInputs:
    """Its result is the mean and the logarithm of the variance of each latent: [2 * channels, time, height, width]."""

    frames: Frames  # a chunk's, or one
    repeats: int


@dataclass
class DecoderInputs:
    latents: Tensor  # [channels, time, height, width], from the beginning of a chunk
    crop: tuple[int, int, int]  # the frames that are wanted, and the height and width of their middle


def read_autoencoder(config: Config) -> LatentStats:
    config.choice("_class_name", "AutoencoderKLWan")
    fixed = {"scale_factor_spatial": SPACE, "scale_factor_temporal": TIME, "patch_size": None, "in_channels": 3}
    for key, value in fixed.items():
        config.expect(key, value)
    channels, found = config.count("z_dim"), []
    for key in ("latents_mean", "latents_std"):
        if len(values := config.items(key, (int, float))) != channels:
            raise config.refuse(key, f"needs a number for each of the {channels} channels")
        found.append(torch.tensor(values, dtype=torch.float32).view(-1, 1, 1, 1))
    return LatentStats(*found)


@dataclass(eq=False)
class _VaeStage(BatchStage):
    batches: ClassVar[bool] = False
    tiles: ClassVar[tuple[int, ...]] = (768, 512, 256)

    config: dict[str, Any]
    latents: LatentStats
    levels: int
    _: KW_ONLY
    dtypes: tuple[str, ...] = ("float32",)

    @property
    def files(self) -> tuple[CheckpointFiles, ...]:
        return (CheckpointFiles(self.source, stem=DIFFUSERS),)

    def _autoencoder(self, builder: WeightBuilder, *parts: str) -> Any:
        from diffusers import AutoencoderKLWan

        with torch.device("meta"):
            whole = AutoencoderKLWan.from_config(self.config)
        for part in parts:
            bind_weights(getattr(whole, part), builder.unquantized / part)
        return whole

    def _largest(self, bounds: FrameLimits | None) -> tuple[int, int]:
        """The most latents that are on the device at once. Tiles are joined on the host."""
        height, width = latent_size(bounds, self.levels)
        side = bounds.tile // SPACE if bounds else 0
        return (side, side) if 0 < side**2 < height * width else (height, width)


class VaeEncoderStage(_VaeStage):
    def assemble(self, builder: WeightBuilder) -> BatchModel:
        vae = self._autoencoder(builder, "encoder", "quant_conv")

        def encode(job: EncoderInputs) -> Tensor:
            def one(frames: Tensor) -> Tensor:
                pixels = frames.to(builder.ctx.device).float().div_(127.5).sub_(1)
                video = pixels.expand(-1, len(job.frames) * job.repeats, -1, -1)
                return vae.encode(video[None]).latent_dist.parameters[0]

            return _in_tiles(one, torch.from_numpy(job.frames).permute(3, 0, 1, 2), SPACE, 1, builder.ctx.tile // SPACE)

        return lambda jobs: [encode(each) for each in jobs]

    def size(self, inputs: EncoderInputs) -> int:
        count, height, width, _ = inputs.frames.shape
        return -(-(count * inputs.repeats + TIME - 1) // TIME * height * width // (SPACE**2 * _UNIT))

    def dummy_inputs(self, largest: FrameLimits | None) -> EncoderInputs:
        height, width = self._largest(largest)
        return EncoderInputs(np.zeros((CHUNK_FRAMES if largest else 1, height * SPACE, width * SPACE, 3), np.uint8), 1)


class VaeDecoderStage(_VaeStage):
    def assemble(self, builder: WeightBuilder) -> BatchModel:
        vae = self._autoencoder(builder, "decoder", "post_quant_conv")

        def one(latents: Tensor) -> Tensor:
            return vae.decode(latents.to(builder.ctx.device)[None]).sample[0]

        def decode(job: DecoderInputs) -> Tensor:
            latents = job.latents * self.latents.deviation + self.latents.mean
            pixels, (count, height, width) = _in_tiles(one, latents, 1, SPACE, builder.ctx.tile // SPACE), job.crop
            top, left = (pixels.shape[2] - height) // 2, (pixels.shape[3] - width) // 2
            pixels = pixels[:, :count, top : top + height, left : left + width]
            return pixels.add_(1).mul_(127.5).round_().to(torch.uint8).permute(1, 2, 3, 0)

        return lambda jobs: [decode(each) for each in jobs]

    def size(self, inputs: DecoderInputs) -> int:
        return -(-math.prod(inputs.latents.shape[1:]) // _UNIT)

    def dummy_inputs(self, largest: FrameLimits | None) -> DecoderInputs:
        height, width = self._largest(largest)
        latents = torch.zeros(len(self.latents.mean), CHUNK_LATENTS if largest else 1, height, width)
        return DecoderInputs(latents, (CHUNK_FRAMES, height * SPACE, width * SPACE))


def _in_tiles(work: Callable[[Tensor], Tensor], x: Tensor, inward: int, outward: int, side: int) -> Tensor:
    """``work`` on squares of ``side`` latents, faded into each other. A latent is ``inward`` and ``outward`` wide."""
    height, width = (each // inward for each in x.shape[-2:])
    if not side or height * width <= side**2:
        return work(x)
    total, weights = None, torch.zeros(height * outward, width * outward)
    for rows, columns in itertools.product(_spans(height, side), _spans(width, side)):
        here, there = ((..., _scaled(rows, scale), _scaled(columns, scale)) for scale in (inward, outward))
        part = work(x[here]).cpu()
        weight = _fade(part.shape[-2], outward)[:, None] * _fade(part.shape[-1], outward)
        total = part.new_zeros(*part.shape[:-2], *weights.shape) if total is None else total
        total[there] += part.mul_(weight)
        weights[there] += weight
    assert total is not None
    return total.div_(weights)


def _spans(length: int, side: int) -> list[range]:
    """As few as will do, all of one length."""
    count = max(1, -(-(length - _OVERLAP) // (side - _OVERLAP)))
    each = -(-(length - _OVERLAP) // count) + _OVERLAP
    starts = ((length - each) * number // max(1, count - 1) for number in range(count))
    return [range(start, start + each) for start in starts]


def _scaled(span: range, scale: int) -> slice:
    return slice(span.start * scale, span.stop * scale)


def _fade(length: int, scale: int) -> Tensor:
    rising = torch.arange(1, length + 1) / (_OVERLAP * scale)
    return torch.minimum(rising, rising.flip(0)).clamp_(max=1)
