"""The codec's encoder: from a recording to rows of codes."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from polystage.models.checkpoint.files import CheckpointFiles
from polystage.models.checkpoint.source import Source
from polystage.models.codec import REFERENCE, ReferenceStage, Samples
from polystage.models.families.drama.codec import code_vectors, convnext
from polystage.models.families.drama.codec_config import BUFFERS, NORMED, PLAIN, CodecSpec, codec_files, read_codec
from polystage.models.families.drama.codec_transformer import WindowedTransformer
from polystage.models.layers.audio_codec import NearestCodes, Snake, residual_units
from polystage.models.layers.receptive_field import TemporalLayer, preceded, run
from polystage.models.weight_builder import WeightBuilder

_DECODER = r"^(decoder|quantizer\.(upsample|post_module))\."
_INPUTS_AT_ONCE = 1 << 18  # the first layers are as long as the recording and many channels wide


class CodeEncoder:
    def __init__(self, spec: CodecSpec, builder: WeightBuilder) -> None:
        self._hop, self._device = spec.hop, builder.ctx.device
        encoder, quantizer, channels = builder / "encoder.block", builder / "quantizer", spec.encoder_channels
        self.steps: list[Callable[[Tensor], Tensor]] = []
        layers = [NORMED(encoder / 0, 1, channels, 7)]
        for number, (stride, attending) in enumerate(zip(spec.encoder_strides, spec.encoder_transformers, strict=True)):
            block = encoder / (number + 1) / "block"
            layers += residual_units(block, 0, NORMED, channels)
            down = NORMED(block / 4, channels, 2 * channels, 2 * stride, stride)
            layers.append(preceded(Snake(block / 3, channels), down))
            channels *= 2
            if attending.layers:
                self.steps += [functools.partial(_in_pieces, layers), WindowedTransformer(attending, block / 5)]
                layers = []
        last = len(spec.encoder_strides) + 1
        layers.append(preceded(Snake(encoder / last, channels), NORMED(encoder / (last + 1), channels, channels, 3)))
        for number, factor in enumerate(spec.factors):
            step = quantizer / "downsample" / number
            layers += [PLAIN(step / 0, channels, channels, factor, factor), convnext(step / 1, channels)]
        pre_module = WindowedTransformer(spec.pre_module, quantizer / "pre_module")
        self.steps += [functools.partial(_in_pieces, layers), pre_module]
        self.vectors = code_vectors(spec, quantizer)
        self.nearest = [
            NearestCodes(quantizer / name, "in_proj", size, spec.code_width, channels)
            for name, size in spec.codebooks.items()
        ]

    def __call__(self, samples: Samples) -> dict[str, Tensor]:
        left, codes = self.latents(samples), []
        for nearest, vectors in zip(self.nearest, self.vectors, strict=True):
            codes.append(nearest(left))
            left -= vectors(codes[-1])
        return {"codes": torch.stack(codes, 1)}

    def latents(self, samples: Samples) -> Tensor:
        """[frames, width], before quantisation."""
        x = torch.from_numpy(np.pad(samples, (0, -len(samples) % self._hop)))[:, None].to(self._device)
        for step in self.steps:
            x = step(x)
        return x


def _in_pieces(layers: list[TemporalLayer], x: Tensor) -> Tensor:
    stride = math.prod(layer.reach.stride for layer in layers)
    rows, step = range(len(x) // stride), max(1, _INPUTS_AT_ONCE // stride)
    return torch.cat([run(layers, x, rows[top : top + step]) for top in rows[::step]])


@dataclass(eq=False)
class DramaReference(ReferenceStage):
    """Results are ``{"codes": [frames, codebooks]}``."""

    spec: CodecSpec

    @property
    def files(self) -> tuple[CheckpointFiles, ...]:
        return codec_files(self.source)

    @property
    def unused(self) -> tuple[str, ...]:
        return BUFFERS, _DECODER

    def encoder(self, builder: WeightBuilder) -> CodeEncoder:
        return CodeEncoder(self.spec, builder)


def reference_stage(source: Source) -> DramaReference:
    spec = read_codec(source)
    return DramaReference(REFERENCE, source, torch.float32, None, spec.sample_rate, spec)
