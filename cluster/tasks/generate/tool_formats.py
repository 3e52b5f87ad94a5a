"""How each family writes tool calls and marks its reasoning, and telling which from its chat template.

A ``ToolCallFormat`` is all that the parser and the grammar know of a family.
"""

# ruff: noqa: RUF001
import json
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

DSML = "｜DSML｜"  # one token, within tags that are otherwise text
_WORD = re.compile(rf"{DSML}|<(?!/?{DSML})[^<>\s\"=]+>|\[[A-Z_]+\]")
_NAMED_IN_JSON = '{"name": "NAME", '


class Tags(NamedTuple):
    """Arguments that are written one by one, each as KEY and VALUE. A string has no quotes, and the rest are JSON."""

    string: str
    other: str = ""  # for the rest, if the tags tell them apart. Otherwise only the schema does
    none: str = ""  # what may stand in the place of no arguments
    python: bool = False  # True, False and None may be spelled so

    def write(self, arguments: dict[str, Any]) -> str:
        def tagged(key: str, value: Any) -> str:
            if isinstance(value, str):
                return _filled(self.string, KEY=key, VALUE=value)
            return _filled(self.other or self.string, KEY=key, VALUE=json.dumps(value, ensure_ascii=False))

        return "".join(map(tagged, arguments, arguments.values())) or self.none


def around_value(spelling: str) -> tuple[str, str, str]:
    """What stands before an argument's key, between that and its value, and after its value."""
    before, middle, after = re.split("KEY|VALUE", spelling)
    return before, middle, after


