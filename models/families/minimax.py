"""MiniMax M2: queries and keys normalised across all heads, and experts chosen by sigmoid scores and a bias."""

import dataclasses

from polystage.models.config import Config
from polystage.models.decoder import DecoderSpec, LayerSpec
from polystage.models.families.deepseek_moe import mtp_layers
from polystage.models.families.llama import per_layer, read_attention, read_decoder
from polystage.models.families.mixtral import read_mixtral_experts
from polystage.platforms.reference.rowwise import Scoring

# Settings of MiniMax's own implementation, with the values that the published models have.
_FIXED = {
    "layernorm_full_attention_beta": 1,
    "layernorm_mlp_beta": 1,
    "qk_norm_type": "per_layer",
    "scoring_func": "sigmoid",
    "use_qk_norm": True,
    "use_routing_bias": True,
}


def minimax_m2(config: Config) -> DecoderSpec:
    for key, value in _FIXED.items():
        config.expect(key, value)
    if set(config.items("attn_type_list", int)) - {1}:
        raise config.refuse("attn_type_list", "polystage implements only full attention, 1, here")
    attention = dataclasses.replace(
        read_attention(config, kv_heads=8, head_size=128),
        qk_norm_eps=config.number("rms_norm_eps", 1e-6),
        qk_norm_across_heads=True,
    )
    experts = dataclasses.replace(
        read_mixtral_experts(config), scoring=Scoring(sigmoid=True), choice_bias=True, float32_router=True
    )
    turning = config.count("rotary_dim", attention.head_size)
    if turning > attention.head_size or turning % 2:
        raise config.refuse("rotary_dim", f"must be even, and at most head_dim, {attention.head_size}")
    layers = [LayerSpec(mixer, experts) for mixer in per_layer(config, attention)]
    spec = read_decoder(config, layers, context=196_608, theta=5e6, share=turning / attention.head_size)
    return dataclasses.replace(spec, feed_forward_name="block_sparse_moe", unused=mtp_layers(config, "num_mtp_modules"))
