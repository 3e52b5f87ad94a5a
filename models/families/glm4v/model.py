"""The families' stages, read from their configs."""

import dataclasses
from collections.abc import Callable

from polystage.models.checkpoint.source import Source
from polystage.models.config import Config
from polystage.models.decoder import DecoderSpec, LayerSpec
from polystage.models.families.glm4_moe import glm4_moe
from polystage.models.families.glm4v.image_processing import read_vision
from polystage.models.families.glm4v.vision_tower import read_glm_tower
from polystage.models.families.llama import per_layer, read_attention
from polystage.models.layers.feed_forward import DenseSpec
from polystage.models.layers.rotary import read_rotary
from polystage.models.model import Model
from polystage.models.vision_tower import with_tower


def glm4v(source: Source, config: Config) -> Model:
    return _glm(source, config, _decoder, image_token=151_343)


def glm4v_moe(source: Source, config: Config) -> Model:
    def read(text: Config) -> DecoderSpec:
        text.expect("use_qk_norm", False)
        return glm4_moe(text, qkv_bias=True, axes=3)

    return _glm(source, config, read, image_token=151_363)


def _glm(source: Source, config: Config, read: Callable[[Config], DecoderSpec], image_token: int) -> Model:
    # The first releases have the decoder's keys at the top.
    text = config.section("text_config") if "text_config" in config else config
    tied = text.flag("tie_word_embeddings") or config.flag("tie_word_embeddings")
    spec = dataclasses.replace(read(text), tied=tied, prefix="model.language_model")
    dtype = text.dtype if "dtype" in text or "torch_dtype" in text else config.dtype
    tower = read_glm_tower(config.section("vision_config"), spec.hidden_size)
    model = with_tower(source, config, dtype, spec, tower, read_vision(source, config, tower.shape, image_token))
    text.refuse_unread()
    return model


def _decoder(config: Config) -> DecoderSpec:
    config.choice("hidden_act", "silu")
    config.expect("attention_bias", True)
    attention = dataclasses.replace(read_attention(config, kv_heads=2), qkv_bias=True)
    dense = DenseSpec(config.count("intermediate_size"))
    rotary = read_rotary(config, attention.head_size, context=32_768, theta=10_000, share=0.5, axes=3)
    return DecoderSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        norm_eps=config.number("rms_norm_eps", 1e-5),
        tied=config.flag("tie_word_embeddings"),
        rotary=dataclasses.replace(rotary, interleaved=True),
        layers=tuple(LayerSpec(mixer, dense) for mixer in per_layer(config, attention)),
        normed_updates=True,
    )
