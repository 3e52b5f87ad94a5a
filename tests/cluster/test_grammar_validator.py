"""What comes of a grammar whose compiler refuses it, runs out of time, crashes or is killed."""

import asyncio
import signal
import threading

import pytest

from polystage.cluster.core.errors import RequestError
from polystage.cluster.protocols.openai.errors import status_of
from polystage.cluster.protocols.openai.generate_schema import ChatRequest
from polystage.cluster.tasks.generate import grammar_validator
from polystage.cluster.tasks.generate.grammar_validator import GrammarValidator
from polystage.cluster.tasks.generate.grammars import build_grammar
from polystage.cluster.tasks.generate.output_parser import Markup
from polystage.cluster.tasks.generate.tool_formats import HERMES
from polystage.engine.request import TokenizerInfo
from polystage.models.checkpoint.source import Source
from polystage.models.text import Text
from tests.support.tiny import VOCAB, write_tokenizer

COUNT = {"properties": {"count": {"type": "integer"}}}


@pytest.fixture(scope="module")
def tokenizer_info(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("tokens"))
    text = Text(Source.open(str(folder)))
    return TokenizerInfo(text.description(), VOCAB, tuple(text.end_tokens))


@pytest.fixture
def signals():
    """One is sent to the compiler for each grammar that it is given, for as long as they last."""
    return []


@pytest.fixture
def accept(tokenizer_info, signals, monkeypatch):
    ask, processes, validator = grammar_validator._ask, set(), GrammarValidator(lambda: tokenizer_info)

    def interrupted(process, message):
        processes.add(process)
        if signals and isinstance(message, str):
            process.send_signal(signals.pop(0))
            process.wait()
        return ask(process, message)

    def accept(*functions):
        body = ChatRequest(
            messages=[{"role": "user"}], tools=[{"function": f} for f in functions], tool_choice="required"
        )
        return asyncio.run(validator.accept(build_grammar(body.to_input(), Markup(HERMES, {}), {}), 1)).rules

    monkeypatch.setattr(grammar_validator, "_ask", interrupted)
    monkeypatch.setattr(GrammarValidator, "_payload", tokenizer_info)
    yield accept
    for process in processes:
        process.kill()
        process.wait()


def test_a_compiler_that_is_killed_is_not_held_against_the_grammar(accept, signals):
    tool = {"name": "f", "parameters": COUNT, "strict": True}
    signals += [signal.SIGKILL, signal.SIGTERM, signal.SIGABRT]
    with pytest.raises(RequestError, match="Try again") as caught:
        accept(tool)
    assert status_of(caught.value) == 503
    assert "count" in accept(tool) and not signals


@pytest.mark.parametrize("deaths", [[signal.SIGPROF], [signal.SIGABRT] * 2], ids=["time", "memory"])
def test_a_grammar_that_is_over_a_limit_is_refused_by_name_and_not_tried_again(accept, signals, deaths):
    signals += deaths
    for _ in range(2):
        with pytest.raises(RequestError, match=r"strict tool heavy.*limit of 3 s") as caught:
            accept({"name": "heavy", "parameters": COUNT, "strict": True})
        assert status_of(caught.value) == 400


def test_only_a_strict_tool_is_refused_and_by_its_name(accept, signals):
    signals.append(signal.SIGPROF)
    strict = {"name": "sure", "parameters": {"required": ["sure_key"]}, "strict": True}
    for parameters in (COUNT, {"properties": {"count": {"enum": list(range(200_000))}}}):  # over time, and over 1 MiB
        rules = accept({"name": "loose", "parameters": parameters}, strict)
        assert "sure_key" in rules and "loose" in rules and "count" not in rules
    odd = {"properties": {"x": {"type": "string", "pattern": "(?!a)"}}}
    with pytest.raises(RequestError, match=r"strict tool odd cannot be enforced.*look-ahead") as caught:
        accept({"name": "loose", "parameters": odd}, strict, {"name": "odd", "parameters": odd, "strict": True})
    assert (status_of(caught.value), caught.value.param) == (400, "tools")


def test_a_known_grammar_does_not_wait_for_busy_compilers(tokenizer_info, monkeypatch):
    release, validator = threading.Event(), GrammarValidator(lambda: tokenizer_info)
    monkeypatch.setattr(GrammarValidator, "_payload", tokenizer_info)
    monkeypatch.setattr(validator, "_try", lambda rules: ("slow" not in rules or release.wait(60)) and {"rules": rules})

    def accepted(pattern):
        body = ChatRequest(messages=[{"role": "user"}], guided_regex=pattern)
        return asyncio.ensure_future(validator.accept(build_grammar(body.to_input(), None, {}), 1))

    async def beside_slow_ones():
        first = await accepted("known")
        slow = [accepted(f"slow{number}") for number in range(4)]
        assert await accepted("known") == first and not any(each.done() for each in slow)
        release.set()
        await asyncio.gather(*slow)

    asyncio.run(beside_slow_ones())
