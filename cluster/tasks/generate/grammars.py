"""The grammar that a request's answers must follow: any reasoning, and then its format or its tool calls."""

import json
import re
from typing import Any, NamedTuple

from polystage.cluster.core.errors import InvalidRequest
from polystage.cluster.tasks.generate.inputs import Conversation, GenerateInput, Structure
from polystage.cluster.tasks.generate.messages import Function, Tool
from polystage.cluster.tasks.generate.output_parser import Markup
from polystage.cluster.tasks.generate.tool_formats import WORDS

_MOST_BYTES = 1 << 20
_MOST_NAMED = 8
_OBJECT = {"type": "object"}
_WORD = re.compile(f"({'|'.join(map(re.escape, WORDS))})")


class GrammarSpec(NamedTuple):
    """The ``rules`` are llguidance's JSON, but for their schemas and GBNF, which ``grammar_compiler`` finishes."""

    rules: str
    param: str  # the field to blame
    strict_tools: tuple[str, ...] = ()
    fallback: str | None = None  # rules in which a tool that is not strict takes any object


def build_grammar(given: GenerateInput, markup: Markup | None, added: dict[str, int]) -> GrammarSpec | None:
    """None if the answer is free. ``added`` are the tokenizer's added tokens."""
    rules, output_format = _Rules(added), given.output_format
    forced, tools = _callable(given.conversation) if given.conversation else (False, [])
    strict_tools = tuple(each.name for each in tools if each.strict)
    if not forced and not output_format and not strict_tools:
        return None
    ways = [rules.structure(output_format.structure, output_format.strict)] if output_format and not forced else []
    if markup and tools:
        ways.append(rules.calls(tools, markup, after_text=not forced and not output_format))
    start = rules.after_reasoning(f"({' | '.join(ways)})", markup, may_call=bool(tools))
    main = {"lark_grammar": "\n".join([f"start: {start}", *rules.lines])}
    loose = [each | {"json_schema": _OBJECT} if "tool" in each and not each["strict"] else each for each in rules.parts]
    full, fallback = (json.dumps({"grammars": [main, *parts]}) for parts in (rules.parts, loose))
    param = output_format.param if output_format and not forced else "tools"
    if min(len(full), len(fallback)) > _MOST_BYTES:
        message = f"is over the limit of {_MOST_BYTES >> 20} MiB for a format. Shorten it."
        raise InvalidRequest(f"{subject(param, strict_tools)} {message}", param)
    full = fallback if len(full) > _MOST_BYTES else full
    return GrammarSpec(full, param, strict_tools, None if fallback == full else fallback)


def subject(param: str, strict_tools: tuple[str, ...]) -> str:
    """What a refusal is about, where no one schema is known to be at fault."""
    names = ", ".join(strict_tools[:_MOST_NAMED]) + " and others" * (len(strict_tools) > _MOST_NAMED)
    return f"{param} (with the strict tool{'s' * (len(strict_tools) > 1)} {names})" if names else param


def _callable(conversation: Conversation) -> tuple[bool, list[Function]]:
    """Whether a tool must be called, and those that may be."""
    choice, tools = conversation.tool_choice, [each.function for each in conversation.offered]
    if isinstance(choice, Tool):
        tools = [each for each in tools if each.name == choice.function.name]
    forced = choice not in ("auto", "none")
    if forced and not tools:
        raise InvalidRequest("tool_choice asks for a tool that is not in tools. Add it there.", "tool_choice")
    return forced, tools


class _Rules:
    """Each method returns an expression in llguidance's Lark, and keeps what that refers to."""

    def __init__(self, added: dict[str, int]) -> None:
        self._added = added
        self.lines = ["TEXT: /(?s:.*)/"]
        self.parts: list[dict[str, Any]] = []

    def structure(self, asked: Structure, strict: bool) -> str:
        from llguidance import regex_to_lark

        if asked.regex is not None:
            return self._part(lark_grammar=f"start: /{regex_to_lark(asked.regex, 'dw')}/" if asked.regex else "start:")
        if asked.choice:
            return self._part(lark_grammar=f"start: CHOICE\nCHOICE: {' | '.join(map(_quoted, asked.choice))}")
        if asked.grammar is not None:
            return self._part(gbnf=asked.grammar)
        return self._part(json_schema=_OBJECT if asked.json_schema is None else asked.json_schema, strict=strict)

    def calls(self, tools: list[Function], markup: Markup, after_text: bool) -> str:
        """With ``after_text``, free text may come before them or in their place, but never has a marker in it."""
        tool_format, marker = markup.tool_format, markup.tool_format.markers[0]

        def call(tool: Function) -> str:
            before, after = tool_format.around(tool.name)
            parameters = _OBJECT | (tool.parameters or {"additionalProperties": False})
            schema = self._part(json_schema=parameters, strict=tool.strict, tool=tool.name)
            return f"{self._literal(before.removeprefix(marker))} {schema} {self._literal(after)}"

        self.lines.append(f"call: {' | '.join(map(call, tools))}")
        between = self._literal(tool_format.between + marker * tool_format.call.startswith(marker))
        more = f"({between} call)*" * markup.several
        opening, closing = self._literal(tool_format.opening.removeprefix(marker)), self._literal(tool_format.closing)
        self.lines.append(f"after_marker: {opening} call {more} {closing}")
        leads = [self._through(each, "LEAD") if after_text else self._word(each) for each in tool_format.markers]
        calls = f"({' | '.join(leads)}){'?' * tool_format.unmarked} after_marker"
        if not after_text:
            return calls
        # A lexeme takes all that it can, so text must not be able to begin as anything else does.
        starts = [r"\s*\[\s*\{" if tool_format.closing else r'\s*\{\s*"name"'] * tool_format.unmarked
        starts += [re.escape(markup.thinking.opening)] if markup.thinking else []
        self.lines.append("LEAD: TEXT" + "".join(f" & ~/{each}(?s:.*)/" for each in starts))
        self.lines.append(f"FREE: LEAD & ~/(?s:.*)({'|'.join(map(re.escape, tool_format.markers))})(?s:.*)/")
        return f"FREE | {calls}"

    def after_reasoning(self, answer: str, markup: Markup | None, may_call: bool) -> str:
        """Calls in the reasoning are read as calls, so a marker there begins calls that keep to their schemas."""
        if not markup or not markup.thinking:
            return answer
        opening, closing, _ = markup.thinking
        ways = [f'{self._through(closing, "TEXT")} "\\n\\n" {answer}']
        ways += [f"{self._through(marker, 'TEXT')} after_marker" for marker in markup.tool_format.markers if may_call]
        opened = f"({' | '.join(ways)})"
        return opened if markup.thinks_already else f"{self._word(opening)} {opened} | {answer}"

    def _through(self, word: str, text: str) -> str:
        """Such text as far as the first ``word``, whether that comes as its own token or spelled out."""
        self.lines.append(f"{(name := f'through{len(self.lines)}')}[lazy]: {text} {_quoted(word)}")
        return f"({name} | {text} <[{self._added[word]}]>)" if word in self._added else name

    def _part(self, **grammar: Any) -> str:
        self.parts.append({"name": f"part{len(self.parts)}", **grammar})
        return f"@{self.parts[-1]['name']}"

    def _literal(self, text: str) -> str:
        return " ".join(map(self._word, filter(None, _WORD.split(text))))

    def _word(self, text: str) -> str:
        return (
            f"<[{self._added[text]}]>" if text in self._added and text[0] in "<[" and len(text) > 2 else _quoted(text)
        )


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
