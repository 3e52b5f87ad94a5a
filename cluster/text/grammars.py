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
    ways = [rules.structure(structure)] if structure and not forced else []
    if markup and tools:
        calls = rules.calls(tools, markup)
        ways += [calls] if forced or structure else rules.text_or(calls, markup)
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

    def structure(self, asked: Structure) -> str:
        from llguidance import regex_to_lark

        if asked.regex is not None:
            return self._part(lark_grammar=f"start: /{regex_to_lark(asked.regex, 'dw')}/" if asked.regex else "start:")
        if asked.choice:
            return self._part(lark_grammar=f"start: CHOICE\nCHOICE: {' | '.join(map(_quoted, asked.choice))}")
        if asked.grammar is not None:
            return self._part(gbnf=asked.grammar)
        return self._json({"type": "object"} if asked.json_schema is None else asked.json_schema, strict=True)

    def calls(self, tools: list[Function], markup: Markup) -> str:
        dialect = markup.dialect

        def call(tool: Function) -> str:
            before, after = map(self._literal, dialect.around(tool.name))
            schema = {"type": "object"} | (tool.parameters or {"additionalProperties": False})
            return f"{before} {self._json(schema, tool.strict)} {after}"

        self.lines.append(f"call: {' | '.join(map(call, tools))}")
        more = f"({self._literal(dialect.between)} call)*" if markup.several else ""
        marks = f"({' | '.join(map(self._word, dialect.marks))})?" if dialect.unmarked else ""
        opening = dialect.opening.removeprefix(dialect.marks[0]) if marks else dialect.opening
        return f"{marks} {self._literal(opening)} call {more} {self._literal(dialect.closing)}"

    def text_or(self, calls: str, markup: Markup) -> list[str]:
        """Free text, in which whatever begins like a call must go on as a right one."""
        starts = [f"(?s:.*){re.escape(each)}" for each in markup.dialect.marks]
        starts += [r"\s*(\[\s*)?\{"] if markup.dialect.unmarked else []
        starts += [re.escape(markup.thinking.opening)] if markup.thinking else []
        self.lines.append(f"FREE: TEXT & ~/({'|'.join(starts)})(?s:.*)/")
        # A lexeme takes all that it can, so text may come first only where a mark is a token of its own.
        if markup.dialect.marks[0] in self._added and not markup.dialect.unmarked:
            return ["FREE", f"FREE? {calls}"]
        return ["FREE", calls]

    def reasoning(self, markup: Markup | None) -> str:
        if not markup or not markup.thinking:
            return ""
        opening, closing, _ = markup.thinking
        self.lines.append(f"thought[lazy]: TEXT {_quoted(closing)}")
        thought = f"(thought | TEXT <[{self._added[closing]}]>)" if closing in self._added else "thought"
        whole = f'{thought} "\\n\\n"'
        return whole if markup.thinks_already else f"({self._word(opening)} {whole})?"

    def _json(self, schema: dict[str, Any], strict: bool) -> str:
        """Unless it is ``strict``, keywords that cannot be enforced are passed over."""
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


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
