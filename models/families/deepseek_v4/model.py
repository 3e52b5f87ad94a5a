"""Reading DeepSeek V4's config, in DeepSeek's spelling or in transformers'."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

from polystage.models.batch import TokenModel
from polystage.models.checkpoint.quantization import read_quantization
from polystage.models.checkpoint.source import Source
from polystage.models.checkpoint.tensors import StoredTensor
from polystage.models.config import Config
from polystage.models.decoder import LayerSpec, MtpSpec
from polystage.models.families.deepseek_v4.decoder import V4Decoder, V4Spec
from polystage.models.families.llama import read_experts
from polystage.models.layers.compressed_attention import CompressedSpec
from polystage.models.layers.feed_forward import ExpertsSpec
from polystage.models.layers.hyper_connections import StreamsSpec
from polystage.models.layers.latent_attention import IndexerSpec
from polystage.models.layers.rotary import RotarySpec, read_rotary
from polystage.models.model import Model
from polystage.models.stage import DecoderStage
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.reference.activation import Activation
from polystage.platforms.reference.rowwise import Scoring

_SLIDING, _SPARSE, _HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
_KINDS = {0: _SLIDING, 4: _SPARSE, 128: _HEAVY}


@dataclass(eq=False)
class V4Stage(DecoderStage):
    spec: V4Spec

    def assemble(self, builder: WeightBuilder) -> TokenModel:
        return V4Decoder(self.spec, builder)

    @cached_property
    def cuts(self) -> list[int]:
        """Only the first pipeline stage knows a drafter's tokens, so it has the layers that choose experts by token."""
        feed_forwards = enumerate(each.feed_forward for each in self.spec.layers)
        hashed = [number for number, each in feed_forwards if isinstance(each, ExpertsSpec) and not each.choice_bias]
        last = max(hashed, default=0) if self.drafter else 0
        return [cut for cut in range(len(self.spec.layers) + 1) if not 0 < cut <= last]

    @property
    def caveat(self) -> str:
        return "DeepSeek V4's attention runs in plain torch and its steps are not recorded as graphs, so it is slow."

    def _join(self, tables: list[dict[str, StoredTensor]]) -> dict[str, StoredTensor]:
        return {_published(name): stored for name, stored in super()._join(tables).items()}


def _published(name: str) -> str:
    """Transformers saves a few tensors under names of its own."""
    name = name.removeprefix("model.").replace("embed_tokens.", "embed.").replace("hc_head.hc_", "hc_head_")
    return name.replace(".attn.norm.", ".attn.kv_norm.")


def deepseek_v4(source: Source, config: Config) -> Model:
    config.choice("hidden_act", "silu", "swish")
    config.expect("tie_word_embeddings", False)
    count, eps = config.count("num_hidden_layers"), config.number("rms_norm_eps", 1e-6)
    (*mixers, drafting), experts = _mixers(config, count, eps), _experts(config, count)
    layer = LayerSpec(drafting, dataclasses.replace(experts[0], choice_bias=True), drafting.rotary)
    mtp = MtpSpec(layer, "mtp.0", "mtp.0.enorm", "mtp.0.hnorm", embedding="mtp.0.emb.tok_emb", head="mtp.0.head")
    spec = V4Spec(
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        norm_eps=eps,
        tied=False,
        rotary=mixers[0].rotary,
        layers=tuple(LayerSpec(mixer, each, mixer.rotary) for mixer, each in zip(mixers, experts, strict=True)),
        prefix="",
        unused=(r"^mtp\.",),
        mtp=mtp if config.count("num_nextn_predict_layers", 1, least=0) else None,
        streams=StreamsSpec(
            config.count("hc_mult", 4), config.count("hc_sinkhorn_iters", 20), config.number("hc_eps", 1e-6), eps
        ),
    )
    return Model.of(source, V4Stage("language", source, config.dtype, read_quantization(config), spec))


