"""Which model made a piece of stored work, so that no other carries it on under the same name."""

import hashlib
import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from polystage.placement.options import Options
from polystage.placement.plan import PREFILL

if TYPE_CHECKING:
    from polystage.models.model import Model

CHANGED = "other weights, configs or options"


def fingerprint_of(model: "Model", options: Options) -> str:
    """A digest of its name, a dash, and a digest of all that decides its results. It blocks.

    Options count as they were asked for, so that ``auto`` is the same on any cards and in any layout.
    """
    from polystage.models.checkpoint.fingerprint import fingerprint  # the ingress starts without torch

    asked = {name: options.for_stage(name, stage is model.main, stage.bulky) for name, stage in model.stages.items()}
    settings: dict[str, Any] = {
        "stages": {name: [own.dtype, own.online_quantization] for name, own in asked.items()},
        "chat_template": options.chat_template,
        "pictures": options.picture_settings(),
    }
    # Left out where they are not given, so that work stored before they existed keeps its fingerprint.
    settings |= {"kv_cache_dtype": options.kv_cache_dtype} if options.kv_cache_dtype != "auto" else {}
    settings |= {"long_rotary": True} if model.needs_long_rotary(asked[model.main.name].max_model_len) else {}
    prefill = options.for_stage(PREFILL, main=False, bulky=True).online_quantization
    if PREFILL in options.pins and prefill != asked[model.main.name].online_quantization:
        settings[PREFILL] = prefill
    checkpoints = (each for stage in model.stages.values() for each in stage.files)
    name = (options.served_model_name or model.source.name).encode(errors="replace")
    return f"{hashlib.sha256(name).hexdigest()[:8]}-{fingerprint(model.source, checkpoints, settings)}"


def outdated(stored: Iterable[str | None], serving: Iterable[str | None]) -> bool:
    """Whether any of the ``stored`` fingerprints is of a name that now stands for another model.

    Work that has none was made before there were any, and is carried on.
    """
    pairs = itertools.product(filter(None, stored), filter(None, serving))
    return any(old != new and old.partition("-")[0] == new.partition("-")[0] for old, new in pairs)
