"""Mixtral: Mistral's layers, with experts."""

import dataclasses

from polystage.models.config import Config
from polystage.models.decoder import DecoderSpec, LayerSpec
from polystage.models.families.llama import per_layer, read_attention, read_decoder, read_experts
from polystage.models.layers.feed_forward import ExpertsSpec


def read_mixtral_experts(config: Config) -> ExpertsSpec:
    count_key = config.spelling("num_local_experts", "num_experts")
    experts = read_experts(config, count_key, config.count("intermediate_size"), normalize=True)
    return dataclasses.replace(experts, names=("w1", "w3", "w2"))


def mixtral(config: Config) -> DecoderSpec:
    mixers = per_layer(config, read_attention(config, kv_heads=8), config.count("sliding_window", 0))
    experts = read_mixtral_experts(config)
    spec = read_decoder(config, [LayerSpec(mixer, experts) for mixer in mixers], context=131_072, theta=1e6, eps=1e-5)
    return dataclasses.replace(spec, feed_forward_name="block_sparse_moe")
