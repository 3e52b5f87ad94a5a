"""GraniteMoE: Llama's layers with experts, and four multipliers."""

import dataclasses

from polystage.models.config import Config
from polystage.models.decoder import DecoderSpec, LayerSpec
from polystage.models.families.llama import per_layer, read_attention, read_decoder, read_experts, with_biases


def granite_moe(config: Config) -> DecoderSpec:
    attention = with_biases(config, read_attention(config))
    attention = dataclasses.replace(attention, scale=config.number("attention_multiplier", 1))
    # A softmax over the chosen logits is a softmax over all of them, renormalised.
    experts = read_experts(config, "num_local_experts", config.count("intermediate_size"), normalize=True)
    return dataclasses.replace(
        read_decoder(config, [LayerSpec(mixer, experts) for mixer in per_layer(config, attention)], context=2048),
        embedding_scale=config.number("embedding_multiplier", 1),
        residual_scale=config.number("residual_multiplier", 1),
        logit_divisor=config.number("logits_scaling", 1),
        feed_forward_name="block_sparse_moe",
    )
