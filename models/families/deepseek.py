"""DeepSeek V3 and R1, and Kimi K2: latent attention. DeepSeek V3.2 and GLM-5 add an indexer that makes it sparse."""

import dataclasses

from polystage.models.config import Config
from polystage.models.decoder import DecoderSpec, LayerSpec
from polystage.models.families.deepseek_moe import mtp_layers, read_feed_forwards, read_mtp
from polystage.models.layers.feed_forward import DenseSpec, ExpertsSpec
from polystage.models.layers.latent_attention import IndexerSpec, LatentSpec
from polystage.models.layers.rotary import read_rotary

_INDEXER_TYPES = {"F": "full", "S": "shared"}


def _decoder(
    config: Config,
    feed_forwards: list[DenseSpec | ExpertsSpec],
    context: int,
    eps: float = 1e-6,
    query_rank: int = 1536,
    nope: int = 128,
    value_size: int = 128,
) -> DecoderSpec:
    """The arguments after the feed-forward layers are the family's defaults."""
    config.choice("hidden_act", "silu", "swish")
    heads, nope = config.count("num_attention_heads"), config.count("qk_nope_head_dim", nope)
    rope = config.count("qk_rope_head_dim", 64)
    config.expect("num_key_value_heads", heads)
    if rope % 2:
        raise config.refuse("qk_rope_head_dim", "rotary positions need an even number of channels")
    rotary = read_rotary(config, rope, context, theta=10_000)
    mixer = LatentSpec(
        heads=heads,
        query_rank=config.count("q_lora_rank", 0 if "q_lora_rank" in config.values else query_rank),
        rank=config.count("kv_lora_rank", 512),
        nope=nope,
        rope=rope,
        value_size=config.count("v_head_dim", value_size),
        scale=(nope + rope) ** -0.5 * rotary.score_gain,
    )
    return DecoderSpec(
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        norm_eps=config.number("rms_norm_eps", eps),
        tied=config.flag("tie_word_embeddings"),
        rotary=dataclasses.replace(rotary, interleaved=config.flag("rope_interleave", True)),
        layers=tuple(LayerSpec(mixer, each) for each in feed_forwards),
        unused=mtp_layers(config),
        mtp=read_mtp(config, LayerSpec(mixer, feed_forwards[-1])),
    )


def _sparse(config: Config, spec: DecoderSpec, heads: int, interleaved: bool) -> DecoderSpec:
    """The arguments after the spec are the family's defaults."""
    mixer, kinds = spec.layers[0].mixer, config.items("layer_types", str)
    assert isinstance(mixer, LatentSpec)
    if set(kinds) - {"indexed_attention", "deepseek_sparse_attention"}:
        raise config.refuse("layer_types", "every layer of this family has indexed_attention")
    if not mixer.query_rank:
        raise config.refuse("q_lora_rank", "the indexer needs it")
    indexer = IndexerSpec(
        heads=config.count("index_n_heads", heads),
        head_size=config.count("index_head_dim", 128, least=mixer.rope),
        top_k=config.count("index_topk", 2048),
        interleaved=config.flag("indexer_rope_interleave", interleaved),
    )
    own = _own_indexers(config, len(spec.layers))
    mixers = {True: dataclasses.replace(mixer, indexer=indexer), False: dataclasses.replace(mixer, follows=True)}
    layers = (dataclasses.replace(layer, mixer=mixers[each]) for layer, each in zip(spec.layers, own, strict=True))
    idle = (rf"\.layers\.{number}\.self_attn\.indexer\." for number, each in enumerate(own) if not each)
    mtp = read_mtp(config, dataclasses.replace(spec.layers[-1], mixer=mixers[True]))  # it always has an indexer
    return dataclasses.replace(spec, layers=tuple(layers), unused=(*spec.unused, *idle), mtp=mtp)


def _own_indexers(config: Config, count: int) -> list[bool]:
    """Which layers have an indexer. A list overrides a pattern of letters, and that overrides a period."""
    period, offset = config.count("index_topk_freq", 1), config.count("index_skip_topk_offset", 2, least=0)
    key, kinds = "index_topk_freq", ["shared" if max(n + 1 - offset, 0) % period else "full" for n in range(count)]
    for spelling in ("index_topk_pattern", "indexer_types"):
        if (given := config.get(spelling)) is None:
            continue
        key = spelling
        kinds = [_INDEXER_TYPES.get(each, each) for each in given] if isinstance(given, str) else config.items(key, str)
        if len(kinds) != count or set(kinds) - {"full", "shared"}:
            raise config.refuse(key, f"must say full or shared for each of {count} layers")
    if kinds[0] != "full":
        raise config.refuse(key, "the first layer needs an indexer of its own")
    return [each == "full" for each in kinds]


def deepseek_v3(config: Config, context: int = 4096) -> DecoderSpec:
    return _decoder(config, read_feed_forwards(config, dense_layers=3, groups=8, top_groups=4, scale=2.5), context)


def deepseek_v32(config: Config) -> DecoderSpec:
    spec = deepseek_v3(config, context=163_840)
    return _sparse(config, spec, heads=64, interleaved=False)


def glm_moe_dsa(config: Config) -> DecoderSpec:
    feed_forwards = read_feed_forwards(config, dense_layers=3, scale=2.5)
    spec = _decoder(config, feed_forwards, context=202_752, eps=1e-5, query_rank=2048, nope=192, value_size=256)
    return _sparse(config, spec, heads=32, interleaved=True)
