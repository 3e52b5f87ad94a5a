"""wav2vec2, as far as the last of the hidden states that BiCodec reads."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from polystage.models.checkpoint.source import Source
from polystage.models.config import Config
from polystage.models.layers.convolution import DirectConvolution, kernel_reader, patches
from polystage.models.layers.encoder import LayerNorm, Linear, attend_within
from polystage.models.layers.receptive_field import FunctionLayer, ReceptiveField, TemporalLayer, followed, run
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.errors import PolystageError

AVERAGED = (11, 14, 16)  # hidden states, each counted by the layers before it


@dataclass(frozen=True)
class Wav2Vec2Spec:
    convolutions: tuple[tuple[int, int, int], ...]  # channels, taps and stride
    width: int
    heads: int
    inner: int
    layers: int
    eps: float
    position_taps: int
    position_groups: int
    standardized: bool  # whether a clip is brought to zero mean and unit variance

    @property
    def unused(self) -> str:
        """Later layers, and the heads that it was trained with."""
        later = "|".join(map(str, range(AVERAGED[-1], self.layers)))
        return rf"(encoder\.(layers\.({later})|layer_norm)\.|(quantizer|project_q|project_hid)\.|masked_spec_embed$)"


def read_wav2vec2(source: Source, sample_rate: int, width: int) -> Wav2Vec2Spec:
    config, processor = (_config(source, name) for name in ("config.json", "preprocessor_config.json"))
    processor.expect("sampling_rate", sample_rate)
    config.choice("model_type", "wav2vec2")
    config.choice("hidden_act", "gelu")
    config.choice("feat_extract_activation", "gelu")
    config.expect("hidden_size", width)
    config.expect("add_adapter", False)
    config.expect("adapter_attn_dim", None)
    for key, value in (("feat_extract_norm", "layer"), ("do_stable_layer_norm", True), ("conv_bias", True)):
        if config.get(key) != value:
            raise config.refuse(key, "polystage implements only the layout of XLSR-53")
    channels, taps, strides = (config.items(key, int) for key in ("conv_dim", "conv_kernel", "conv_stride"))
    if not 0 < len(channels) == len(taps) == len(strides) or min(channels + taps + strides) < 1:
        raise config.refuse("conv_dim", "it, conv_kernel and conv_stride must list as many positive numbers")
    for key in ("num_attention_heads", "num_conv_pos_embedding_groups"):
        if width % config.count(key):
            raise config.refuse(key, f"must divide hidden_size, {width}")
    config.refuse_unread()
    return Wav2Vec2Spec(
        convolutions=tuple(zip(channels, taps, strides, strict=True)),
        width=width,
        heads=config.count("num_attention_heads"),
        inner=config.count("intermediate_size"),
        layers=config.count("num_hidden_layers", least=AVERAGED[-1] + 1),
        eps=config.number("layer_norm_eps", 1e-5),
        position_taps=config.count("num_conv_pos_embeddings"),
        position_groups=config.count("num_conv_pos_embedding_groups"),
        standardized=processor.flag("do_normalize", True),
    )


def _config(source: Source, name: str) -> Config:
    if (values := source.json(name)) is None:
        raise PolystageError(f"{source.name} has no {source.subfolder}{name}. Restore it from the model's source.")
    return Config(values, file=source.subfolder + name)


def _feature_layer(builder: WeightBuilder, inputs: int, outputs: int, taps: int, stride: int) -> TemporalLayer:
    weight = kernel_reader(builder / "conv", outputs, inputs, taps, normed=False)
    conv = DirectConvolution(
        builder, weight, builder.tensor("conv.bias", outputs), inputs, taps, 1, ReceptiveField(taps, stride=stride)
    )
    norm = LayerNorm(builder / "layer_norm", outputs, 1e-5)
    return followed(conv, lambda x: F.gelu(norm(x)))


class _Positions:
    """Adds a grouped convolution of its input to it."""

    def __init__(self, spec: Wav2Vec2Spec, builder: WeightBuilder) -> None:
        taps, self._group = spec.position_taps, spec.width // spec.position_groups
        weight = kernel_reader(builder, spec.width, self._group, taps, normed=True, axis=2)

        def groups() -> Iterator[Tensor]:
            return (each.mT.flatten(1) for each in weight().split(self._group))

        self.reach, self.width = ReceptiveField(taps, taps // 2, (taps - 1) // 2), taps * self._group
        self.weights = builder.derived_matrices(spec.position_groups, self._group, self.width, groups)
        self.bias = builder.tensor("bias", spec.width)

    def __call__(self, x: Tensor) -> Tensor:
        groups = zip(self.weights, x.split(self._group, 1), strict=True)
        y = torch.cat([weight(patches(part, self.reach.span)) for weight, part in groups], 1)
        return F.gelu(y.add_(self.bias)).add_(x.narrow(0, self.reach.left, len(y)))


class _Layer:
    def __init__(self, spec: Wav2Vec2Spec, builder: WeightBuilder) -> None:
        self._heads, width = spec.heads, spec.width
        self.layer_norm = LayerNorm(builder / "layer_norm", width, spec.eps)
        self.qkv_proj = Linear(builder / "attention", dict.fromkeys(("q_proj", "k_proj", "v_proj"), width), width)
        self.out_proj = Linear(builder / "attention", {"out_proj": width}, width)
        self.final_layer_norm = LayerNorm(builder / "final_layer_norm", width, spec.eps)
        self.intermediate_dense = Linear(builder / "feed_forward", {"intermediate_dense": spec.inner}, width)
        self.output_dense = Linear(builder / "feed_forward", {"output_dense": width}, spec.inner)

    def __call__(self, x: Tensor) -> None:
        q, k, v = self.qkv_proj(self.layer_norm(x)).view(len(x), 3 * self._heads, -1).chunk(3, 1)
        x += self.out_proj(attend_within(q, k, v, [len(x)]))
        x += self.output_dense(F.gelu(self.intermediate_dense(self.final_layer_norm(x))))


class Wav2Vec2:
    def __init__(self, spec: Wav2Vec2Spec, builder: WeightBuilder) -> None:
        self._spec, self._device = spec, builder.ctx.device
        self.front: list[TemporalLayer] = []
        channels = 1
        for number, (outputs, taps, stride) in enumerate(spec.convolutions):
            layer = builder / "feature_extractor.conv_layers" / number
            self.front.append(_feature_layer(layer, channels, outputs, taps, stride))
            channels = outputs
        self.front += [
            FunctionLayer(LayerNorm(builder / "feature_projection.layer_norm", channels, spec.eps)),
            FunctionLayer(Linear(builder / "feature_projection", {"projection": spec.width}, channels)),
            _Positions(spec, builder / "encoder.pos_conv_embed.conv"),
        ]
        self.layers = [_Layer(spec, builder / "encoder.layers" / number) for number in range(AVERAGED[-1])]

    def __call__(self, samples: Tensor) -> Tensor:
        """From a clip on the host to the mean of the ``AVERAGED`` states, [frames, width]."""
        if self._spec.standardized:
            samples = (samples - samples.mean()) / (samples.var(correction=0) + 1e-7).sqrt()
        x = run(self.front, samples[:, None].to(self._device))
        total = torch.zeros_like(x)
        for done, layer in enumerate(self.layers, 1):
            layer(x)
            if done in AVERAGED:
                total += x
        return total / len(AVERAGED)
