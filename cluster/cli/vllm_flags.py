"""Translating a command line that was written for vLLM.

A flag that polystage lacks is dropped if answers are the same without it, and refused by name if they are not.
"""

import json
import re
from collections.abc import Container
from typing import Any

from polystage.platforms.errors import PolystageError

_HARMLESS_SWITCHES = """
    async-scheduling calculate-kv-scales data-parallel-external-lb data-parallel-hybrid-lb disable-cascade-attn
    disable-custom-all-reduce disable-fastapi-docs disable-hybrid-kv-cache-manager disable-log-requests
    disable-log-stats disable-mm-preprocessor-cache disable-nccl-for-dp-synchronization disable-uvicorn-access-log
    enable-auto-tool-choice enable-dbo enable-log-requests enable-prompt-tokens-details enable-reasoning
    enable-request-id-headers enable-sleep-mode omni
""".split()  # noqa: SIM905
_HARMLESS = """
    additional-config api-key attention-backend block-size compilation-config cpu-offload-gb
    cuda-graph-sizes cudagraph-capture-sizes data-parallel-address data-parallel-backend data-parallel-rpc-port
    data-parallel-size-local dbo-decode-token-threshold dbo-prefill-token-threshold distributed-executor-backend
    expert-placement-strategy guided-decoding-backend limit-mm-per-prompt long-prefill-token-threshold mamba-block-size
    mamba-cache-mode max-log-len max-logprobs max-parallel-loading-workers max-seq-len-to-capture mm-encoder-tp-mode
    mm-processor-cache-gb mm-processor-cache-type model-loader-extra-config num-scheduler-steps
    safetensors-load-strategy scheduling-policy stage-init-timeout swap-space uvicorn-log-level
""".split()  # noqa: SIM905
_SERVING = ("host", "port")  # harmless in the command that only plans
_PARSERS = """
    hermes qwen3 qwen3_coder qwen3_xml glm45 glm47 mistral llama3_json ernie45 deepseek_r1 deepseek_v3 deepseek_v4
    kimi_k2 minimax_m2
"""
# Harmless with these values only.
_HARMLESS_IF = {
    "chat-template-content-format": "auto string",
    "config-format": "auto hf",
    "generation-config": "auto",
    "load-format": "auto safetensors",
    "model-impl": "auto",
    "reasoning-parser": f"{_PARSERS} minimax_m2_append_think openai_gptoss",
    "runner": "auto generate",
    "task": "auto generate",
    "tokenizer-mode": "auto deepseek_v32 deepseek_v4",
    "tool-call-parser": f"{_PARSERS} deepseek_v31 deepseek_v32 granite openai",
}
_MERGE = "Merge the adapter into the checkpoint."
_PROXY = "Put a proxy in front for that."
_STAGES = "Give a deployment YAML as MODEL."
_ONE_COMMAND = (
    "One command starts the ranks of every node. Join the nodes in a Ray cluster, and run only the first node's "
    "command, with --address."
)
_FIRST_NODE_ONLY = ("data-parallel-rank", "data-parallel-start-rank")  # harmless if they are 0
_SHORT = {
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpl": "--data-parallel-size-local",
    "-dpn": "--data-parallel-rank",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
}
_REFUSED = {
    "config": "Give its settings as flags, or a deployment YAML as MODEL.",
    "default-chat-template-kwargs": "Send chat_template_kwargs in each request.",
    "deploy-config": _STAGES,
    "download-dir": "Set HF_HOME.",
    "enable-force-include-usage": 'Send "stream_options": {"include_usage": true} in each request.',
    "enable-lora": _MERGE,
    "headless": _ONE_COMMAND,
    "kv-transfer-config": """One server runs both roles. Write this to deployment.yaml, and give that as MODEL:
version: 2
models:
  - model: MODEL
    stages:
      prefill: {tensor_parallel_size: 8, replicas: 1}   # kv_producer
      language: {tensor_parallel_size: 4, replicas: 2}  # kv_consumer""",
    "lora-modules": _MERGE,
    "middleware": _PROXY,
    "override-generation-config": "Edit a copy of the model's generation_config.json.",
    "root-path": _PROXY,
    "ssl-certfile": _PROXY,
    "ssl-keyfile": _PROXY,
    "stage-configs-path": _STAGES,
    "stage-id": _STAGES,
    "tokenizer": "Put the tokenizer in the model's folder.",
}
# Their values are JSON objects, which may also be given a key at a time: --speculative-config.method ngram
_OWN_OBJECTS = ("eplb-config", "hf-overrides", "rope-scaling", "speculative-config")
_OBJECTS = ("structured-outputs-config", *_OWN_OBJECTS)
_HARMLESS_IN_STRUCTURED = ("backend", "disable_any_whitespace", "disable_fallback")
_READ_FROM_FILES = re.compile(r"(awq|gptq)(_marlin)?|compressed-tensors|ascend|modelslim|mxfp4")
_SIZES = {"k": 10**3, "m": 10**6, "K": 1 << 10, "M": 1 << 20}


