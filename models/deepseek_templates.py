"""Chat templates for DeepSeek V3.2 and V4, whose checkpoints have a Python program in the place of one.

The layout is here. The models were trained on the wording of that program's instructions, so those are read from it.
"""

# ruff: noqa: RUF001
import ast
import json
import os
from contextlib import suppress
from pathlib import Path
from string import Formatter
from typing import Any

from polystage.platforms.errors import PolystageError

_ENCODERS = {
    "deepseek_v32": ("encoding/encoding_dsv32.py", "TOOLS_SYSTEM_TEMPLATE"),
    "deepseek_v4": ("encoding/encoding_dsv4.py", "TOOLS_TEMPLATE"),
}
_SCHEMAS = "{tool_schemas}"
_PLACEHOLDERS = {
    None: "",
    "tool_schemas": _SCHEMAS,
    "dsml_token": "｜DSML｜",
    "thinking_start_token": "<think>",
    "thinking_end_token": "</think>",
}


def shipped_instructions(folder: Path, model_type: str) -> dict[str, str]:
    """The template's variable ``shipped``. It lacks whatever the checkpoint does."""
    file, name = _ENCODERS[model_type]
    constants, found = _constants(folder / file), {}
    with suppress(KeyError, TypeError, ValueError):  # absent, or with placeholders that only the program can fill
        text = "".join(words + _PLACEHOLDERS[slot] for words, slot, _, _ in Formatter().parse(constants[name]))
        found["before_tools"], found["after_tools"] = text.split(_SCHEMAS)
    if isinstance(efforts := constants.get("REASONING_EFFORT_PROMPTS"), dict):
        found |= {level: text for level, text in efforts.items() if level in ("low", "high", "max")}
    elif "REASONING_EFFORT_MAX" in constants:  # V4's preview
        found |= {"high": "", "max": constants["REASONING_EFFORT_MAX"]}
    return {key: text for key, text in found.items() if isinstance(text, str)}


def _constants(path: Path) -> dict[str, Any]:
    """The literals that a Python file assigns at its top level. It is never run."""
    try:
        statements = ast.parse(path.read_bytes()).body if os.path.lexists(path) else []
    except (OSError, SyntaxError, ValueError) as error:
        raise PolystageError(
            f"{path} cannot be read as Python ({error}). Restore it from the model's source."
        ) from None
    constants = {}
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                with suppress(TypeError, ValueError):
                    constants[name] = ast.literal_eval(value)
    return constants


def _how_to_call(section: str) -> str:
    return (
        "## Tools\n\nTo call tools, end your answer in this form:\n\n"
        f'<｜DSML｜{section}>\n<｜DSML｜invoke name="tool">\n'
        '<｜DSML｜parameter name="argument" string="true">value</｜DSML｜parameter>\n'
        f"</｜DSML｜invoke>\n</｜DSML｜{section}>\n\n"
        "Repeat the invoke element for each call, and the parameter element for each argument. A string goes in "
        'unquoted. Any other value is JSON, marked string="false". Finish any reasoning before you call.\n\n'
        "The tools, one schema to a line:\n"
    )


# ``own`` stands in for instructions that are not shipped.
_V32 = {
    "section": "function_calls",
    "thinks_by_default": False,
    "results_are_the_users": False,
    "efforts": {},
    "own": {"before_tools": _how_to_call("function_calls") + "<functions>\n", "after_tools": "\n</functions>\n"},
}
_V4 = {
    "section": "tool_calls",
    "thinks_by_default": True,
    "results_are_the_users": True,
    "efforts": {"minimal": "low", "low": "low", "max": "max"},
    "own": {
        "before_tools": _how_to_call("tool_calls"),
        "after_tools": "\n",
        "low": "",
        "high": "Think the problem through step by step, and check the result before you answer.\n\n",
        "max": "Think for as long as you need. Try other approaches, and check each step before you answer.\n\n",
    },
}

# An answer's reasoning is dropped once the user has spoken again, except by V4 where there are tools.
_BODY = r"""
{%- set thinks = thinking | default(enable_thinking | default(thinks_by_default)) %}
{%- set instructions = dict(own, **shipped | default({})) %}
{%- set turns = messages | rejectattr('role', 'eq', 'system') | list %}
{%- set users = ['user', 'tool'] if results_are_the_users else ['user'] %}
{%- set last = namespace(user=-1) %}
{%- for turn in turns %}
    {%- if turn.role in users and not (results_are_the_users and tools) %}{% set last.user = loop.index0 %}{% endif %}
{%- endfor %}
{%- macro answering(previous) %}
    {{- '\n\n' if previous == 'tool' and not results_are_the_users else '<｜Assistant｜>' }}
{%- endmacro %}

{{- '<｜begin▁of▁sentence｜>' }}
{%- if thinks and efforts %}{{ instructions[efforts.get(reasoning_effort | default('high'), 'high')] }}{% endif %}
{{- messages | selectattr('role', 'eq', 'system') | map(attribute='content') | select | join('\n\n') }}
{%- if tools %}
    {{- '\n\n' + instructions.before_tools }}
    {{- tools | map(attribute='function') | map('tojson') | join('\n') + instructions.after_tools }}
{%- endif %}

{%- for turn in turns %}
    {%- set previous = '' if loop.first else loop.previtem.role %}
    {%- if turn.role in users %}
        {{- '\n\n' if previous in users else '<｜User｜>' }}
        {{- turn.content if turn.role == 'user' else '<tool_result>' + turn.content + '</tool_result>' }}
    {%- elif turn.role == 'tool' %}
        {{- '\n\n<function_results>' if previous != 'tool' }}
        {{- '\n<result>' + turn.content + '</result>' }}
        {{- '\n</function_results>' if loop.last or loop.nextitem.role != 'tool' }}
    {%- else %}
        {{- answering(previous) }}
        {{- '<think>' + turn.reasoning_content | default('') if thinks and loop.index0 > last.user }}
        {{- '</think>' + turn.content }}
        {%- for call in turn.tool_calls %}
            {{- '\n\n<｜DSML｜' + section + '>\n' if loop.first }}
            {{- '<｜DSML｜invoke name="' + call.function.name + '">\n' }}
            {%- for key, value in call.function.arguments | items %}
                {{- '<｜DSML｜parameter name="' + key + '" string="' + (value is string) | tojson + '">' }}
                {{- (value if value is string else value | tojson) + '</｜DSML｜parameter>\n' }}
            {%- else %}
                {{- '\n' if not results_are_the_users }}
            {%- endfor %}
            {{- '</｜DSML｜invoke>\n' }}
            {{- '</｜DSML｜' + section + '>' if loop.last }}
        {%- endfor %}
        {{- '<｜end▁of▁sentence｜>' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- answering(turns[-1].role if turns else '') + ('<think>' if thinks else '</think>') }}
{%- endif %}"""

# By model_type.
TEMPLATES = {
    name: "".join(f"{{% set {key} = {json.dumps(value, ensure_ascii=False)} %}}" for key, value in own.items()) + _BODY
    for name, own in {"deepseek_v32": _V32, "deepseek_v4": _V4}.items()
}
