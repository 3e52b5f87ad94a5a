"""The grammar that a request's answers must follow: any reasoning, and then its format or its tool calls."""

import json
import re
from typing import Any, NamedTuple

from polystage.cluster.core.errors import InvalidRequest
from polystage.cluster.tasks.generate.harmony_grammar import harmony_rule
from polystage.cluster.tasks.generate.inputs import Conversation, GenerateInput, Structure
from polystage.cluster.tasks.generate.lark_rules import LarkRules, quoted
from polystage.cluster.tasks.generate.messages import Function, Tool
from polystage.cluster.tasks.generate.output_parser import Markup
from polystage.cluster.tasks.generate.tool_formats import HARMONY, ToolCallFormat

_MOST_BYTES = 1 << 20
_MOST_NAMED = 8
_OBJECT = {"type": "object"}
_SLOT = re.compile(r"\b(INDEX|ID)\b")
_TERMINALS = ["INDEX: /[0-9]{1,6}/", "ID: /[a-zA-Z0-9]{9}/", r"GAP: /\n{1,3}/"]


class GrammarSpec(NamedTuple):
    """The ``rules`` are llguidance's JSON, but for schemas, tags and GBNF, which ``grammar_compiler`` finishes."""

    rules: str
    param: str  # the field to blame
    strict_tools: tuple[str, ...] = ()
    fallback: str | None = None  # rules in which a tool that is not strict takes any object


def build_grammar(given: GenerateInput, markup: Markup | None, added: dict[str, int]) -> GrammarSpec | None:
    """None if the answer is free. ``added`` are the tokenizer's added tokens."""
    output_format = given.output_format
    forced, tools = _callable(given.conversation) if given.conversation else (False, [])
    strict_tools = tuple(each.name for each in tools if each.strict)
    if not forced and not output_format and not strict_tools:
        return None
    rules = _Rules({word: added[word] for word in markup.words if word in added} if markup else {})
    answer = rules.structure(output_format.structure, output_format.strict) if output_format and not forced else ""
    free = not forced and not output_format
    if markup and markup.tool_format is HARMONY:
        call = "" if markup.continues else rules.call(tools, HARMONY)
        start = harmony_rule(rules, answer, call, markup.continues, free)
    else:
        ways = [answer, rules.calls(tools, markup, after_text=free) if markup and tools else ""]
        start = rules.after_reasoning(f"({' | '.join(filter(None, ways))})", markup, may_call=bool(tools))
    main = {"lark_grammar": rules.grammar(start)}
    shared = {"tokens": rules.tokens, "tags": markup and markup.tool_format.tags}
    loose = [each | {"json_schema": _OBJECT} if "tool" in each and not each["strict"] else each for each in rules.parts]
    full, fallback = (json.dumps({"grammars": [main, *parts]} | shared) for parts in (rules.parts, loose))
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


class _Rules(LarkRules):
    def __init__(self, tokens: dict[str, int]) -> None:
        super().__init__(tokens)
        self.lines += _TERMINALS
        self.parts: list[dict[str, Any]] = []

    def structure(self, asked: Structure, strict: bool) -> str:
        from llguidance import regex_to_lark

        if asked.regex is not None:
            return self._part(lark_grammar=f"start: /{regex_to_lark(asked.regex, 'dw')}/" if asked.regex else "start:")
        if asked.choice:
            return self._part(lark_grammar=f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, asked.choice))}")
        if asked.grammar is not None:
            return self._part(gbnf=asked.grammar)
        return self._part(json_schema=_OBJECT if asked.json_schema is None else asked.json_schema, strict=strict)

    def calls(self, tools: list[Function], markup: Markup, after_text: bool) -> str:
        """With ``after_text``, free text may come before them or in their place, but never has a marker in it."""
        tool_format, marker = markup.tool_format, markup.tool_format.markers[0]
        between = self.literal(tool_format.between + marker * tool_format.call.startswith(marker))
        call = self.rule(self.call(tools, tool_format, marker))
        more = f"({between} {call})*" * markup.several
        opening, closing = self.literal(tool_format.opening.removeprefix(marker)), self.literal(tool_format.closing)
        # A model that ends its last call with a line break must not be made to go on to another.
        closing = closing or '"\\n"?' * (tool_format.between == "\n")
        self.lines.append(f"after_marker: {opening} {call} {more} {closing}")
        leads = [self.through(each, "LEAD") if after_text else self.literal(each) for each in tool_format.markers]
        calls = f"({' | '.join(leads)}){'?' * tool_format.unmarked} after_marker"
        if not after_text:
            return calls if tool_format.unmarked else f"GAP? {calls}"
        # A lexeme takes all that it can, so text must not be able to begin as anything else does.
        starts = [r"\s*\[\s*\{" if tool_format.closing else r'\s*\{\s*"name"'] * tool_format.unmarked
        starts += [re.escape(markup.thinking.opening)] if markup.thinking else []
        self.lines.append("LEAD: TEXT" + "".join(f" & ~/{each}(?s:.*)/" for each in starts))
        return f"{self.terminal(self.without('LEAD', *tool_format.markers))} | {calls}"

    def after_reasoning(self, answer: str, markup: Markup | None, may_call: bool) -> str:
        """Calls in the reasoning are read as calls, so a marker there begins calls that keep to their schemas."""
        if not markup or not markup.thinking:
            return answer
        opening, closing, _ = markup.thinking
        # Free text could begin with a gap that is optional, and would then run on into a call that has no marker.
        gap = quoted("\n\n") if markup.tool_format.unmarked else "GAP?"
        ways = [f"{self.through(closing)} {gap} {answer}"]
        ways += [f"{self.through(marker)} after_marker" for marker in markup.tool_format.markers if may_call]
        opened = f"({' | '.join(ways)})"
        return opened if markup.thinks_already else f"GAP? {self.literal(opening)} {opened} | {answer}"

    def call(self, tools: list[Function], tool_format: ToolCallFormat, marker: str = "") -> str:
        """One call to any of them, without the ``marker`` that it may begin with."""

        def spelled(text: str, name: str) -> str:
            pieces = _SLOT.split(text)
            pieces[::2] = (self.literal(each.replace("NAME", name)) for each in pieces[::2])
            return " ".join(pieces)

        ways = []
        for tool in tools:
            parameters = _OBJECT | (tool.parameters or {"additionalProperties": False})
            arguments = self._part(json_schema=parameters, strict=tool.strict, tool=tool.name)
            for spelling in (tool_format.call, *tool_format.variants):
                before, after = spelling.removeprefix(marker).split("ARGUMENTS")
                ways.append(f"{spelled(before, tool.name)} {arguments} {spelled(after, tool.name)}")
        return " | ".join(ways)

    def _part(self, **grammar: Any) -> str:
        self.parts.append({"name": f"part{len(self.parts)}", **grammar})
        return f"@{self.parts[-1]['name']}"
