"""Chat templates for DeepSeek V3.2 and V4, whose checkpoints have a Python program in the place of one.

The instructions in them are DeepSeek's, word for word from its prompt encoders, since the models were trained on them.
"""

# ruff: noqa: RUF001
import json


def _example(section: str, name: str) -> str:
    return (
        f'<｜DSML｜{section}>\n<｜DSML｜invoke name="${name}">\n'
        '<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>\n...\n'
        f'</｜DSML｜invoke>\n<｜DSML｜invoke name="${name}2">\n...\n</｜DSML｜invoke>\n</｜DSML｜{section}>'
    )


_V32 = {
    "section": "function_calls",
    "thinks_by_default": False,
    "results_are_the_users": False,
    "efforts": {},
    "before_tools": (
        "## Tools\n\nYou have access to a set of tools you can use to answer the user's question.\n"
        'You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part of your '
        f"reply to the user:\n{_example('function_calls', 'FUNCTION_NAME')}\n\n"
        "String and scalar parameters should be specified as is without any escaping or quotes, while lists and "
        'objects should use JSON format. The "string" attribute should be set to "true" for string type parameters '
        'and "false" for other types (numbers, booleans, arrays, objects).\n\n'
        "If the thinking_mode is enabled, then after function results you should strongly consider outputting a "
        "thinking block. Here is an example:\n\n<｜DSML｜function_calls>\n...\n</｜DSML｜function_calls>\n\n"
        "<function_results>\n...\n</function_results>\n\n<think>...thinking about results</think>\n\n"
        "Here are the functions available in JSONSchema format:\n<functions>\n"
    ),
    "after_tools": "</functions>\n",
}
_V4 = {
    "section": "tool_calls",
    "thinks_by_default": True,
    "results_are_the_users": True,
    "efforts": {
        "minimal": "",
        "low": "",
        "high": (
            "Reasoning Effort: Absolute maximum with no shortcuts permitted.\nYou MUST be very thorough in your "
            "thinking and comprehensively decompose the problem to resolve the root cause, rigorously stress-testing "
            "your logic against all potential paths, edge cases, and adversarial scenarios.\nExplicitly write out your "
            "entire deliberation process, documenting every intermediate step, considered alternative, and rejected "
            "hypothesis to ensure absolutely no assumption is left unchecked.\n\n"
        ),
        "max": (
            "Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.\nYou MUST reason with the "
            "utmost depth and rigor, leaving absolutely nothing to chance: exhaustively decompose the problem into its "
            "most fundamental components, trace every causal chain to its root, and resolve the underlying cause "
            "rather than any surface symptom.\nDo not stop reasoning until you have independently verified the "
            "solution from multiple angles and are certain that no assumption remains unchecked and no error remains "
            "undiscovered.\n\n"
        ),
    },
    "before_tools": (
        "## Tools\n\nYou have access to a set of tools to help answer the user's question. You can invoke tools by "
        f'writing a "<｜DSML｜tool_calls>" block like the following:\n\n{_example("tool_calls", "TOOL_NAME")}\n\n'
        'String parameters should be specified as is and set `string="true"`. For all other types (numbers, booleans, '
        'arrays, objects), pass the value in JSON format and set `string="false"`.\n\n'
        "If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside "
        "<think>...</think> BEFORE any tool calls or final response.\n\n"
        "Otherwise, output directly after </think> with tool calls or final response.\n\n### Available Tool Schemas\n\n"
    ),
    "after_tools": (
        "\nYou MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.\n"
    ),
}

# An answer's reasoning is dropped once the user has spoken again, except by V4 where there are tools.
_BODY = r"""
{%- set thinks = thinking | default(enable_thinking | default(thinks_by_default)) %}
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
{%- if thinks and efforts %}{{ efforts.get(reasoning_effort | default('high'), efforts.high) }}{% endif %}
{{- messages | selectattr('role', 'eq', 'system') | map(attribute='content') | select | join('\n\n') }}
{%- if tools %}
    {{- '\n\n' + before_tools }}
    {%- for tool in tools %}{{ tool.function | tojson + '\n' }}{% endfor %}
    {{- after_tools }}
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
