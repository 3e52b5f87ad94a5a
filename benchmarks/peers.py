"""How each compared server is started, with settings that suit the workload."""

import json
import math
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

TRANSFORMERS_PAGE = 256  # tokens in one block of the continuous-batching cache
TRANSFORMERS_MODES = [
    f"{mode}-{dtype}" for mode in ("plain", "batching", "compile") for dtype in ("float32", "bfloat16")
]


@dataclass(frozen=True)
class Peer:
    """A server that takes `--port` after its command and answers 200 at /health once it is ready."""

    family: str
    variant: str
    command: Sequence[str]
    extra_body: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.family} {self.variant}".strip()


def usable_cores() -> int:
    """Physical cores this process may run on. More threads than that slow every peer down."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def polystage(model: str, arguments: Sequence[str]) -> Peer:
    return Peer("polystage", " ".join(arguments), [_script("polystage"), "serve", model, *arguments])


def llama_cpp(variant: str, server: Path, gguf: Path, slots: int, context: int, arguments: Sequence[str]) -> Peer:
    options = {
        "--model": gguf,
        "--host": "127.0.0.1",
        "--threads": usable_cores(),
        "--parallel": slots,
        "--ctx-size": slots * context,  # divided among the slots
        "--cache-ram": 0,  # prompts never repeat, so saving finished ones would only cost it time
    }
    return Peer("llama.cpp", variant, [str(server), *_flags(options), *arguments])


def transformers_serve(variant: str, model: str, slots: int, context: int) -> Peer:
    mode, dtype = variant.split("-")
    command = [_script("transformers"), "serve", model]
    command += _flags({"--host": "127.0.0.1", "--device": "cpu", "--dtype": dtype})
    if mode == "batching":
        # Left alone it claims most of the free memory. Twice the need keeps its scheduler from holding requests back.
        blocks = 2 * slots * math.ceil(context / TRANSFORMERS_PAGE)
        command += ["--continuous-batching", "--cb-num-blocks", str(blocks)]
    elif mode == "compile":
        command.append("--compile")
    # It rejects ignore_eos; an end token that cannot be sampled has the same effect.
    return Peer("transformers serve", variant, command, {"generation_config": json.dumps({"eos_token_id": -1})})


def _script(name: str) -> str:
    return str(Path(sys.executable).with_name(name))


def _flags(options: Mapping[str, object]) -> list[str]:
    return [word for flag, value in options.items() for word in (flag, str(value))]
