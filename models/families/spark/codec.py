"""BiCodec's decoder: from semantic ids and a voice's ids to sound."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from polystage.models.checkpoint.source import Source
from polystage.models.codec import CODEC, CodecJob, CodecStage
from polystage.models.families.spark.codec_config import DIGITS, FOLDER, LEVELS, UNUSED, BiCodecSpec, read_bicodec
from polystage.models.families.spark.vocos import ConditionedVocos, resamplers
from polystage.models.layers import receptive_field
from polystage.models.layers.audio_codec import CodeVectors, wave_generator
from polystage.models.layers.convolution import Convolutions
from polystage.models.layers.encoder import Linear
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.errors import PolystageError

_ENCODER = (
    r"^(encoder|quantizer\.in_project|speaker_encoder\.(speaker_encoder|perceiver_sampler|quantizer\.project_in))\."
)


class BiCodecDecoder:
    def __init__(self, spec: BiCodecSpec, builder: WeightBuilder) -> None:
        self._spec, self._device = spec, builder.ctx.device
        speaker, prenet = builder / "speaker_encoder", builder / "prenet"
        self.quantizer = CodeVectors(builder / "quantizer", "out_project", spec.codes, spec.code_width, spec.width)
        self.project_out = Linear(speaker / "quantizer", {"project_out": spec.voice_width}, DIGITS)
        self.project = Linear(speaker, {"project": spec.width}, spec.voice_width * spec.voice_tokens)
        self.linear_pre = Linear(prenet, {"linear_pre": spec.prenet.width}, spec.width)
        self.downsample = resamplers(prenet / "downsample", spec.prenet)
        self.vocos_backbone = ConditionedVocos(prenet / "vocos_backbone", spec.prenet, spec.width)
        self.linear = Linear(prenet, {"linear": spec.width}, spec.prenet.width)
        self.decoder = wave_generator(builder / "decoder.model", Convolutions(normed=True), spec.generator)

    def source(self, keep: range) -> range:
        return receptive_field.source(
            [*self.downsample, *self.vocos_backbone.shape, *self.decoder], self._samples(keep)
        )

    def __call__(self, job: CodecJob, keep: range) -> Tensor:
        speaker = self._speaker(job["voice"])
        layers = [
            receptive_field.FunctionLayer(lambda ids: self.linear_pre(self.quantizer(ids))),
            *self.downsample,
            *self.vocos_backbone.layers(speaker),
            receptive_field.FunctionLayer(lambda x: self.linear(x).add_(speaker)),
            *self.decoder,
        ]
        semantic = _ids(job["semantic"], self._spec.codes, "semantic").to(self._device)
        return receptive_field.run(layers, semantic, self._samples(keep)).flatten()

    def _samples(self, frames: range) -> range:
        return range(frames.start * self._spec.generator.hop, frames.stop * self._spec.generator.hop)

    def _speaker(self, voice: list[int]) -> Tensor:
        if len(voice) != self._spec.voice_tokens:
            raise PolystageError(f"A voice has {len(voice)} ids. Give {self._spec.voice_tokens}.")
        digits = _ids(voice, LEVELS**DIGITS, "voice")[:, None] // LEVELS ** torch.arange(DIGITS) % LEVELS
        values = (digits / (LEVELS // 2) - 1).to(self._device)
        return self.project(self.project_out(values).T.reshape(1, -1))


def _ids(values: list[int], limit: int, name: str) -> Tensor:
    """Checked on the host, since a bad index can cost a card its context."""
    ids = torch.as_tensor(values, dtype=torch.int64)
    if ids.min() < 0 or ids.max() >= limit:
        raise PolystageError(f"A {name} id is outside the codebook. Give ids from 0 to {limit - 1}.")
    return ids


@dataclass(eq=False)
class SparkCodec(CodecStage):
    """Jobs are ``{"semantic": ids, "voice": ids, "keep": [first, stop]}``."""

    frames: ClassVar[str] = "semantic"

    spec: BiCodecSpec

    @property
    def unused(self) -> tuple[str, ...]:
        return (*UNUSED, _ENCODER)

    def decoder(self, builder: WeightBuilder) -> BiCodecDecoder:
        return BiCodecDecoder(self.spec, builder)

    def dummy_frames(self, count: int) -> CodecJob:
        return {"semantic": [0] * count, "voice": [0] * self.spec.voice_tokens}


def codec_stage(source: Source) -> SparkCodec:
    """``source`` is the model's root."""
    spec = read_bicodec(source)
    return SparkCodec(CODEC, source.within(FOLDER), torch.float32, None, spec.sample_rate, spec.generator.hop, spec)
