"""Stacks of ConvNeXt blocks, which both of BiCodec's directions are built on."""

import functools
from collections.abc import Callable, Sequence

import torch.nn.functional as F
from torch import Tensor

from polystage.models.families.spark.codec_config import VocosSpec
from polystage.models.layers.audio_codec import CONVNEXT_EPS, ConvNeXt
from polystage.models.layers.convolution import Convolutions
from polystage.models.layers.encoder import LayerNorm, Linear
from polystage.models.layers.receptive_field import FunctionLayer, TemporalLayer, followed, preceded
from polystage.models.weight_builder import WeightBuilder

_PLAIN = Convolutions()


class _Stack:
    def __init__(self, builder: WeightBuilder, spec: VocosSpec, inputs: int, depth: int) -> None:
        self.embed = _PLAIN(builder / "embed", inputs, spec.width, 7)
        self.convnext = [ConvNeXt(builder / "convnext" / n, _PLAIN, spec.width, spec.inner) for n in range(depth)]
        self.final_layer_norm = LayerNorm(builder / "final_layer_norm", spec.width, CONVNEXT_EPS)
        self.norm_names = ["norm", *(f"convnext.{number}.norm" for number in range(depth))]

    def layers(self, norms: Sequence[Callable[[Tensor], Tensor]]) -> list[TemporalLayer]:
        blocks = [block.layer(norm) for block, norm in zip(self.convnext, norms[1:], strict=True)]
        return [followed(self.embed, norms[0]), *blocks, FunctionLayer(self.final_layer_norm)]


def vocos(builder: WeightBuilder, spec: VocosSpec, inputs: int, depth: int) -> list[TemporalLayer]:
    stack = _Stack(builder, spec, inputs, depth)
    return stack.layers([LayerNorm(builder / name, spec.width, CONVNEXT_EPS) for name in stack.norm_names])


def resamplers(builder: WeightBuilder, spec: VocosSpec) -> list[TemporalLayer]:
    """At a ratio of one, each of a resampler's three paths passes its input on, and they are added."""
    layers: list[TemporalLayer] = []
    for number in range(spec.resamplers):
        first, *rest = vocos(builder / number / 1, spec, spec.width, 2)
        layers += [preceded(lambda x: 3 * x, first), *rest]
    return layers


class ConditionedVocos:
    """Its norms' weights and biases are linear in the speaker vector."""

    def __init__(self, builder: WeightBuilder, spec: VocosSpec, condition: int) -> None:
        self._stack, self._width = _Stack(builder, spec, spec.width, spec.layers), spec.width
        names = [f"{name}.{part}" for name in self._stack.norm_names for part in ("scale", "shift")]
        self.styles = Linear(builder, dict.fromkeys(names, spec.width), condition)

    @property
    def shape(self) -> list[TemporalLayer]:
        """Layers with the same reach, for no speaker."""
        return [self._stack.embed, *(block.dwconv for block in self._stack.convnext)]

    def layers(self, speaker: Tensor) -> list[TemporalLayer]:
        norm = functools.partial(F.layer_norm, normalized_shape=(self._width,), eps=CONVNEXT_EPS)
        styles = self.styles(speaker).view(-1, 2, self._width).unbind()
        return self._stack.layers([functools.partial(norm, weight=each[0], bias=each[1]) for each in styles])
