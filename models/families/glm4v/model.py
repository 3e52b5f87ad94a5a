"""The family's stages, read from its config."""

import dataclasses

from polystage.models.checkpoint.quantization import read_quantization
from polystage.models.checkpoint.source import Source
from polystage.models.config import Config
from polystage.models.decoder import DecoderSpec, LayerSpec
from polystage.models.families.glm4v.image_processing import read_vision
from polystage.models.families.glm4v.vision_tower import TowerStage, read_tower
from polystage.models.families.llama import per_layer, read_attention
from polystage.models.layers.feed_forward import DenseSpec
from polystage.models.layers.rotary import read_rotary
from polystage.models.model import Model
from polystage.models.stage import DecoderStage
from polystage.models.vision import STAGE


def glm4v(source: Source, config: Config) -> Model:
    quantization = read_quantization(config)
    # The first releases have the decoder's keys at the top.
    text = config.section("text_config") if "text_config" in config else config
    spec = _decoder(text, text.flag("tie_word_embeddings") or config.flag("tie_word_embeddings"))
    dtype = text.dtype if "dtype" in text or "torch_dtype" in text else config.dtype
    tower = read_tower(config.section("vision_config"), spec.hidden_size)
    vision = read_vision(source, config.count("image_token_id", 151_343, least=0), tower.shape)
    return Model.of(
        source,
        TowerStage(STAGE, source, dtype, quantization, tower, vision, tensors=r"model\.visual\."),
        DecoderStage("language", source, dtype, quantization, spec, tensors=r"(?!model\.visual\.)"),
        vision=vision,
    )


def _decoder(config: Config, tied: bool) -> DecoderSpec:
    config.choice("hidden_act", "silu")
    config.expect("attention_bias", True)
    attention = dataclasses.replace(read_attention(config, kv_heads=2), qkv_bias=True)
    dense = DenseSpec(config.count("intermediate_size"))
    rotary = read_rotary(config, attention.head_size, context=32_768, theta=10_000, share=0.5, axes=3)
    spec = DecoderSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        norm_eps=config.number("rms_norm_eps", 1e-5),
        tied=tied,
        rotary=dataclasses.replace(rotary, interleaved=True),
        layers=tuple(LayerSpec(mixer, dense) for mixer in per_layer(config, attention)),
        normed_updates=True,
        prefix="model.language_model",
    )
    config.refuse_unread()
    return spec
