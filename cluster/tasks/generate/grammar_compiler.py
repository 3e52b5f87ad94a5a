"""A process that compiles grammars to see whether they can be. One that takes too long, or too much, ends it."""

import contextlib
import json
import resource
import signal
import sys
from typing import Any

import msgpack
import psutil

from polystage.cluster.tasks.generate.json_schemas import complaint, for_llguidance, relaxed
from polystage.cluster.tasks.generate.tagged_grammar import Unenforceable, tagged_arguments
from polystage.cluster.tasks.generate.tool_formats import Tags
from polystage.engine.grammar_matcher import GrammarMatcher
from polystage.engine.request import Grammar, TokenizerInfo

MOST_SECONDS = 3  # of processor time, so that a busy machine refuses no more than an idle one
_MOST_BYTES = 2 << 30


def _compile(rules: str, tokenizer_info: TokenizerInfo) -> dict[str, str]:
    """The finished "rules", or an "error", with the "tool" at fault if that is known."""
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        spec = json.loads(rules)
        given, tags = spec["grammars"], spec.get("tags") and Tags(*spec["tags"])
        parts = [{key: value for key, value in each.items() if key not in ("strict", "tool")} for each in given]
        schemas = [(asked, part) for asked, part in zip(given, parts, strict=True) if "json_schema" in part]
        for part in parts:
            if "gbnf" in part:
                part["lark_grammar"] = any_to_lark(part.pop("gbnf"))
        for asked, part in schemas:
            part["json_schema"] = for_llguidance(asked["json_schema"], asked["strict"])
        tagged = tags and any("tool" in asked for asked in given)
        if not tagged and ("rules" in (result := _tried(parts, tokenizer_info)) or not schemas):
            return result
        for asked, part in schemas:
            if (error := complaint(part["json_schema"])) and not asked["strict"]:
                part["json_schema"] = relaxed(asked["json_schema"], of_tool="tool" in asked)
            elif error and "tool" in asked:
                return {"error": " ".join(error.split())[:300], "tool": asked["tool"]}
        if tagged:
            respelled = [_between_tags(*each, tags, spec["tokens"]) for each in zip(given, parts, strict=True)]
            if "rules" in (result := _tried(respelled, tokenizer_info)):
                return result
        return _tried(parts, tokenizer_info)
    except Exception as error:  # the converter raises no kind of its own
        return {"error": str(error).strip().partition("\n")[0][:300] or "it cannot be read"}


def _between_tags(asked: dict[str, Any], part: dict[str, Any], tags: Tags, tokens: dict[str, int]) -> dict[str, Any]:
    """Arguments that tags cannot hold to their schema stay a JSON object, which the parser reads in their place."""
    if "tool" in asked:
        with contextlib.suppress(Unenforceable, RecursionError):
            rules = tagged_arguments(part["json_schema"], asked["strict"], tags, tokens)
            return {"name": part["name"], "lark_grammar": rules}
    return part


def _tried(parts: list[dict[str, Any]], tokenizer_info: TokenizerInfo) -> dict[str, str]:
    matcher = GrammarMatcher(Grammar(rules := json.dumps({"grammars": parts}), tokenizer_info))
    matcher.forbidden([])
    return {"error": matcher.error} if matcher.error else {"rules": rules}


def main() -> None:
    """It reads a tokenizer and then grammars, in msgpack, and writes a line of JSON for each grammar."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends with its input
    messages = msgpack.Unpacker(open(0, "rb", buffering=0), max_buffer_size=1 << 30)  # noqa: SIM115
    tokenizer, size, ends = next(messages)
    tokenizer_info = TokenizerInfo(tokenizer, size, tuple(ends))
    _compile(json.dumps({"grammars": [{"json_schema": {}, "strict": True}]}), tokenizer_info)
    room = psutil.Process().memory_info().vms + _MOST_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (room, resource.getrlimit(resource.RLIMIT_AS)[1]))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    print(flush=True)
    for rules in messages:
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
        result = _compile(rules, tokenizer_info)
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.write(json.dumps(result) + "\n")
        sys.stdout.flush()
