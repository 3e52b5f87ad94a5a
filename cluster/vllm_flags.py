"""Letting a command line that was written for vLLM carry over.

A flag that polystage lacks is dropped if answers are the same without it, and refused by name if they are not.
"""

import re
from collections.abc import Container

from polystage.platforms.errors import PolystageError

_HARMLESS_SWITCHES = """
    async-scheduling disable-cascade-attn disable-custom-all-reduce disable-fastapi-docs disable-log-requests
    disable-log-stats disable-mm-preprocessor-cache disable-uvicorn-access-log enable-auto-tool-choice enable-eplb
    enable-force-include-usage enable-log-requests enable-prompt-tokens-details enable-reasoning
    enable-request-id-headers enable-sleep-mode enforce-eager omni
""".split()  # noqa: SIM905
_HARMLESS = """
    additional-config all2all-backend api-key api-server-count attention-backend block-size chat-template-content-format
    compilation-config cpu-offload-gb cuda-graph-sizes cudagraph-capture-sizes data-parallel-backend
    distributed-executor-backend guided-decoding-backend limit-mm-per-prompt long-prefill-token-threshold max-log-len
    max-logprobs max-parallel-loading-workers max-seq-len-to-capture mm-encoder-tp-mode mm-processor-cache-gb
    mm-processor-cache-type num-scheduler-steps scheduling-policy seed speculative-config stage-init-timeout
    structured-outputs-config swap-space uvicorn-log-level
""".split()  # noqa: SIM905
_PARSERS = "hermes qwen3 qwen3_coder qwen3_xml glm45 glm47 granite mistral llama3_json ernie45 deepseek_r1"
# Harmless with these values only.
_HARMLESS_IF = {
    "config-format": "auto hf",
    "generation-config": "auto",
    "kv-cache-dtype": "auto",
    "load-format": "auto safetensors",
    "model-impl": "auto",
    "reasoning-parser": _PARSERS,
    "runner": "auto generate",
    "task": "auto generate",
    "tokenizer-mode": "auto",
    "tool-call-parser": _PARSERS,
}
_MERGE = "Merge the adapter into the checkpoint."
_PROXY = "Put a proxy in front for that."
_STAGES = "Give a deployment YAML as MODEL."
_CONFIG = "Edit a copy of the model's config.json."
_REFUSED = {
    "config": "Give its settings as flags, or a deployment YAML as MODEL.",
    "data-parallel-address": "Join the nodes in a Ray cluster, and give --address.",
    "data-parallel-size-local": "Join the nodes in a Ray cluster, and give --address.",
    "default-chat-template-kwargs": "Send chat_template_kwargs in each request.",
    "deploy-config": _STAGES,
    "download-dir": "Set HF_HOME.",
    "enable-lora": _MERGE,
    "headless": _STAGES,
    "hf-overrides": _CONFIG,
    "kv-transfer-config": "Leave it out.",
    "lora-modules": _MERGE,
    "middleware": _PROXY,
    "override-generation-config": "Edit a copy of the model's generation_config.json.",
    "root-path": _PROXY,
    "rope-scaling": _CONFIG,
    "ssl-certfile": _PROXY,
    "ssl-keyfile": _PROXY,
    "stage-configs-path": _STAGES,
    "stage-id": _STAGES,
    "tokenizer": "Put the tokenizer in the model's folder.",
}
_READ_FROM_FILES = re.compile(r"(awq|gptq)(_marlin)?|compressed-tensors")
_SIZES = {"k": 10**3, "m": 10**6, "K": 1 << 10, "M": 1 << 20}


def translate(words: list[str], own: Container[str]) -> tuple[list[str], list[str]]:
    """A command's arguments in our spelling, and the flags that were dropped. ``own`` are the command's flags."""
    kept: list[str] = []
    dropped: list[str] = []
    rest = list(words)
    while rest and rest[0] != "--":
        word = rest.pop(0)
        if not (match := re.fullmatch(r"--([a-z][\w-]*)(\.[^=]*)?(?:=(.*))?", word, re.DOTALL)):
            kept.append(word)
            continue
        name, attached = match[1].replace("_", "-"), match[3]
        value = attached if attached is not None else rest[0] if rest else ""
        if name == "model":
            kept.insert(0, value)
        elif respelled := _respelled(name, value):
            kept += respelled[1:]
        elif f"--{name}" in own or not _drops(name, value):
            kept.append(f"--{name}{word[2 + len(name) :]}")
            continue
        else:
            dropped.append(f"--{name}")
        if attached is None and name.removeprefix("no-") not in _HARMLESS_SWITCHES:
            del rest[:1]
    return kept + rest, list(dict.fromkeys(dropped))


def _respelled(name: str, value: str) -> list[str] | None:
    """The flag's name, and then the words that take its place."""
    if name == "quantization" and _READ_FROM_FILES.fullmatch(value):
        return [name]
    if name == "max-model-len" and value in ("auto", "-1"):
        return [name]
    size = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([kKmM])", value)
    if name in ("max-model-len", "max-num-batched-tokens") and size:
        return [name, f"--{name}", str(int(float(size[1]) * _SIZES[size[2]]))]
    return None


def _drops(name: str, value: str) -> bool:
    if name in _REFUSED:
        raise PolystageError(f"--{name} is not supported. {_REFUSED[name]}")
    if name in _HARMLESS_IF and value not in (allowed := _HARMLESS_IF[name].split()):
        raise PolystageError(f"--{name} {value} is not supported. Leave it out, or give one of {', '.join(allowed)}.")
    return name in _HARMLESS or name in _HARMLESS_IF or name.removeprefix("no-") in _HARMLESS_SWITCHES
