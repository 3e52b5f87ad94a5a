"""``dynamic`` and ``longrope`` in transformers' own rotary layers, which choose frequencies by a step's last position.

That would make a row depend on its batch. So a context either ends at the trained length, or has a config that leaves
them no choice.
"""

import copy
from typing import Any

from polystage.models.layers.rotary import dynamic_stretch


def short_context(config: Any) -> int | None:
    rope, name = _rope(config), "original_max_position_embeddings"
    if "long_factor" in rope:
        return rope.get(name) or getattr(config, name)
    return config.max_position_embeddings if _dynamic(config) else None


def most_positions(config: Any) -> int | None:
    trained = getattr(config, "max_position_embeddings", None)
    return int(trained * _rope(config)["factor"]) if trained and _dynamic(config) else trained


def lengthened(config: Any) -> Any:
    """A copy that has the long frequencies at every position."""
    dynamic, most, config = _dynamic(config), most_positions(config), copy.deepcopy(config)
    rope = _rope(config)
    if not dynamic:
        rope["short_factor"] = rope["long_factor"]
        return config
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    turning = int(size * rope.get("partial_rotary_factor", 1))
    rope["rope_theta"] *= dynamic_stretch(rope.pop("factor")) ** (turning / (turning - 2))
    rope["rope_type"], config.max_position_embeddings = "default", most
    return config


def _rope(config: Any) -> dict[str, Any]:
    return getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}


def _dynamic(config: Any) -> bool:
    """Whether it has transformers' usual form of it. A model's own code, or Hunyuan's ``alpha``, may do otherwise."""
    rope, standard = _rope(config), type(config).__module__.startswith("transformers.")
    return standard and rope.get("rope_type") == "dynamic" and "rope_theta" in rope and "alpha" not in rope