@dataclass(frozen=True)
class ToolCallFormat:
    """The spelling that calls are written and forced in. They are read more leniently, after any of ``markers``."""

    markers: tuple[str, ...]
    call: str  # with NAME and ARGUMENTS, and perhaps its INDEX among the conversation's calls or an ID
    between: str = ""
    opening: str = ""
    closing: str = ""
    tags: Tags | None = None  # without them, the arguments are a JSON object
    variants: tuple[str, ...] = ()  # of ``call``, which the model may write instead
    unmarked: bool = False  # an answer that begins with the JSON of a call to a known tool is one, marker or no marker
    call_id: str = ""  # the ids that its template needs, with NAME and INDEX

    @property
    def is_json(self) -> bool:
        """Whether each call, with its name, is a JSON object."""
        return _NAMED_IN_JSON in self.call

    @cached_property
    def kin(self) -> tuple["ToolCallFormat", ...]:
        """Itself, and then those with the same marker. A model sometimes slips into one of them."""
        return self, *(each for each in FORMATS if each != self and set(each.markers) & set(self.markers))

    @cached_property
    def words(self) -> tuple[str, ...]:
        """Those that a tokenizer may hold as one token."""
        spellings = [(*each.markers, each.call, *each.variants, each.between, each.closing) for each in self.kin]
        spellings += [(each.tags.string,) for each in self.kin if each.tags]
        found = (word for spelling in spellings for word in _WORD.findall(" ".join(spelling)))
        return tuple(dict.fromkeys(found))

    def id_of(self, name: str, index: int) -> str:
        return _filled(self.call_id, NAME=name, INDEX=str(index))

    def write(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        written = (
            _filled(
                self.call,
                NAME=json.dumps(name, ensure_ascii=False)[1:-1],
                INDEX=str(index),
                ARGUMENTS=self.tags.write(arguments) if self.tags else json.dumps(arguments, ensure_ascii=False),
            )
            for index, (name, arguments) in enumerate(calls)
        )
        return self.opening + self.between.join(written) + self.closing


def _filled(spelling: str, **slots: str) -> str:
    return re.sub("|".join(slots), lambda found: slots[found[0]], spelling)


def _dsml(section: str) -> ToolCallFormat:
    string = f'<{DSML}parameter name="KEY" string="true">VALUE</{DSML}parameter>\n'
    return ToolCallFormat(
        (f"<{DSML}{section}>",),
        f'<{DSML}invoke name="NAME">\nARGUMENTS</{DSML}invoke>\n',
        opening=f"<{DSML}{section}>\n",
        closing=f"</{DSML}{section}>",
        tags=Tags(string, string.replace("true", "false"), none="\n"),
    )


_OBJECT = _NAMED_IN_JSON + '"arguments": ARGUMENTS}'
HERMES = ToolCallFormat(("<tool_call>",), f"<tool_call>\n{_OBJECT}\n</tool_call>", "\n")
QWEN_XML = replace(
    HERMES,
    call="<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
    tags=Tags("<parameter=KEY>\nVALUE\n</parameter>\n", python=True),
)
GLM_45 = replace(
    HERMES,
    call="<tool_call>NAME\nARGUMENTS</tool_call>",
    tags=Tags("<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n"),
)
GLM_47 = ToolCallFormat(
    ("<tool_call>",),
    "<tool_call>NAMEARGUMENTS</tool_call>",
    tags=Tags("<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>"),
)
GRANITE = ToolCallFormat(("<|tool_call|>", "<tool_call>"), _OBJECT, ", ", "<|tool_call|>[", "]", unmarked=True)
LLAMA = ToolCallFormat(("<|python_tag|>",), _OBJECT.replace("arguments", "parameters"), "; ", unmarked=True)
MISTRAL = ToolCallFormat(
    ("[TOOL_CALLS]",), _OBJECT, ", ", "[TOOL_CALLS][", "]", variants=(_OBJECT[:-1] + ', "id": "ID"}',)
)
MISTRAL_SPACED = replace(MISTRAL, opening="[TOOL_CALLS] [")
MISTRAL_ARGS = ToolCallFormat(
    ("[TOOL_CALLS]",), "[TOOL_CALLS]NAME[ARGS]ARGUMENTS", variants=("[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]ARGUMENTS",)
)
MINIMAX = ToolCallFormat(
    ("<minimax:tool_call>",),
    '<invoke name="NAME">\nARGUMENTS</invoke>\n',
    opening="<minimax:tool_call>\n",
    closing="</minimax:tool_call>",
    tags=Tags('<parameter name="KEY">VALUE</parameter>\n'),
)
KIMI = ToolCallFormat(
    ("<|tool_calls_section_begin|>",),
    "<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
    opening="<|tool_calls_section_begin|>",
    closing="<|tool_calls_section_end|>",
    call_id="functions.NAME:INDEX",
)
DEEPSEEK_V31 = ToolCallFormat(
    ("<｜tool▁calls▁begin｜>",),
    "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜>",
    opening="<｜tool▁calls▁begin｜>",
    closing="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜>",
    between="\n",
)
DEEPSEEK_V32, DEEPSEEK_V4 = _dsml("function_calls"), _dsml("tool_calls")
# A call is a message of its own, whose header names the tool. What ends that message ends the answer too.
HARMONY = ToolCallFormat(
    (),
    "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
    "<|end|><|start|>assistant",
    variants=(
        " to=functions.NAME<|channel|>commentary json<|message|>ARGUMENTS",
        " to=functions.NAME<|channel|>commentary <|constrain|>json<|message|>ARGUMENTS",
    ),
)

# A template has the first format whose signs are all in it.
_SIGNS = {
    HARMONY: ("<|channel|>", "<|call|>"),
    DEEPSEEK_V32: (DSML, "function_calls"),
    DEEPSEEK_V4: (DSML, "tool_calls>"),
    DEEPSEEK_V3: ("<｜tool▁sep｜>", "```json"),
    DEEPSEEK_V31: ("<｜tool▁sep｜>",),
    KIMI: ("<|im_middle|>", "tool_declare"),
    MINIMAX: ("<minimax:tool_call>",),
    MISTRAL_ARGS: ("[ARGS]",),
    MISTRAL_SPACED: ("[TOOL_CALLS] [",),
    MISTRAL: ("[TOOL_CALLS]",),
    GRANITE: ("<|tool_call|>",),
    QWEN_XML: ("<tool_call>", "<function=", "<parameter="),
    GLM_47: ("</arg_key><arg_value>",),
    GLM_45: ("<arg_key>",),
    HERMES: ("<tool_call>",),
    LLAMA: ('"parameters": ',),
}
FORMATS = tuple(_SIGNS)


class Thinking(NamedTuple):
    opening: str
    closing: str
    wrapper: tuple[str, ...] = ()  # what ERNIE puts before and after the answer that follows


def tool_format_of(template: str) -> ToolCallFormat:
    """A model whose template has none is taught Hermes's in its prompt."""
    return next((each for each, signs in _SIGNS.items() if all(sign in template for sign in signs)), HERMES)


def thinking_of(template: str, added: dict[str, int]) -> Thinking | None:
    """None for Harmony too, whose reasoning is a message and not a block within one."""
    wraps = "<response>" in template and tool_format_of(template) is not MINIMAX  # which puts tools' results in that
    for opening, closing in (("<think>", "</think>"), ("[THINK]", "[/THINK]")):
        if opening in template or closing in template or closing in added:
            return Thinking(opening, closing, ("<response>", "</response>") if wraps else ())
    return None
