"""Telling a model of tools that its chat template does not show."""

import json
from typing import Any

from polystage.cluster.tasks.generate.tool_formats import DEEPSEEK_V31, ToolCallFormat


def tool_prompt(tools: list[dict[str, Any]], tool_format: ToolCallFormat) -> str:
    """For the end of the system message."""
    functions = [each["function"] for each in tools]
    if tool_format is DEEPSEEK_V31:
        return _as_deepseek_was_trained(functions)
    listed = "\n".join(json.dumps(each, ensure_ascii=False) for each in functions)
    call = tool_format.write([("tool_name", {"argument_name": "value"})])
    return (
        f"You can call these tools:\n{listed}\n\nTo call one, write this, with its name and its own arguments:\n{call}"
    )


def _as_deepseek_was_trained(functions: list[dict[str, Any]]) -> str:
    """In the words that V3.1's model card prescribes."""
    listed = "".join(
        f"### {each['name']}\nDescription: {each['description']}\n\n"
        f"Parameters: {json.dumps(each['parameters'], ensure_ascii=False)}\n\n"
        for each in functions
    )
    call = DEEPSEEK_V31.call.replace("NAME", "tool_call_name").replace("ARGUMENTS", "tool_call_arguments")
    return (
        f"\n## Tools\nYou have access to the following tools:\n\n{listed}"
        "IMPORTANT: ALWAYS adhere to this exact format for tool use:\n"
        f"{DEEPSEEK_V31.opening}{call}{{additional_tool_calls}}{DEEPSEEK_V31.closing}\n\n"
        "Where:\n- `tool_call_name` must be an exact match to one of the available tools\n"
        "- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema\n"
        "- For multiple tool calls, chain them directly without separators or spaces"
    )
