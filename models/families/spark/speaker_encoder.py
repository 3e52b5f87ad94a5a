"""The speaker encoder, from a mel spectrogram to a voice's ids: ECAPA, a perceiver and finite scalar quantisation."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from polystage.models.families.spark.codec_config import DIGITS, LEVELS, BiCodecSpec
from polystage.models.layers.convolution import Convolutions, reader
from polystage.models.layers.encoder import Linear
from polystage.models.layers.receptive_field import run
from polystage.models.weight_builder import WeightBuilder

# No config has these sizes.
_CHANNELS, _GROUPS, _SQUEEZED, _DILATIONS = 512, 8, 128, (2, 3, 4)
_HEADS, _HEAD_SIZE, _DEPTH = 8, 64, 2
_PLAIN = Convolutions()


class _Unit:
    """A convolution, ReLU, and then batch norm."""

    def __init__(
        self, conv: WeightBuilder, norm: WeightBuilder, inputs: int, outputs: int, taps: int, dilation: int = 1
    ) -> None:
        self.conv = _PLAIN(conv, inputs, outputs, taps, 1, dilation)
        names = ("weight", "bias", "running_mean", "running_var")
        weight, bias, mean, variance = (reader(norm, name, outputs) for name in names)

        def scale() -> Tensor:
            return weight() * (variance() + 1e-5).rsqrt()

        self.scale = norm.derived((outputs,), scale)
        self.shift = norm.derived((outputs,), lambda: bias() - mean() * scale())

    def __call__(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.shift, run([self.conv], x).relu_(), self.scale)


class _Block:
    def __init__(self, builder: WeightBuilder, dilation: int) -> None:
        self.first, self.last = (
            _Unit(builder / n / "conv", builder / n / "bn", _CHANNELS, _CHANNELS, 1) for n in (0, 2)
        )
        group = _CHANNELS // _GROUPS
        self.res2 = [
            _Unit(builder / "1.convs" / n, builder / "1.bns" / n, group, group, 3, dilation) for n in range(_GROUPS - 1)
        ]
        self.linear1 = Linear(builder / 3, {"linear1": _SQUEEZED}, _CHANNELS)
        self.linear2 = Linear(builder / 3, {"linear2": _CHANNELS}, _SQUEEZED)

    def __call__(self, x: Tensor) -> Tensor:
        groups = list(self.first(x).chunk(_GROUPS, 1))
        for number, unit in enumerate(self.res2):
            groups[number] = unit(groups[number] + groups[number - 1] if number else groups[0])
        y = self.last(torch.cat(groups, 1))
        return torch.addcmul(x, y, self.linear2(self.linear1(y.mean(0, keepdim=True)).relu_()).sigmoid_())


class _PerceiverLayer:
    def __init__(self, builder: WeightBuilder, width: int) -> None:
        heads, inner = _HEADS * _HEAD_SIZE, width * 8 // 3
        self.to_q = Linear(builder / 0, {"to_q": heads}, width, bias=False)
        self.to_kv = Linear(builder / 0, {"to_kv": 2 * heads}, width, bias=False)
        self.to_out = Linear(builder / 0, {"to_out": width}, heads, bias=False)
        self.up, self.down = Linear(builder / 1, {"0": 2 * inner}, width), Linear(builder / 1, {"2": width}, inner)

    def __call__(self, latents: Tensor, context: Tensor) -> Tensor:
        parts = (self.to_q(latents), *self.to_kv(torch.cat([latents, context])).chunk(2, 1))
        q, k, v = (each.view(1, -1, _HEADS, _HEAD_SIZE).transpose(1, 2) for each in parts)
        latents = latents + self.to_out(F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1))
        value, gate = self.up(latents).chunk(2, 1)
        return latents + self.down(value * F.gelu(gate))


class SpeakerEncoder:
    def __init__(self, spec: BiCodecSpec, builder: WeightBuilder) -> None:
        ecapa, perceiver = builder / "speaker_encoder", builder / "perceiver_sampler"
        width, joined = spec.voice_width, len(_DILATIONS) * _CHANNELS
        self.layer1 = _Unit(ecapa / "layer1.conv", ecapa / "layer1.bn", spec.mel.bands, _CHANNELS, 5)
        self.blocks = [_Block(ecapa / f"layer{n}.se_res2block", each) for n, each in enumerate(_DILATIONS, 2)]
        self.conv = Linear(ecapa, {"conv": joined}, joined, 1)
        self.proj_context = Linear(perceiver, {"proj_context": width}, joined)
        self.latents = perceiver.tensor("latents", spec.voice_tokens, width)
        self.layers = [_PerceiverLayer(perceiver / "layers" / number, width) for number in range(_DEPTH)]
        self.gamma = perceiver.tensor("norm.gamma", width)
        self.project_in = Linear(builder / "quantizer", {"project_in": DIGITS}, width)
        self._places = builder.derived((DIGITS,), lambda: LEVELS ** torch.arange(DIGITS))

    def __call__(self, mel: Tensor) -> Tensor:
        half = (LEVELS - 1) / 2 * 1.001
        bounded = half * torch.tanh(self.unrounded(mel) + math.atanh(0.5 / half)) - 0.5
        return ((bounded.round() + LEVELS // 2) * self._places).sum(1).long()

    def unrounded(self, mel: Tensor) -> Tensor:
        """[voice tokens, digits]."""
        outputs = [self.layer1(mel)]
        for block in self.blocks:
            outputs.append(block(outputs[-1]))
        context, latents = self.proj_context(self.conv(torch.cat(outputs[1:], 1)).relu_()), self.latents
        for layer in self.layers:
            latents = layer(latents, context)
        return self.project_in(F.normalize(latents) * math.sqrt(latents.shape[1]) * self.gamma)
