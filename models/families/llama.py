"""Llama and Mistral, and the reading of the keys that most other families share with them."""

import dataclasses
from typing import Any

from polystage.models.config import LAYER_TYPES, Config
from polystage.models.decoder import DecoderSpec, LayerSpec
from polystage.models.layers.attention import AttentionSpec
from polystage.models.layers.feed_forward import DenseSpec, ExpertsSpec
from polystage.models.layers.rotary import read_rotary


def read_attention(config: Config, kv_heads: int | None = None, head_size: int | None = None) -> AttentionSpec:
    """The arguments are the family's defaults."""
    heads = config.count("num_attention_heads")
    kv_heads = config.count(
        "num_key_value_heads", heads if "num_key_value_heads" in config.values else kv_heads or heads
    )
    if heads % kv_heads:
        raise config.refuse("num_attention_heads", f"must be a multiple of num_key_value_heads, {kv_heads}")
    head_size = config.count("head_dim", head_size or config.count("hidden_size") // heads)
    return AttentionSpec(heads, kv_heads, head_size, scale=head_size**-0.5)


def with_biases(config: Config, attention: AttentionSpec) -> AttentionSpec:
    bias = config.flag("attention_bias")
    return dataclasses.replace(attention, qkv_bias=bias, output_bias=bias)


def read_experts(
    config: Config, count_key: str, width: int, normalize: bool, top_key: str = "num_experts_per_tok"
) -> ExpertsSpec:
    experts, top_k = config.count(count_key), config.count(top_key)
    if top_k > experts:
        raise config.refuse(top_key, f"there are only {experts} experts")
    return ExpertsSpec(experts, top_k, width, normalize)


def read_window(config: Config) -> int:
    """An absent ``sliding_window`` means 4096, and a null one means none."""
    return config.count("sliding_window", 0 if "sliding_window" in config.values else 4096)


def per_layer(
    config: Config, attention: AttentionSpec, window: int = 0, first_windowed: int = 0, full_every: int = 0
) -> list[AttentionSpec]:
    """Each layer's attention: ``window`` applies where ``layer_types`` says, or else from ``first_windowed`` on,
    except in the last layer of each ``full_every``.
    """
    count, kinds = config.count("num_hidden_layers"), config.items("layer_types", str)
    if kinds and (len(kinds) != count or set(kinds) - set(LAYER_TYPES)):
        raise config.refuse("layer_types", f"must say full_attention or sliding_attention for each of {count} layers")
    if "sliding_attention" in kinds and not window:
        raise config.refuse("layer_types", "no sliding window is set")
    windowed = [kind == "sliding_attention" for kind in kinds] or [
        layer >= first_windowed and not (full_every and (layer + 1) % full_every == 0) for layer in range(count)
    ]
    return [dataclasses.replace(attention, window=window * each) for each in windowed]


def read_decoder(
    config: Config,
    layers: list[LayerSpec],
    context: int,
    theta: float = 10_000,
    eps: float = 1e-6,
    tied: bool = False,
    **rotary: Any,
) -> DecoderSpec:
    """The arguments after the layers are the family's defaults, and any more are for ``read_rotary``."""
    config.choice("hidden_act", "silu", "swish")
    head_size = next(size for each in layers if (size := getattr(each.mixer, "head_size", 0)))  # not a recurrent layer
    return DecoderSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        norm_eps=config.number("rms_norm_eps", eps),
        tied=config.flag("tie_word_embeddings", tied),
        rotary=read_rotary(config, head_size, context, theta, **rotary),
        layers=tuple(layers),
    )


def llama(config: Config) -> DecoderSpec:
    mixers = per_layer(config, with_biases(config, read_attention(config)))
    dense = DenseSpec(config.count("intermediate_size"), config.flag("mlp_bias"))
    return read_decoder(config, [LayerSpec(mixer, dense) for mixer in mixers], context=2048)


def mistral(config: Config) -> DecoderSpec:
    mixers = per_layer(config, read_attention(config, kv_heads=8), read_window(config))
    dense = DenseSpec(config.count("intermediate_size"))
    return read_decoder(config, [LayerSpec(mixer, dense) for mixer in mixers], context=131_072)
