"""How each family writes tool calls and marks its reasoning, and telling which from its chat template."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class ToolCallFormat:
    """The spelling that calls are written and forced in. They are read more leniently, after any of ``markers``."""

    markers: tuple[str, ...]
    call: str  # with NAME, and ARGUMENTS as JSON
    between: str
    opening: str = ""
    closing: str = ""
    unmarked: bool = False  # an answer that begins with the JSON of a call to a known tool is one, marker or no marker

    def around(self, name: str) -> tuple[str, str]:
        """What stands before a call's arguments, and after them."""
        before, after = self.call.split("ARGUMENTS")
        return before.replace("NAME", json.dumps(name, ensure_ascii=False)[1:-1]), after

    def write(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        written = (json.dumps(arguments, ensure_ascii=False).join(self.around(name)) for name, arguments in calls)
        return self.opening + self.between.join(written) + self.closing


_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
# Qwen3.5 and GLM put tags inside the same marker, and those are read too.
HERMES = ToolCallFormat(("<tool_call>",), f"<tool_call>\n{_OBJECT}\n</tool_call>", "\n")
GRANITE = ToolCallFormat(("<|tool_call|>", "<tool_call>"), _OBJECT, ", ", "<|tool_call|>[", "]", unmarked=True)
MISTRAL = ToolCallFormat(("[TOOL_CALLS]",), _OBJECT, ", ", "[TOOL_CALLS][", "]")
MISTRAL_ARGS = ToolCallFormat(("[TOOL_CALLS]",), "[TOOL_CALLS]NAME[ARGS]ARGUMENTS", "")
LLAMA = ToolCallFormat(("<|python_tag|>",), _OBJECT.replace("arguments", "parameters"), "; ", unmarked=True)
# Every word of any tool format that a tokenizer may hold as one special token.
WORDS = ["<tool_call>", "</tool_call>", "<|tool_call|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"]
WORDS += ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
_SIGNS = {"[ARGS]": MISTRAL_ARGS, "[TOOL_CALLS]": MISTRAL, "<|tool_call|>": GRANITE, "<tool_call>": HERMES}
_SIGNS |= {'"parameters": ': LLAMA}


class Thinking(NamedTuple):
    opening: str
    closing: str
    wrapper: tuple[str, ...] = ()  # what ERNIE puts before and after the answer that follows


def tool_format_of(template: str) -> ToolCallFormat:
    """A model whose template has none is taught Hermes's in its prompt."""
    return next((tool_format for sign, tool_format in _SIGNS.items() if sign in template), HERMES)


def thinking_of(template: str, added: dict[str, int]) -> Thinking | None:
    for opening, closing in (("<think>", "</think>"), ("[THINK]", "[/THINK]")):
        if opening in template or closing in template or closing in added:
            return Thinking(opening, closing, ("<response>", "</response>") if "<response>" in template else ())
    return None
