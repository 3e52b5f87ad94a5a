"""Reading answers back, and trying them against a request's grammar."""

import json
import re

import transformers
from tokenizers import AddedToken

from polystage.cluster.protocols.openai.generate_schema import ChatRequest
from polystage.cluster.tasks.generate.detokenizer import StopMatcher
from polystage.cluster.tasks.generate.grammar_compiler import _compile
from polystage.cluster.tasks.generate.grammars import build_grammar
from polystage.cluster.tasks.generate.output_parser import OutputParser, ParsedOutput
from polystage.engine.grammar_matcher import GrammarMatcher
from polystage.engine.request import Grammar, TokenizerInfo
from tests.support.plans import SHARED
from tests.support.tiny import VOCAB, byte_level
from tests.support.vocabularies import read_text

TEMPLATES = SHARED.parent / "chat-templates"
# What the publishers' tokenizers hold as tokens of their own.
_MARKS = re.compile(
    r"\uff5cDSML\uff5c|<(?!\uff5cDSML)[|\uff5c][^<>\s]+>|</?(?:think|(?:minimax:)?tool_\w+|arg_\w+)>|<\w+_of_turn>"
    r"|\[/?(?:TOOL_\w+|ARGS|CALL_ID|INST|THINK)\]|\]~!?b[\[\]]|\[e~\["
)


def marks_in(template):
    return sorted(set(_MARKS.findall(template)))


def text_with(folder, marks, special=True, template=None):
    core = byte_level(["<|eos|>"])
    core.add_tokens([AddedToken(each, special=special, normalized=False) for each in marks])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<|eos|>", eos_token="<|eos|>")
    tokenizer.save_pretrained(folder)
    return read_text(folder, template)


def exchange(calls, ids="ab", **said):
    """An assistant's calls, and their results in the opposite order."""
    made = [
        {"id": each, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for each, (name, arguments) in zip(ids, calls, strict=False)
    ]
    results = [
        {"role": "tool", "tool_call_id": each["id"], "content": f"of {each['function']['name']}"} for each in made
    ]
    return [{"role": "assistant", "content": "", "tool_calls": made, **said}, *reversed(results)]


def read(markup, *pieces, stops=()):
    """The reasoning, the text and the calls, each with its arguments as written."""
    parser, total = OutputParser(markup, StopMatcher(stops)), ParsedOutput()
    for piece, last in [*((each, False) for each in pieces), ("", True)]:
        output = parser.add(piece, last)
        for part in output.calls:
            assert bool(part.name) == (part.number >= len(total.calls))
        total.add(output)
    assert [each.number for each in total.calls] == list(range(parser.calls))
    return total.reasoning, total.text, [(each.name, each.arguments) for each in total.calls]


def understood(markup, written, stops=()):
    """As ``read``, with arguments parsed. Where the text is cut must make no difference."""
    reasoning, text, calls = total = read(markup, written, stops=stops)
    assert read(markup, *written, stops=stops) == total
    assert all(read(markup, written[:at], written[at:], stops=stops) == total for at in range(len(written)))
    return reasoning, text, [(name, json.loads(arguments)) for name, arguments in calls]


def compiled(text, markup=None, **fields):
    """What the compiler makes of a request's grammar, and the tokenizer that it is for."""
    tokenizer_info = TokenizerInfo(text.description(), max(VOCAB, len(text.tokenizer)), tuple(text.end_tokens))
    given = ChatRequest(**{"messages": [{"role": "user"}]} | fields).to_input()
    return _compile(build_grammar(given, markup, text.added).rules, tokenizer_info), tokenizer_info


def grammar_for(text, markup=None, **fields):
    result, tokenizer_info = compiled(text, markup, **fields)
    assert "error" not in result, result
    return Grammar(result["rules"], tokenizer_info)


def allows(text, grammar, written):
    matcher, tokens = GrammarMatcher(grammar), [*text.encode(written, False), text.end_tokens[0]]
    return not any(matcher.forbidden(tokens[:at])[token] for at, token in enumerate(tokens))
