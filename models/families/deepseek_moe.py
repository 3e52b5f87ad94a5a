"""The config keys of DeepSeek V3's feed-forward layers, which GLM and Kimi share."""

import dataclasses

from polystage.models.config import Config
from polystage.models.decoder import LayerSpec, MtpSpec
from polystage.models.families.llama import read_experts
from polystage.models.layers.feed_forward import DenseSpec, ExpertsSpec
from polystage.platforms.reference.rowwise import Scoring


def read_feed_forwards(
    config: Config, dense_layers: int = 1, groups: int = 1, top_groups: int = 1, scale: float = 1
) -> list[DenseSpec | ExpertsSpec]:
    """Each layer's: a few dense ones, and then experts. The arguments are the family's defaults."""
    config.choice("scoring_func", "sigmoid")
    config.choice("topk_method", "noaux_tc")
    config.expect("moe_layer_freq", 1)
    count_key, width = config.spelling("n_routed_experts", "num_local_experts"), config.count("moe_intermediate_size")
    experts = read_experts(config, count_key, width, config.flag("norm_topk_prob", True))
    experts = dataclasses.replace(
        experts,
        scoring=_scoring(config, experts, groups, top_groups, scale),
        shared_width=width * config.count("n_shared_experts", 1, least=0),
        choice_bias=True,
        float32_router=True,
    )
    dense, count = DenseSpec(config.count("intermediate_size")), config.count("num_hidden_layers")
    first, kinds = config.count("first_k_dense_replace", dense_layers, least=0), config.items("mlp_layer_types", str)
    if kinds and (len(kinds) != count or set(kinds) - {"dense", "sparse"}):
        raise config.refuse("mlp_layer_types", f"must say dense or sparse for each of {count} layers")
    sparse = [kind == "sparse" for kind in kinds] or [number >= first for number in range(count)]
    return [experts if each else dense for each in sparse]


def mtp_layers(config: Config, key: str = "num_nextn_predict_layers") -> tuple[str, ...]:
    """Patterns for the tensors of multi-token prediction, whose layers are numbered on from the decoder's."""
    count, more = config.count("num_hidden_layers"), config.count(key, 1, least=0)
    return tuple(rf"\.layers\.{number}\." for number in range(count, count + more))


def read_mtp(config: Config, layer: LayerSpec) -> MtpSpec | None:
    """The first of those layers."""
    if not config.count("num_nextn_predict_layers", 1, least=0):
        return None
    block = f"{{}}.layers.{config.count('num_hidden_layers')}"
    parts = ("enorm", "hnorm", "eh_proj", "shared_head.norm", "embed_tokens", "shared_head.head")
    return MtpSpec(layer, block, *(f"{block}.{each}" for each in parts))


def _scoring(config: Config, spec: ExpertsSpec, groups: int, top_groups: int, scale: float) -> Scoring:
    groups, top_groups = config.count("n_group", groups), config.count("topk_group", top_groups)
    size, rest = divmod(spec.experts, groups)
    if rest or size < 2:
        raise config.refuse("n_group", f"must divide the {spec.experts} experts into groups of at least two")
    if top_groups > groups or top_groups * size < spec.top_k:
        raise config.refuse("topk_group", f"must be at most n_group, and enough groups to hold {spec.top_k} experts")
    return Scoring(True, groups, top_groups, config.number("routed_scaling_factor", scale))
