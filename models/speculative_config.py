"""vLLM's ``--speculative-config``: where draft tokens come from, and how many."""

import re
from dataclasses import dataclass, fields
from typing import Any

from polystage.platforms.errors import PolystageError

MOST_DRAFTS = 15  # from a model. With the token before them, they are the longest run that a graph takes
_NGRAM = ("ngram", "ngram_gpu", "[ngram]")
_MTP = re.compile(r"(\w+_)?mtp")  # vLLM also has a name for each family, such as deepseek_mtp
# They tune how vLLM makes drafts, which changes no answer.
_IGNORED = ("prompt_lookup_min", "prompt_lookup_max", "draft_tensor_parallel_size", "disable_padded_drafter_batch")


@dataclass(frozen=True)
class SpeculativeConfig:
    method: str  # ngram, mtp, eagle3 or draft_model, or auto if the config.json of ``model`` is to tell
    num_speculative_tokens: int  # the most for a sequence in a step
    model: str | None = None
    revision: str | None = None
    enforce_eager: bool = False  # capture no graphs of the drafter
    disable_by_batch_size: int | None = None  # draft nothing while more requests than this run
    adaptive: bool = True  # draft as many tokens as pay, which may be none

    @classmethod
    def parse(cls, given: dict[str, Any]) -> "SpeculativeConfig":
        keys = {key: value for key, value in given.items() if value is not None and key not in _IGNORED}
        known = [each.name for each in fields(cls)]
        if unknown := next((key for key in keys if key not in known), None):
            raise _refusal(f"with {unknown} is not supported. Leave that out: its keys are {', '.join(known)}.")
        for key in ("method", "model", "revision"):
            if key in keys and not (isinstance(keys[key], str) and keys[key]):
                raise _refusal(f"needs a name for {key}, not {keys[key]!r}.")
        for key in ("enforce_eager", "adaptive"):
            if not isinstance(keys.get(key, False), bool):
                raise _refusal(f"needs true or false for {key}, not {keys[key]!r}.")
        method = keys["method"] = _method(keys.get("method"), keys.get("model"))
        if method == "ngram" or _MTP.fullmatch(keys.get("model", "")):
            keys |= {"model": None, "revision": None}
        if method == "mtp":
            keys.setdefault("num_speculative_tokens", 1)
        for key, default in (("num_speculative_tokens", None), ("disable_by_batch_size", 1)):
            if type(count := keys.get(key, default)) is not int or count < 1:
                raise _refusal(f"needs {key}. Give a whole number from 1 up.")
        if method != "ngram" and keys["num_speculative_tokens"] > MOST_DRAFTS:
            raise _refusal(f"has too many num_speculative_tokens. Give at most {MOST_DRAFTS}.")
        return cls(**keys)


def _method(name: str | None, model: str | None) -> str:
    spelled = name or model
    if spelled is None:
        raise _refusal("needs a method or a model. The methods are mtp, eagle3, draft_model and ngram.")
    if spelled in _NGRAM:
        return "ngram"
    if _MTP.fullmatch(spelled):
        return "mtp"
    if name not in (None, "eagle3", "draft_model"):
        raise _refusal(f"with the method {name} is not supported. Use mtp, eagle3, draft_model or ngram.")
    if model is None:
        raise _refusal(f"with the method {name} needs a model. Give the drafter's hub name or folder.")
    return name or "auto"


def _refusal(text: str) -> PolystageError:
    return PolystageError(f"--speculative-config {text}")
