"""A process that compiles grammars to see whether they can be. One that takes too long, or too much, ends it."""

import json
import resource
import signal
import sys

import msgpack
import psutil

from polystage.engine.guide import Guide
from polystage.engine.request import Grammar, Lexicon

MOST_SECONDS = 3  # of processor time, so that a busy machine refuses no more than an idle one
_MOST_BYTES = 2 << 30


def _finished(rules: str) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    whole = json.loads(rules)
    for part in whole["grammars"]:
        if "gbnf" in part:
            part["lark_grammar"] = any_to_lark(part.pop("gbnf"))
    return json.dumps(whole)


def _verdict(rules: str, lexicon: Lexicon) -> dict[str, str]:
    try:
        guide = Guide(Grammar(rules := _finished(rules), lexicon))
    except Exception as error:  # the converter raises no kind of its own
        return {"error": str(error).strip().partition("\n")[0][:300] or "it cannot be read"}
    guide.forbidden([])
    return {"error": guide.error} if guide.error else {"rules": rules}


def main() -> None:
    """It reads a lexicon and then drafts, in msgpack, and writes a line of JSON for each draft."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends with its input
    messages = msgpack.Unpacker(open(0, "rb", buffering=0), max_buffer_size=1 << 30)  # noqa: SIM115
    tokenizer, size, ends = next(messages)
    lexicon = Lexicon(tokenizer, size, tuple(ends))
    _verdict(json.dumps({"grammars": [{"json_schema": {}}]}), lexicon)
    room = psutil.Process().memory_info().vms + _MOST_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (room, resource.getrlimit(resource.RLIMIT_AS)[1]))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    print(flush=True)
    for rules in messages:
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
        verdict = _verdict(rules, lexicon)
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.write(json.dumps(verdict) + "\n")
        sys.stdout.flush()