def _mixers(config: Config, count: int, eps: float) -> list[CompressedSpec]:
    """Each layer's, and then the MTP layer's."""
    config.expect("num_key_value_heads", 1)
    heads, groups, size = (
        config.count("num_attention_heads"),
        config.count("o_groups", 8),
        config.count("head_dim", 512),
    )
    if heads % groups:
        raise config.refuse("o_groups", f"must divide the {heads} heads")
    rope = config.count("qk_rope_head_dim", size // 8)
    share = config.number("partial_rotary_factor", rope / size)
    plain, stretched = (_rotary(config, size, share, name) for name in ("main", "compress"))
    window = CompressedSpec(
        heads=heads,
        head_size=size,
        query_rank=config.count("q_lora_rank", 1024),
        groups=groups,
        output_rank=config.count("o_lora_rank", 1024),
        window=config.count("sliding_window", 128),
        norm_eps=eps,
        rotary=plain,
    )
    index_size = config.count("index_head_dim", 128, least=2 * len(stretched.frequencies))
    indexer = IndexerSpec(config.count("index_n_heads", 64), index_size, config.count("index_topk", 512), True)
    rates = config.section("compress_rates")
    sparse = config.count("compress_rate_csa", rates.count(_SPARSE, 4))
    heavy = config.count("compress_rate_hca", rates.count(_HEAVY, 128))
    mixers = {
        _SLIDING: window,
        _SPARSE: dataclasses.replace(window, rotary=stretched, ratio=sparse, indexer=indexer),
        _HEAVY: dataclasses.replace(window, rotary=stretched, ratio=heavy),
    }
    # The older list goes on to the drafting layers.
    ratios, kinds = config.items("compress_ratios", int), config.items("layer_types", str)
    key, kinds = ("layer_types", kinds) if kinds else ("compress_ratios", [_KINDS.get(each, "") for each in ratios])
    if len(kinds) < count or set(kinds) - set(mixers):
        allowed = ", ".join(mixers if key == "layer_types" else map(str, _KINDS))
        raise config.refuse(key, f"must say one of {allowed} for each of {count} layers")
    return [mixers[each] for each in [*kinds, _SLIDING][: count + 1]]


def _rotary(config: Config, size: int, share: float, name: str) -> RotarySpec:
    """Where the two are not given apart, any scaling is that of the compressed layers, and has no gain."""
    thetas = {"main": config.number("rope_theta", 10_000), "compress": config.number("compress_rope_theta", 160_000)}
    newer, older = config.section("rope_parameters"), config.section("rope_scaling")
    given = older if older.values else newer
    if name in given:
        values = given.section(name).values
    else:
        scaling = given.values if name == "compress" else {}
        gain = {"attention_factor": 1} if "yarn" in (scaling.get("rope_type"), scaling.get("type")) else {}
        values = gain | scaling | {"rope_theta": thetas[name], "partial_rotary_factor": share}
    context = config.count("max_position_embeddings", 1_048_576)
    spec = read_rotary(Config({"rope_parameters": values}), size, context, thetas[name], share=1)
    if spec.short_context:
        raise config.refuse("rope_scaling" if older.values else "rope_parameters", "this family takes YaRN")
    return dataclasses.replace(spec, interleaved=True, context=context)


def _experts(config: Config, count: int) -> list[ExpertsSpec]:
    config.choice("scoring_func", "sqrtsoftplus")
    config.choice("topk_method", "noaux_tc")
    config.expect("norm_topk_prob", True)
    config.expect("n_shared_experts", 1)
    width = config.count(config.spelling("moe_intermediate_size", "intermediate_size"))
    hashed = dataclasses.replace(
        read_experts(config, config.spelling("n_routed_experts", "num_local_experts"), width, normalize=True),
        shared_width=width,
        float32_router=True,
        names=("w1", "w3", "w2"),
        scoring=Scoring(scale=config.number("routed_scaling_factor", 1.5)),
        activation=Activation(limit=config.number("swiglu_limit", 10)),
    )
    first, kinds = config.count("num_hash_layers", 3, least=0), config.items("mlp_layer_types", str)
    if kinds and (len(kinds) < count or set(kinds) - {"hash_moe", "moe"}):
        raise config.refuse("mlp_layer_types", f"must say hash_moe or moe for each of {count} layers")
    learned = [kind == "moe" for kind in kinds[:count]] or [number >= first for number in range(count)]
    return [dataclasses.replace(hashed, choice_bias=each) for each in learned]
