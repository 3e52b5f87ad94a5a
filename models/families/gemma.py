"""Gemma 2, which caps its scores and logits, and Gemma 3, which normalises queries and keys. Only text is served."""

import dataclasses
from dataclasses import dataclass

from polystage.models.checkpoint.quantization import read_quantization
from polystage.models.checkpoint.source import Source
from polystage.models.checkpoint.tensors import StoredTensor
from polystage.models.config import LAYER_TYPES, Config
from polystage.models.decoder import DecoderSpec, LayerSpec, NormNames
from polystage.models.families.llama import per_layer, read_attention, read_window, with_biases
from polystage.models.layers.attention import AttentionSpec
from polystage.models.layers.feed_forward import DenseSpec
from polystage.models.layers.rotary import RotarySpec, read_rotary
from polystage.models.model import Model
from polystage.models.stage import DecoderStage
from polystage.platforms.reference.activation import GELU_TANH

_SIZES = {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8}
_NORMS = NormNames(
    "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
)
_TOWER = r"^(model\.)?(vision_tower|multi_modal_projector)\."


@dataclass(eq=False)
class GemmaStage(DecoderStage):
    def _join(self, tables: list[dict[str, StoredTensor]]) -> dict[str, StoredTensor]:
        """Beside a vision tower, the published checkpoints have the whole text model, head included, under a prefix."""
        return {name.removeprefix("language_model."): each for name, each in super()._join(tables).items()}


def gemma2(source: Source, config: Config) -> Model:
    config.set_defaults(**_SIZES, vocab_size=256_000, attn_logit_softcapping=50, final_logit_softcapping=30)
    attention = dataclasses.replace(_attention(config), softcap=config.number("attn_logit_softcapping", 0))
    rotary = read_rotary(config, attention.head_size, context=8192, theta=10_000)
    return _model(source, config, _decoder(config, attention, 2, rotary, rotary))


def gemma3_text(source: Source, config: Config) -> Model:
    return _model(source, config, _gemma3(config))


def gemma3(source: Source, config: Config) -> Model:
    text = config.section("text_config")
    spec = _gemma3(text)
    text.refuse_unread()
    tied = config.flag("tie_word_embeddings", spec.tied)
    return _model(source, config, dataclasses.replace(spec, tied=tied, unused=(_TOWER,)))


def _gemma3(config: Config) -> DecoderSpec:
    config.set_defaults(**_SIZES, vocab_size=262_208)
    eps = config.number("rms_norm_eps", 1e-6)
    attention = dataclasses.replace(_attention(config), qk_norm_eps=eps, centered_norms=True)
    full, sliding = (
        read_rotary(config, attention.head_size, 131_072, theta, layer_type=kind)
        for kind, theta in zip(LAYER_TYPES, (1_000_000, 10_000), strict=True)
    )
    return _decoder(config, attention, config.count("sliding_window_pattern", 6), full, sliding)


def _attention(config: Config) -> AttentionSpec:
    attention = with_biases(config, read_attention(config, kv_heads=4, head_size=256))
    return dataclasses.replace(attention, scale=config.number("query_pre_attn_scalar", 256) ** -0.5)


def _decoder(
    config: Config, attention: AttentionSpec, full_every: int, full: RotarySpec, sliding: RotarySpec
) -> DecoderSpec:
    config.choice("hidden_activation", "gelu_pytorch_tanh")
    mixers = per_layer(config, attention, read_window(config), full_every=full_every)
    dense, hidden = DenseSpec(config.count("intermediate_size"), activation=GELU_TANH), config.count("hidden_size")
    return DecoderSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        norm_eps=config.number("rms_norm_eps", 1e-6),
        tied=config.flag("tie_word_embeddings", True),
        rotary=full,
        layers=tuple(LayerSpec(mixer, dense, sliding if mixer.window else full) for mixer in mixers),
        embedding_scale=hidden**0.5,
        logit_cap=config.number("final_logit_softcapping", 0),
        normed_updates=True,
        centered_norms=True,
        norm_names=_NORMS,
    )


def _model(source: Source, config: Config, spec: DecoderSpec) -> Model:
    dtypes = ("bfloat16", "float32")  # the residual stream overflows float16
    return Model.of(
        source, GemmaStage("language", source, config.dtype, read_quantization(config), spec, dtypes=dtypes)
    )
