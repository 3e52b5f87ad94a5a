"""BiCodec's encoder: from a recording to its semantic ids and its voice's ids."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from polystage.models.checkpoint.files import CheckpointFiles
from polystage.models.checkpoint.source import Source
from polystage.models.codec import REFERENCE, ReferenceStage, Samples
from polystage.models.families.spark.audio_features import level, mel_spectrogram
from polystage.models.families.spark.codec_config import FOLDER, UNUSED, BiCodecSpec, read_bicodec
from polystage.models.families.spark.speaker_encoder import SpeakerEncoder
from polystage.models.families.spark.vocos import resamplers, vocos
from polystage.models.families.spark.wav2vec2 import Wav2Vec2, Wav2Vec2Spec, read_wav2vec2
from polystage.models.layers.audio_codec import NearestCodes
from polystage.models.layers.encoder import Linear
from polystage.models.layers.receptive_field import FunctionLayer, run
from polystage.models.weight_builder import WeightBuilder

_WAV2VEC2 = "wav2vec2-large-xlsr-53"
_DECODER = r"^(decoder|prenet|quantizer\.out_project|speaker_encoder\.(project|quantizer\.project_out))\."


class BiCodecEncoder:
    def __init__(self, spec: BiCodecSpec, features: Wav2Vec2Spec, builder: WeightBuilder) -> None:
        self._spec, self._device = spec, builder.ctx.device
        self.wav2vec2 = Wav2Vec2(features, builder / "wav2vec2")
        self.encoder = [
            *vocos(builder / "encoder.encoder", spec.encoder, spec.encoder.inputs, spec.encoder.layers),
            *resamplers(builder / "encoder.downsample", spec.encoder),
            FunctionLayer(Linear(builder / "encoder", {"project": spec.width}, spec.encoder.width)),
        ]
        self.quantizer = NearestCodes(builder / "quantizer", "in_project", spec.codes, spec.code_width, spec.width)
        self.speaker_encoder = SpeakerEncoder(spec, builder / "speaker_encoder")

    def __call__(self, samples: Samples) -> dict[str, Tensor]:
        spec = self._spec
        samples = level(samples) if spec.levelled else samples
        mel = mel_spectrogram(torch.from_numpy(np.resize(samples, spec.voice_samples)), spec.mel)
        return {
            "semantic": self.quantizer(run(self.encoder, self.wav2vec2(torch.from_numpy(samples)))),
            "voice": self.speaker_encoder(mel.to(self._device)),
        }


@dataclass(eq=False)
class SparkReference(ReferenceStage):
    """Results are ``{"semantic": ids, "voice": ids}``."""

    spec: BiCodecSpec
    features: Wav2Vec2Spec

    @property
    def files(self) -> tuple[CheckpointFiles, ...]:
        return CheckpointFiles(self.source.within(FOLDER)), CheckpointFiles.of_transformers(
            self.source.within(_WAV2VEC2), "wav2vec2."
        )

    @property
    def unused(self) -> tuple[str, ...]:
        return (*UNUSED, _DECODER, rf"^wav2vec2\.{self.features.unused}")

    def encoder(self, builder: WeightBuilder) -> BiCodecEncoder:
        return BiCodecEncoder(self.spec, self.features, builder)


def reference_stage(source: Source) -> SparkReference:
    """``source`` is the model's root."""
    spec = read_bicodec(source)
    features = read_wav2vec2(source.within(_WAV2VEC2), spec.sample_rate, spec.encoder.inputs)
    return SparkReference(REFERENCE, source, torch.float32, None, spec.sample_rate, spec, features)
