"""The codec's config. It is not published with the weights, so each default here is the published model's."""

import math
from dataclasses import dataclass

from polystage.models.checkpoint.files import CheckpointFiles
from polystage.models.checkpoint.source import Source
from polystage.models.config import Config
from polystage.models.layers.audio_codec import GeneratorSpec
from polystage.models.layers.convolution import Convolutions

_FILE = "codec-config.yaml"
BUFFERS = r"\.(freqs_cis|causal_mask)$"
PLAIN, NORMED = (Convolutions(causal=True, normed=normed, module="conv") for normed in (False, True))


@dataclass(frozen=True)
class TransformerSpec:
    layers: int
    width: int
    heads: int
    head_size: int
    inner: int
    window: int  # the rows that one attends to, itself included
    base: float
    eps: float


@dataclass(frozen=True)
class CodecSpec:
    sample_rate: int
    encoder_channels: int  # doubled at each stride
    encoder_strides: tuple[int, ...]
    encoder_transformers: tuple[TransformerSpec, ...]  # one after each stride, most of them with no layers
    factors: tuple[int, ...]  # the quantiser's own strides
    pre_module: TransformerSpec
    post_module: TransformerSpec
    width: int
    codebooks: dict[str, int]  # the size of each, by its module's name. The semantic one is first
    code_width: int
    generator: GeneratorSpec

    @property
    def hop(self) -> int:
        return self.generator.hop * math.prod(self.factors)


def codec_files(source: Source) -> tuple[CheckpointFiles, ...]:
    return (CheckpointFiles(source, "codec.pth", strip="generator."),)


def read_codec(source: Source) -> CodecSpec:
    config = Config(source.yaml(_FILE) or {}, file=_FILE)
    quantizer, general = config.section("quantizer"), config.section("transformer_general_config")
    config.expect("causal", True)
    channels, down = config.count("encoder_dim", 64), _numbers(config, "encoder_rates", (2, 4, 8, 8))
    up, width = _numbers(config, "decoder_rates", (8, 8, 4, 2)), channels << len(down)
    if math.prod(up) != math.prod(down):
        raise config.refuse("decoder_rates", f"their product must be that of encoder_rates, {math.prod(down)}")
    depths = _numbers(config, "encoder_transformer_layers", (0, 0, 0, 4), least=0)
    if len(depths) != len(down):
        raise config.refuse("encoder_transformer_layers", "must have a number for each of encoder_rates")
    config.expect("latent_dim", width)
    if quantizer.count("input_dim", 1024) != width:
        raise quantizer.refuse("input_dim", f"the encoder gives {width} channels")
    codebooks = {"semantic_quantizer.quantizers.0": quantizer.count("semantic_codebook_size", 4096)}
    for number in range(quantizer.count("n_codebooks", 9)):
        codebooks[f"quantizer.quantizers.{number}"] = quantizer.count("codebook_size", 1024)
    window, widths = general.count("window_size", 512), [channels << n for n in range(1, len(down) + 1)]
    return CodecSpec(
        sample_rate=config.count("sample_rate", 44_100),
        encoder_channels=channels,
        encoder_strides=down,
        encoder_transformers=tuple(
            _transformer(general, depth, each, each // 64, 3 * each, window)
            for depth, each in zip(depths, widths, strict=True)
        ),
        factors=_numbers(quantizer, "downsample_factor", (2, 2)),
        pre_module=_module(quantizer.section("pre_module"), width),
        post_module=_module(quantizer.section("post_module"), width),
        width=width,
        codebooks=codebooks,
        code_width=quantizer.count("codebook_dim", 8),
        generator=GeneratorSpec(
            width, config.count("decoder_dim", 1536, least=1 << len(up)), up, tuple(2 * each for each in up)
        ),
    )


def _numbers(config: Config, key: str, default: tuple[int, ...], least: int = 1) -> tuple[int, ...]:
    values = tuple(config.items(key, int)) or default
    if min(values) < least:
        raise config.refuse(key, f"each must be at least {least}")
    return values


def _module(module: Config, width: int) -> TransformerSpec:
    config = module.section("config")
    module.expect("causal", True)
    module.expect("input_dim", width)
    config.expect("dim", width)
    layers, heads, inner = (
        config.count("n_layer", 8),
        config.count("n_head", 16),
        config.count("intermediate_size", 3072),
    )
    return _transformer(config, layers, width, heads, inner, module.count("window_size", 128))


def _transformer(config: Config, layers: int, width: int, heads: int, inner: int, window: int) -> TransformerSpec:
    config.choice("pos_embed_type", "rope")
    if config.get("n_local_heads", -1) not in (-1, heads):
        raise config.refuse("n_local_heads", "polystage implements only a key for every head here")
    base, eps = config.number("rope_base", 10_000), config.number("norm_eps", 1e-5)
    return TransformerSpec(layers, width, heads, config.count("head_dim", 64), inner, window, base, eps)
