"""gpt-oss: attention with sinks, windowed in every other layer, and experts with biases and a clamped activation."""

import dataclasses

from polystage.models.config import Config
from polystage.models.decoder import DecoderSpec, LayerSpec
from polystage.models.families.llama import per_layer, read_attention, read_decoder, read_experts
from polystage.platforms.reference.activation import Activation


def gpt_oss(config: Config) -> DecoderSpec:
    if "rope_parameters" not in config and "rope_scaling" not in config:
        raise config.refuse("rope_scaling", "must give this model's YaRN settings; restore it from the model's source")
    bias, window = config.flag("attention_bias", True), config.count("sliding_window", 128)
    attention = read_attention(config, kv_heads=8, head_size=64)
    attention = dataclasses.replace(attention, qkv_bias=bias, output_bias=bias, sinks=True)
    count_key = config.spelling("num_local_experts", "num_experts")
    top_key = config.spelling("num_experts_per_tok", "experts_per_token")
    # A softmax over the chosen logits is a softmax over all of them, renormalised.
    experts = dataclasses.replace(
        read_experts(config, count_key, config.count("intermediate_size"), normalize=True, top_key=top_key),
        activation=Activation(config.number("swiglu_alpha", 1.702), limit=config.number("swiglu_limit", 7), shift=1.0),
        bias=True,
        interleaved=True,
    )
    layers = [LayerSpec(mixer, experts) for mixer in per_layer(config, attention, window, full_every=2)]
    return read_decoder(config, layers, context=131_072, theta=150_000, eps=1e-5)
