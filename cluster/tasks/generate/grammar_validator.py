"""Trying each new grammar in another process, so that one which hangs or crashes its compiler harms nothing."""

import asyncio
import dataclasses
import functools
import json
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

import msgpack
import ray

from polystage.actors.protocol import wire
from polystage.cluster.core.errors import InvalidRequest, Unavailable
from polystage.cluster.core.fair_queue import FairPool
from polystage.cluster.tasks.generate import grammar_compiler
from polystage.cluster.tasks.generate.grammars import GrammarSpec, subject
from polystage.engine.request import Grammar, TokenizerInfo

_LEAST_PATIENCE = 0.002
_REMEMBERED = 128
_TOO_MUCH = f"it takes over the limit of {grammar_compiler.MOST_SECONDS} s, or of memory, to compile"
_CRASHES = {1, -signal.SIGABRT, -signal.SIGSEGV, -signal.SIGBUS, -signal.SIGILL}  # exits for want of heap or stack


class GrammarValidator:
    def __init__(self, tokenizer_info: Callable[[], TokenizerInfo]) -> None:
        """Nothing is started until a grammar comes."""
        self._tokenizer_info = functools.cache(tokenizer_info)
        self._pool, self._own = FairPool(2), threading.local()  # each thread has its process
        self._results: dict[str, dict[str, str]] = {}  # least recently used first

    async def accept(self, spec: GrammarSpec, choices: int) -> Grammar:
        """So many ``choices`` will follow it at once, and share the time that one may take."""
        result = await self._compile(spec.rules)
        if "error" in result and "tool" not in result and spec.fallback:
            result = await self._compile(spec.fallback)
        if "tool" in result:
            message = f"The strict tool {result['tool']} cannot be enforced: {result['error']}."
            raise InvalidRequest(f"{message} Simplify its parameters, or leave out strict.", "tools")
        if "error" in result:
            message = f"{subject(spec.param, spec.strict_tools)} cannot be enforced: {result['error']}. Simplify it."
            raise InvalidRequest(message, spec.param)
        grammar = Grammar(result["rules"], await asyncio.to_thread(lambda: self._payload))
        return dataclasses.replace(grammar, step_budget=max(_LEAST_PATIENCE, grammar.step_budget / choices))

    async def _compile(self, rules: str) -> dict[str, str]:
        """One that is remembered waits for no compiler, and a short grammar goes before long ones."""
        result = self._results.pop(rules, None) or await self._pool.run(len(rules), lambda: self._try(rules))
        self._results[rules] = result
        if len(self._results) > _REMEMBERED:
            del self._results[next(iter(self._results))]
        return result

    @functools.cached_property
    def _payload(self) -> wire.PayloadRef:
        """Megabytes, which then need not travel in each request."""
        data = wire.encode(self._tokenizer_info())
        return wire.PayloadRef(ray.put(data), len(data))

    def _try(self, rules: str) -> dict[str, str]:
        """What this returns is remembered, so a death that may not be the grammar's doing is raised instead."""
        if known := self._results.get(rules):  # by now, from a request that was ahead of this one
            return known
        crashes = 0
        for _ in range(2):
            process: Any = getattr(self._own, "process", None)
            if process is None or process.poll() is not None:
                tokenizer_info, process = self._tokenizer_info(), _start()
                if not _ask(process, [tokenizer_info.tokenizer, tokenizer_info.size, tokenizer_info.ends]):
                    continue
                self._own.process = process
            if line := _ask(process, rules):
                return json.loads(line)
            crashes += process.returncode in _CRASHES
            if process.returncode == -signal.SIGPROF or crashes == 2:
                return {"error": _TOO_MUCH}
        message = f"The process that compiles formats ended with status {process.returncode}. Try again."
        raise Unavailable(f"{message} If this lasts, check memory and llguidance on the ingress's node.")


def _start() -> "subprocess.Popen[bytes]":
    # Ray may have brought this code here, to a folder that a new Python would not look in.
    script = f"import sys; sys.path[:] = sys.argv[1:]; import {grammar_compiler.__name__} as trial; trial.main()"
    command = [sys.executable, "-c", script, *sys.path]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def _ask(process: "subprocess.Popen[bytes]", message: object) -> bytes:
    """Its answer, which is empty if it has died."""
    assert process.stdin and process.stdout
    try:
        process.stdin.write(msgpack.packb(message))
        process.stdin.flush()
        line = process.stdout.readline()
    except BrokenPipeError:
        line = b""
    if not line:
        process.wait()
    return line
