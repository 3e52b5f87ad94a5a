"""Qwen3.5, dense and with experts: gated-delta layers, and gated attention in every few."""

import dataclasses
from collections.abc import Callable

from polystage.models.config import Config
from polystage.models.decoder import DecoderSpec, LayerSpec, MtpSpec
from polystage.models.families.llama import read_attention, read_experts, with_biases
from polystage.models.layers.attention import AttentionSpec
from polystage.models.layers.feed_forward import DenseSpec, ExpertsSpec
from polystage.models.layers.gated_delta import DeltaSpec
from polystage.models.layers.rotary import read_rotary

NESTED = "model.language_model"
_MTP_PARTS = ("layers.0", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
# Settings of other implementations, with the values that the published models have.
_FIXED = {
    "attn_output_gate": True,
    "layernorm_zero_centered_gamma": True,
    "mlp_only_layers": [],
    "norm_topk_prob": True,
    "rotary_interleaved": False,
    "shared_expert_gate": True,
    "use_qk_norm": True,
}


def dense(config: Config, axes: int = 1) -> DecoderSpec:
    return _decoder(config, DenseSpec(config.count("intermediate_size")), axes, kv_heads=4)


def moe(config: Config, axes: int = 1) -> DecoderSpec:
    config.expect("decoder_sparse_step", 1)
    if set(config.items("mlp_layer_types", str)) - {"moe", "sparse"}:
        raise config.refuse("mlp_layer_types", "polystage implements only experts in every layer here")
    experts = read_experts(config, "num_experts", config.count("moe_intermediate_size"), normalize=True)
    shared = config.count("shared_expert_intermediate_size")
    return _decoder(config, dataclasses.replace(experts, shared_width=shared, shared_gate=True), axes, kv_heads=2)


def nested(read: Callable[[Config], DecoderSpec]) -> Callable[[Config], DecoderSpec]:
    """For the published layout, where the decoder is one part of a larger model."""

    def read_nested(config: Config) -> DecoderSpec:
        text = config.section("text_config")
        spec = read(text)
        text.refuse_unread()
        return dataclasses.replace(spec, prefix=NESTED, tied=config.flag("tie_word_embeddings", spec.tied))

    return read_nested


def _decoder(config: Config, feed_forward: DenseSpec | ExpertsSpec, axes: int, kv_heads: int) -> DecoderSpec:
    for key, value in _FIXED.items():
        config.expect(key, value)
    for key in ("hidden_act", "output_gate_type"):
        config.choice(key, "silu", "swish")
    eps = config.number("rms_norm_eps", 1e-6)
    attention = with_biases(config, read_attention(config, kv_heads, head_size=256))
    attention = dataclasses.replace(attention, qk_norm_eps=eps, centered_norms=True, gated=True)
    mtp = MtpSpec(LayerSpec(attention, feed_forward), *(f"mtp.{each}" for each in _MTP_PARTS))
    return DecoderSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        norm_eps=eps,
        tied=config.flag("tie_word_embeddings"),
        rotary=read_rotary(
            config,
            attention.head_size,
            context=32_768,
            theta=10_000,
            share=0.25,
            axes=axes,
            interleaved_axes=True,
            text_only=axes == 1,
        ),
        layers=tuple(LayerSpec(mixer, feed_forward) for mixer in _mixers(config, attention, _delta(config, eps))),
        centered_norms=True,
        unused=(r"^mtp\.", r"^model\.visual\."),  # multi-token prediction, and a vision tower that is not served
        mtp=mtp if config.count("mtp_num_hidden_layers", 1, least=0) else None,
    )


def _delta(config: Config, eps: float) -> DeltaSpec:
    heads, key_heads = config.count("linear_num_value_heads", 32), config.count("linear_num_key_heads", 16)
    if heads % key_heads:
        raise config.refuse("linear_num_value_heads", f"must be a multiple of linear_num_key_heads, {key_heads}")
    sizes = config.count("linear_key_head_dim", 128), config.count("linear_value_head_dim", 128)
    wide = config.choice("mamba_ssm_dtype", "auto", "bfloat16", "float32") == "float32"
    return DeltaSpec(heads, key_heads, *sizes, config.count("linear_conv_kernel_dim", 4, least=2), eps, wide)


def _mixers(config: Config, attention: AttentionSpec, delta: DeltaSpec) -> list[AttentionSpec | DeltaSpec]:
    count, every = config.count("num_hidden_layers"), config.count("full_attention_interval", 4)
    kinds = config.items("layer_types", str)
    if kinds and (len(kinds) != count or set(kinds) - {"full_attention", "linear_attention"}):
        raise config.refuse("layer_types", f"must say full_attention or linear_attention for each of {count} layers")
    attends = [kind == "full_attention" for kind in kinds] or [(number + 1) % every == 0 for number in range(count)]
    return [attention if each else delta for each in attends]
