"""Qwen2, with biased queries, keys and values; Qwen3, which normalises queries and keys; and Qwen3-MoE."""

import dataclasses
from typing import Any

from polystage.models.config import Config
from polystage.models.decoder import DecoderSpec, LayerSpec
from polystage.models.families.llama import (
    per_layer,
    read_attention,
    read_decoder,
    read_experts,
    read_window,
    with_biases,
)
from polystage.models.layers.attention import AttentionSpec
from polystage.models.layers.feed_forward import DenseSpec

_DEFAULTS: dict[str, Any] = {"context": 32_768}  # for ``read_decoder``. A vision-language family gives others


def _window(config: Config) -> int:
    if config.flag("use_sliding_window"):
        return read_window(config)
    config.get("sliding_window")
    return 0


def _normalised(config: Config, attention: AttentionSpec) -> AttentionSpec:
    config.expect("use_qk_norm", True)  # Qwen3-Coder spells it out
    return dataclasses.replace(with_biases(config, attention), qk_norm_eps=config.number("rms_norm_eps", 1e-6))


def _dense(config: Config, attention: AttentionSpec, defaults: dict[str, Any]) -> DecoderSpec:
    mixers = per_layer(config, attention, _window(config), config.count("max_window_layers", 28, least=0))
    dense = DenseSpec(config.count("intermediate_size"))
    return read_decoder(config, [LayerSpec(mixer, dense) for mixer in mixers], **_DEFAULTS | defaults)


def qwen2(config: Config, **defaults: Any) -> DecoderSpec:
    config.get("attention_bias")  # whatever it says, the tensors decide: a missing or extra bias is refused by name
    return _dense(config, dataclasses.replace(read_attention(config, kv_heads=32), qkv_bias=True), defaults)


def qwen3(config: Config, **defaults: Any) -> DecoderSpec:
    return _dense(config, _normalised(config, read_attention(config, kv_heads=32, head_size=128)), defaults)


def qwen3_moe(config: Config, normalize: bool = False, **defaults: Any) -> DecoderSpec:
    mixers = per_layer(config, _normalised(config, read_attention(config, kv_heads=4)), _window(config))
    count_key = config.spelling("num_experts", "num_local_experts")
    normalize = config.flag("norm_topk_prob", normalize)
    experts = read_experts(config, count_key, config.count("moe_intermediate_size"), normalize)
    dense = DenseSpec(config.count("intermediate_size", 6144))
    every, plain = config.count("decoder_sparse_step", 1), config.items("mlp_only_layers", int)
    layers = [
        LayerSpec(mixer, dense if number in plain or (number + 1) % every else experts)
        for number, mixer in enumerate(mixers)
    ]
    return read_decoder(config, layers, **_DEFAULTS | defaults)
