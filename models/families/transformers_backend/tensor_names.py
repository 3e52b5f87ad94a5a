"""From a checkpoint's names for its tensors to those of the modules that transformers builds."""

import importlib.util
import re
from typing import Any

from polystage.models.checkpoint.tensors import StoredTensor
from polystage.models.families.transformers_backend.architecture import Architecture

# A multimodal checkpoint's names for its text model's tensors, and the text model's own.
_NESTED = (("language_model.", ""), ("model.language_model.", "model."))


def renamed(table: dict[str, StoredTensor], architecture: Architecture) -> dict[str, StoredTensor]:
    module = architecture.skeleton
    for theirs, own in _NESTED:
        if any(name.startswith(theirs) for name in table):
            kept = re.compile(rf"{re.escape(theirs)}|lm_head\.").match
            table = {name.replace(theirs, own, 1): each for name, each in table.items() if kept(name)}
            break
    if not hasattr(module, "embed_out"):  # GPT-NeoX's head, in later releases
        table = {re.sub(r"^embed_out\.", "lm_head.", name): each for name, each in table.items()}
    with architecture.explained():
        table = _converted(table, architecture)
    prefix = f"{module.base_model_prefix}."
    # It may have been saved without its head.
    bare = hasattr(module, module.base_model_prefix) and not any(name.startswith(prefix) for name in table)
    return {prefix * (bare and not name.startswith("lm_head.")) + name: each for name, each in table.items()}


def _converted(table: dict[str, StoredTensor], architecture: Architecture) -> dict[str, StoredTensor]:
    """Transformers renames some tensors as it loads them, and cuts or joins others. Experts are read as they are."""
    if not importlib.util.find_spec("transformers.conversion_mapping"):
        return table
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    rules: list[Any] = get_model_conversion_mapping(architecture.skeleton)
    renamings = [each for each in rules if isinstance(each, WeightRenaming)]
    others = [each for each in rules if not isinstance(each, WeightRenaming)]
    converted = {}
    for name, stored in table.items():
        own = rename_source_key(name, renamings, [])[0]
        if ".experts." not in own and rename_source_key(own, [], others)[1]:
            raise architecture.failure(f"transformers rearranges its tensor {name} as it loads")
        converted[own] = stored
    return converted
