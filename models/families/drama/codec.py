"""The codec's decoder: from rows of codes to sound."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from polystage.models.checkpoint.files import CheckpointFiles
from polystage.models.checkpoint.source import Source
from polystage.models.codec import CODEC, CodecJob, CodecStage
from polystage.models.families.drama.codec_config import BUFFERS, NORMED, PLAIN, CodecSpec, codec_files, read_codec
from polystage.models.families.drama.codec_transformer import WindowedTransformer
from polystage.models.layers import receptive_field
from polystage.models.layers.audio_codec import CONVNEXT_EPS, CodeVectors, ConvNeXt, wave_generator
from polystage.models.layers.encoder import LayerNorm
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.errors import PolystageError

_ENCODER = r"^(encoder|quantizer\.(downsample|pre_module|(semantic_)?quantizer\.quantizers\.\d+\.in_proj))\."


def convnext(builder: WeightBuilder, width: int) -> receptive_field.TemporalLayer:
    return ConvNeXt(builder, PLAIN, width, 4 * width).layer(LayerNorm(builder / "norm", width, CONVNEXT_EPS))


def code_vectors(spec: CodecSpec, quantizer: WeightBuilder) -> list[CodeVectors]:
    return [
        CodeVectors(quantizer / name, "out_proj", size, spec.code_width, spec.width)
        for name, size in spec.codebooks.items()
    ]


class CodeDecoder:
    def __init__(self, spec: CodecSpec, builder: WeightBuilder) -> None:
        self._spec, self._device = spec, builder.ctx.device
        quantizer, width = builder / "quantizer", spec.width
        self.codebooks = code_vectors(spec, quantizer)
        self.post_module = WindowedTransformer(spec.post_module, quantizer / "post_module")
        self.layers: list[receptive_field.TemporalLayer] = []
        for number, factor in enumerate(reversed(spec.factors)):
            step = quantizer / "upsample" / number
            self.layers += [PLAIN.transposed(step / 0, width, width, factor, factor), convnext(step / 1, width)]
        self.layers += wave_generator(builder / "decoder.model", NORMED, spec.generator)

    def source(self, keep: range) -> range:
        frames = receptive_field.source(self.layers, self._samples(keep))
        return range(frames.start - self.post_module.context, frames.stop)

    def __call__(self, job: CodecJob, keep: range) -> Tensor:
        samples, sizes = self._samples(keep), torch.tensor(list(self._spec.codebooks.values()))
        start = max(0, receptive_field.source(self.layers, samples).start)
        first = max(0, start - self.post_module.context)
        codes = torch.as_tensor(job["codes"][first : keep.stop], dtype=torch.int64)
        if codes.shape[1:] != sizes.shape:
            raise PolystageError(f"The codes have shape {list(codes.shape)}. Give {len(sizes)} for each frame.")
        ids = codes.clamp(min=0).minimum(sizes - 1).T.contiguous().to(self._device)
        x = self.codebooks[0](ids[0])
        for number, codebook in enumerate(self.codebooks[1:], 1):
            x += codebook(ids[number])
        x = self.post_module(x, keep.stop - start, job.get("offset", 0) + first)
        return receptive_field.run(self.layers, x, samples, start).flatten()

    def _samples(self, frames: range) -> range:
        return range(frames.start * self._spec.hop, frames.stop * self._spec.hop)


@dataclass(eq=False)
class DramaCodec(CodecStage):
    """Jobs are ``{"codes": [frames][codebooks], "keep": [first, stop], "offset": frames of the clip before these}``.

    A code beyond its codebook is taken as the last one in it.
    """

    frames: ClassVar[str] = "codes"

    spec: CodecSpec

    @property
    def files(self) -> tuple[CheckpointFiles, ...]:
        return codec_files(self.source)

    @property
    def unused(self) -> tuple[str, ...]:
        return BUFFERS, _ENCODER

    def decoder(self, builder: WeightBuilder) -> CodeDecoder:
        return CodeDecoder(self.spec, builder)

    def dummy_frames(self, count: int) -> CodecJob:
        return {"codes": [[0] * len(self.spec.codebooks)] * count}


def codec_stage(source: Source) -> DramaCodec:
    spec = read_codec(source)
    return DramaCodec(CODEC, source, torch.float32, None, spec.sample_rate, spec.hop, spec)
