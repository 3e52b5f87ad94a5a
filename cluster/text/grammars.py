"""The grammar that a request's answers must follow: any reasoning, and then its format or its tool calls."""

import json
import re
from typing import Any, NamedTuple

from polystage.cluster.api.errors import ApiError
from polystage.cluster.api.messages import Function, Tool
from polystage.cluster.api.schema import ChatRequest, Structure, TextRequest
from polystage.cluster.text.dialects import WORDS
from polystage.cluster.text.reader import Markup

_MOST_BYTES = 1 << 20
# With free white space, a model can fill its whole answer with it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_WORD = re.compile(f"({'|'.join(map(re.escape, WORDS))})")


class Draft(NamedTuple):
    rules: str  # llguidance's JSON, but for a user's own grammar, which may still be in GBNF
    param: str  # the field to blame


def draft(body: TextRequest, markup: Markup | None, added: dict[str, int]) -> Draft | None:
    """None if the answer is free. ``added`` are the tokenizer's added tokens."""
    rules, (param, structure) = _Rules(added), body.structure or ("tools", None)
    forced, tools = _callable(body) if isinstance(body, ChatRequest) else (False, [])
    if not forced and not structure and not any(each.strict for each in tools):
        return None
    asked = body.response_format and body.response_format.json_schema
    ways = [rules.structure(structure, strict=not asked or asked.strict)] if structure and not forced else []
    if markup and tools:
        ways.append(rules.calls(tools, markup, after_text=not forced and not structure))
    start = f"{rules.reasoning(markup)} ({' | '.join(ways)})"
    text = json.dumps({"grammars": [{"lark_grammar": "\n".join([f"start: {start}", *rules.lines])}, *rules.parts]})
    param = "tools" if forced else param
    if len(text) > _MOST_BYTES:
        raise ApiError(f"{param} is over the limit of {_MOST_BYTES >> 20} MiB for a format. Shorten it.", param)
    return Draft(text, param)


def _callable(body: ChatRequest) -> tuple[bool, list[Function]]:
    """Whether a tool must be called, and those that may be."""
    choice, tools = body.tool_choice, [each.function for each in body.offered]
    if isinstance(choice, Tool):
        tools = [each for each in tools if each.name == choice.function.name]
    forced = choice not in ("auto", "none")
    if forced and not tools:
        raise ApiError("tool_choice asks for a tool that is not in tools. Add it there.", "tool_choice")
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
        return self._json({"type": "object"} if asked.json_schema is None else asked.json_schema, strict)

    def calls(self, tools: list[Function], markup: Markup, after_text: bool) -> str:
        """With ``after_text``, free text may come before them or in their place, but never has a mark in it."""
        dialect, mark = markup.dialect, markup.dialect.marks[0]

        def call(tool: Function) -> str:
            before, after = dialect.around(tool.name)
            schema = self._json({"type": "object"} | (tool.parameters or {"additionalProperties": False}), tool.strict)
            return f"{self._literal(before.removeprefix(mark))} {schema} {self._literal(after)}"

        self.lines.append(f"call: {' | '.join(map(call, tools))}")
        between = self._literal(dialect.between + mark * dialect.call.startswith(mark))
        more = f"({between} call)*" * markup.several
        rest = f"{self._literal(dialect.opening.removeprefix(mark))} call {more} {self._literal(dialect.closing)}"
        leads = [self._through(each, "LEAD") if after_text else self._word(each) for each in dialect.marks]
        calls = f"({' | '.join(leads)}){'?' * dialect.unmarked} {rest}"
        if not after_text:
            return calls
        # A lexeme takes all that it can, so text must not be able to begin as anything else does.
        starts = [r"\s*\[\s*\{" if dialect.closing else r'\s*\{\s*"name"'] * dialect.unmarked
        starts += [re.escape(markup.thinking.opening)] if markup.thinking else []
        self.lines.append("LEAD: TEXT" + "".join(f" & ~/{each}(?s:.*)/" for each in starts))
        self.lines.append(f"FREE: LEAD & ~/(?s:.*)({'|'.join(map(re.escape, dialect.marks))})(?s:.*)/")
        return f"FREE | {calls}"

    def reasoning(self, markup: Markup | None) -> str:
        if not markup or not markup.thinking:
            return ""
        opening, closing, _ = markup.thinking
        whole = f'{self._through(closing, "TEXT")} "\\n\\n"'
        return whole if markup.thinks_already else f"({self._word(opening)} {whole})?"

    def _through(self, word: str, text: str) -> str:
        """Such text as far as the first ``word``, whether that comes as its own token or spelled out."""
        self.lines.append(f"{(name := f'through{len(self.lines)}')}[lazy]: {text} {_quoted(word)}")
        return f"({name} | {text} <[{self._added[word]}]>)" if word in self._added else name

    def _json(self, schema: dict[str, Any], strict: bool) -> str:
        """Unless it is ``strict``, keywords that cannot be enforced are passed over."""
        schema = schema if strict else _without_lookaround(schema)
        return self._part(
            json_schema=schema | {"x-guidance": _SPACING | {"lenient": not strict, "coerce_one_of": not strict}}
        )

    def _part(self, **grammar: Any) -> str:
        self.parts.append({"name": f"part{len(self.parts)}", **grammar})
        return f"@{self.parts[-1]['name']}"

    def _literal(self, text: str) -> str:
        return " ".join(map(self._word, filter(None, _WORD.split(text))))

    def _word(self, text: str) -> str:
        return (
            f"<[{self._added[text]}]>" if text in self._added and text[0] in "<[" and len(text) > 2 else _quoted(text)
        )


def _without_lookaround(schema: Any) -> Any:
    """llguidance would refuse such a pattern even when it is lenient."""
    if isinstance(schema, list):
        return list(map(_without_lookaround, schema))
    if not isinstance(schema, dict):
        return schema
    odd = isinstance(pattern := schema.get("pattern"), str) and re.search(r"\(\?<?[=!]|\\[1-9b]", pattern)
    return {key: _without_lookaround(value) for key, value in schema.items() if not (odd and key == "pattern")}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
