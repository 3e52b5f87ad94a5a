"""Trying each new grammar in another process, so that one which hangs or crashes its compiler harms nothing."""

import asyncio
import dataclasses
import functools
import json
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import msgpack
import ray

from polystage.actors import wire
from polystage.cluster.api.errors import ApiError
from polystage.cluster.text import grammar_trial
from polystage.cluster.text.grammars import Draft
from polystage.engine.request import Grammar, Lexicon

_LEAST_PATIENCE = 0.002
_TOO_MUCH = f"it takes over the limit of {grammar_trial.MOST_SECONDS} s, or of memory, to compile"


class GrammarCourt:
    def __init__(self, lexicon: Callable[[], Lexicon]) -> None:
        """Nothing is started until a grammar comes."""
        self._lexicon = functools.cache(lexicon)
        self._threads, self._own = ThreadPoolExecutor(2), threading.local()  # each has its process
        self._verdict = functools.lru_cache(128)(self._try)

    async def accept(self, draft: Draft, choices: int) -> Grammar:
        """So many ``choices`` will follow it at once, and share the time that one may take."""
        grammar = await asyncio.get_running_loop().run_in_executor(self._threads, self._accept, draft)
        return dataclasses.replace(grammar, patience=max(_LEAST_PATIENCE, grammar.patience / choices))

    def _accept(self, draft: Draft) -> Grammar:
        verdict = self._verdict(draft.rules)
        if "error" in verdict:
            raise ApiError(f"{draft.param} cannot be enforced: {verdict['error']}. Simplify it.", draft.param)
        return Grammar(verdict["rules"], self._parcel)

    @functools.cached_property
    def _parcel(self) -> wire.Parcel:
        """Megabytes, which then need not travel in each request."""
        data = wire.encode(self._lexicon())
        return wire.Parcel(ray.put(data), len(data))

    def _try(self, rules: str) -> dict[str, str]:
        process = getattr(self._own, "process", None)
        if process is None or process.poll() is not None:
            process = self._own.process = self._start()
        if line := _ask(process, rules):
            return json.loads(line)
        return {"error": _TOO_MUCH}

    def _start(self) -> "subprocess.Popen[bytes]":
        lexicon, pipe = self._lexicon(), subprocess.PIPE
        # Ray may have brought this code here, to a folder that a new Python would not look in.
        script = f"import sys; sys.path[:] = sys.argv[1:]; import {grammar_trial.__name__} as trial; trial.main()"
        command = [sys.executable, "-c", script, *sys.path]
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        if not _ask(process, [lexicon.tokenizer, lexicon.size, lexicon.ends]):
            raise ApiError("llguidance does not start. Reinstall polystage on the ingress's node.", status=503)
        return process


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
