"""A process on a simulated card, which runs the snippets that tests send it. A simulation cannot be undone."""

import ast
import json
import os
import subprocess
import sys
import textwrap
import traceback
from pathlib import Path

MASKS = ("ASCEND_RT_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "XPU_VISIBLE_DEVICES")
_START = """
import os, sys, torch
from polystage.platforms import registry
from polystage.platforms.cards import Device
from polystage.platforms.simulator import simulate

card = registry.catalogue()[{card!r}]
node = simulate([Device(card, each, card.memory) for each in {ids!r}])
platform = registry.get_platform(card.platform)
device = platform.activate({mine!r})
vendor = getattr(torch, device.type)
"""


class SnippetError(Exception):
    """What a snippet raised, and what the platform made of it."""

    def __init__(self, kind, text, severity, remedy, trace):
        super().__init__(trace)
        self.kind, self.text, self.severity, self.remedy = kind, text, severity, remedy


class Rank:
    """Snippets see the names that ``_START`` makes. The value of a last expression comes back through JSON."""

    def __init__(self, card, ids, mine, **environment):
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tests.support.simulated"],
            cwd=Path(__file__).parents[2],
            env={name: value for name, value in os.environ.items() if name not in MASKS}
            | {"OMP_NUM_THREADS": "1", **environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self(_START.format(card=card, ids=list(ids), mine=mine), keep=True)

    def send(self, source, keep=False):
        print(json.dumps([textwrap.dedent(source), keep]), file=self._process.stdin, flush=True)

    def receive(self):
        value, error = json.loads(self._process.stdout.readline())
        if error:
            raise SnippetError(*error)
        return value

    def __call__(self, source, keep=False):
        """Its names, and so its tensors, are dropped afterwards unless ``keep``."""
        self.send(source, keep)
        return self.receive()

    def refusal(self, source):
        try:
            self(source)
        except SnippetError as refusal:
            return refusal
        raise AssertionError(f"The simulator allowed {source}")

    def close(self):
        self._process.kill()
        self._process.communicate()


def _serve():
    kept, replies, sys.stdout = {}, sys.stdout, sys.stderr
    for line in sys.stdin:
        source, keep = json.loads(line)
        names, tree = kept if keep else dict(kept), ast.parse(source)
        last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else ast.parse("None", mode="eval").body
        try:
            exec(compile(tree, "snippet", "exec"), names)
            reply = json.dumps([eval(compile(ast.Expression(last), "snippet", "eval"), names), None])
        except Exception as error:
            severity, remedy = kept["platform"].diagnose(error) if "platform" in kept else (None, "")
            fields = [type(error).__name__, str(error), severity and severity.value, remedy, traceback.format_exc()]
            reply = json.dumps([None, fields])
        if not keep:
            names.clear()
        print(reply, file=replies, flush=True)


if __name__ == "__main__":
    _serve()
