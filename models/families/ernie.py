"""ERNIE 4.5, dense and with experts: Llama's layers, rotating adjacent channels."""

import dataclasses

from polystage.models.config import Config
from polystage.models.decoder import DecoderSpec, LayerSpec, MtpSpec
from polystage.models.families.llama import per_layer, read_attention, read_decoder, read_experts
from polystage.models.layers.feed_forward import DenseSpec

# Settings of Paddle's implementation, with the values that the published models have.
_FIXED = {
    "use_rmsnorm": True,
    "compression_ratio": 1,
    "moe_gate_act": "softmax",
    "moe_group_experts": False,
    "moe_norm_gate_logits": True,
    "moe_norm_min": 1e-12,
}


def _decoder(config: Config, layers: list[LayerSpec]) -> DecoderSpec:
    for key, value in _FIXED.items():
        config.expect(key, value)
    spec = read_decoder(config, layers, context=131_072, theta=500_000, eps=1e-5, tied=True)
    # Its feed-forward is dense in any model, and its output goes through the decoder's last norm.
    drafting = LayerSpec(layers[0].mixer, DenseSpec(config.count("intermediate_size"), config.flag("use_bias")))
    mtp = MtpSpec(drafting, *(f"{{}}.mtp_{each}.0" for each in ("block", "emb_norm", "hidden_norm", "linear_proj")))
    return dataclasses.replace(
        spec,
        rotary=dataclasses.replace(spec.rotary, interleaved=True),
        paddle_prefix="ernie",
        unused=(r"(^|\.)mtp_(block|emb_norm|hidden_norm|linear_proj)\.",),  # multi-token prediction
        mtp=mtp if config.count("num_nextn_predict_layers", 0, least=0) else None,
    )


def ernie(config: Config) -> DecoderSpec:
    bias = config.flag("use_bias")
    attention = read_attention(config, kv_heads=2, head_size=None if "head_dim" in config.values else 128)
    mixers = per_layer(config, dataclasses.replace(attention, qkv_bias=bias, output_bias=bias))
    dense = DenseSpec(config.count("intermediate_size"), bias)
    return _decoder(config, [LayerSpec(mixer, dense) for mixer in mixers])


def ernie_moe(config: Config) -> DecoderSpec:
    config.expect("use_bias", False)
    mixers = per_layer(config, read_attention(config, kv_heads=4))
    width = config.count("moe_intermediate_size")
    count_key, top_key = (
        config.spelling("moe_num_experts", "num_experts"),
        config.spelling("moe_k", "num_experts_per_tok"),
    )
    experts = dataclasses.replace(
        read_experts(config, count_key, width, normalize=True, top_key=top_key),
        shared_width=width * config.count("moe_num_shared_experts", 2, least=0),
        choice_bias=config.flag("moe_use_aux_free", True),
        float32_router=True,
    )
    dense = DenseSpec(config.count("intermediate_size"))
    first, last = config.count("moe_layer_start_index", 1, least=0), config.count("moe_layer_end_index", -1, least=-1)
    sparse, every = range(first, len(mixers) if last < 0 else last + 1), config.count("moe_layer_interval", 1)
    layers = [
        LayerSpec(mixer, experts if number in sparse and (number + 1) % every == 0 else dense)
        for number, mixer in enumerate(mixers)
    ]
    return _decoder(config, layers)
