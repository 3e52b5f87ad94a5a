"""Merging ``--hf-overrides`` into config.json, so that no other spelling of a setting hides the one that is given."""

import difflib
from collections.abc import Collection
from typing import Any

from polystage.models.config import LAYER_TYPES, Config
from polystage.platforms.errors import PolystageError

_ROPE_OBJECTS = ("rope_scaling", "rope_parameters")
# What those objects say of the model itself, which a change of scaling must not lose.
_ROPE_BASICS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_OUTER = ("architectures", "model_type")  # these name a nested model differently from its text model
_TOKENIZER_KEYS = ("eos_token_id",)  # read with the tokenizer, and by no family


def overridden(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A copy of the config ``values``. Each override replaces its key, but a nested config such as ``text_config`` is
    merged in the same way. A key of the text model need not be nested: it applies wherever the config keeps it.
    """
    merged = dict(values)
    for key, value in overrides.items():
        text = merged.get("text_config")
        if _is_nested_config(key):
            nested = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = overridden(merged[key], value) if nested else value
            continue
        if isinstance(text, dict) and key not in _OUTER and (key in text or key not in merged):
            merged["text_config"] = overridden(text, {key: value})
            if key not in merged:
                continue
        merged |= _changes(merged, key, value)
    return merged


def refuse_unknown_keys(values: dict[str, Any], merged: dict[str, Any], asked: Collection[str], path: str = "") -> None:
    """Refuse a key that overrides have added to ``values`` and that nothing reads. ``asked`` is as ``Config.asked``."""
    read = {each.removeprefix(path) for each in asked if each.startswith(path)}
    known = {*values, *_TOKENIZER_KEYS, *(each for each in read if "." not in each)}
    for key, value in merged.items():
        if key not in known:
            nearest = difflib.get_close_matches(key, known, 1, cutoff=0)[0]
            raise PolystageError(
                f"--hf-overrides sets {path}{key}, which this model's config.json lacks and polystage does not read. "
                f"The nearest key is {nearest}."
            )
        if _is_nested_config(key) and isinstance(value, dict) and isinstance(values.get(key), dict):
            refuse_unknown_keys(values[key], value, asked, f"{path}{key}.")


def _is_nested_config(key: str) -> bool:
    return key.endswith("_config") and key != "quantization_config"


def _changes(values: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """Rotary settings end up in the one object that the config uses. With one for each layer type, that is the
    object of full attention, which is the one that a longer context needs changed.
    """
    if key not in (*_ROPE_OBJECTS, *_ROPE_BASICS):
        return {key: value}
    config = Config(values)
    older, newer = (config.section(name).values for name in _ROPE_OBJECTS)
    by_layer_type = isinstance(newer.get("full_attention"), dict)
    own = newer["full_attention"] if by_layer_type else newer
    basics = {name: each for name, each in (own | older).items() if name in _ROPE_BASICS}
    if key in _ROPE_BASICS:
        rope = (basics | older if older else own) | {key: value}
    else:
        given = Config({key: value}, file="--hf-overrides").section(key).values
        if given.keys() & LAYER_TYPES:
            return {"rope_scaling": None, "rope_parameters": newer | given if by_layer_type else given}
        rope = basics | given
    if not newer:
        return {"rope_scaling": rope or None} if older or key in _ROPE_OBJECTS else {key: value}
    return {"rope_scaling": None, "rope_parameters": newer | {"full_attention": rope} if by_layer_type else rope}