def translate(words: list[str], own: Container[str]) -> tuple[list[str], list[str]]:
    """A command's arguments in our spelling, and the flags that were dropped. ``own`` are the command's flags."""
    kept: list[str] = []
    dropped: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    rest = list(words)
    while rest and rest[0] != "--":
        word = _SHORT.get(rest[0], rest[0])
        del rest[0]
        if not (match := re.fullmatch(r"--([a-z][\w-]*)(\.[^=]*)?(?:=(.*))?", word, re.DOTALL)):
            kept.append(word)
            continue
        name, attached = match[1].replace("_", "-"), match[3]
        value = attached if attached is not None else rest[0] if rest else ""
        if name == "model":
            kept.insert(0, value)
        elif name in _OBJECTS:
            _update(objects.setdefault(name, {}), name, match[2], value)
        elif respelled := _respelled(name, value):
            kept += respelled[1:]
        elif f"--{name}" in own or not (_drops(name, value) or (name in _SERVING and "--fleet" in own)):
            kept.append(f"--{name}{word[2 + len(name) :]}")
            continue
        else:
            dropped.append(f"--{name}")
        if attached is None and name.removeprefix("no-") not in _HARMLESS_SWITCHES:
            del rest[:1]
    kept += (word for name in _OWN_OBJECTS if name in objects for word in (f"--{name}", json.dumps(objects[name])))
    if "structured-outputs-config" in objects:
        _check_structured_outputs(objects["structured-outputs-config"])
        dropped.append("--structured-outputs-config")
    return kept + rest, list(dict.fromkeys(dropped))


def _update(found: dict[str, Any], name: str, path: str | None, value: str) -> None:
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        parsed = value
    if path:
        *outer, key = path[1:].replace("-", "_").split(".")
        for each in outer:
            if not isinstance(found.get(each), dict):
                found[each] = {}
            found = found[each]
        parsed = {key: parsed}
    if not isinstance(parsed, dict):
        raise PolystageError(f"--{name} is not a JSON object. Check its quotes.")
    found |= parsed


def _check_structured_outputs(config: dict[str, Any]) -> None:
    for key, value in config.items():
        if key == "reasoning_parser" and value:
            _drops("reasoning-parser", str(value))
        elif value and key not in _HARMLESS_IN_STRUCTURED:
            raise PolystageError(f"--structured-outputs-config with {key} is not supported. Leave that out.")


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
    if name in _FIRST_NODE_ONLY:
        if value != "0":
            raise PolystageError(f"--{name} {value} is not supported. {_ONE_COMMAND}")
        return True
    if name in _HARMLESS_IF and value not in (allowed := _HARMLESS_IF[name].split()):
        raise PolystageError(f"--{name} {value} is not supported. Leave it out, or give one of {', '.join(allowed)}.")
    return name in _HARMLESS or name in _HARMLESS_IF or name.removeprefix("no-") in _HARMLESS_SWITCHES
