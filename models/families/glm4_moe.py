"""GLM-4.5 to 4.7: attention that rotates half of each head, and DeepSeek's experts."""

import dataclasses
from typing import Any

from polystage.models.config import Config
from polystage.models.decoder import DecoderSpec, LayerSpec
from polystage.models.families.deepseek_moe import mtp_layers, read_feed_forwards, read_mtp
from polystage.models.families.llama import per_layer, read_attention, read_decoder


def glm4_moe(config: Config, qkv_bias: bool = False, **rotary: Any) -> DecoderSpec:
    """``qkv_bias`` is the default of ``attention_bias``, and any more arguments are for ``read_rotary``."""
    eps = config.number("rms_norm_eps", 1e-5)
    attention = dataclasses.replace(
        read_attention(config, kv_heads=8),
        qkv_bias=config.flag("attention_bias", qkv_bias),
        qk_norm_eps=eps if config.flag("use_qk_norm") else None,
    )
    layers = list(map(LayerSpec, per_layer(config, attention), read_feed_forwards(config)))
    spec = read_decoder(config, layers, context=131_072, eps=eps, share=0.5, **rotary)
    return dataclasses.replace(spec, unused=mtp_layers(config), mtp=read_mtp(config, layers[-1]))
