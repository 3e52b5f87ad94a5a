"""Telling a model of tools that its chat template does not show."""

import json
from typing import Any

from polystage.cluster.tasks.generate.tool_formats import DEEPSEEK_V31, ToolCallFormat


def tool_prompt(tools: list[dict[str, Any]], tool_format: ToolCallFormat) -> str:
    """For the end of the system message."""
    functions = [each["function"] for each in tools]
    if tool_format is DEEPSEEK_V31:  # in the layout of its model card
        listed = "\n## Tools\n" + "\n\n".join(
            f"### {each['name']}\nDescription: {each['description']}\n\n"
            f"Parameters: {json.dumps(each['parameters'], ensure_ascii=False)}"
            for each in functions
        )
    else:
        listed = "\n".join(json.dumps(each, ensure_ascii=False) for each in functions)
    call = tool_format.write([("tool_name", {"argument_name": "value"})])
    return (
        f"You can call these tools:\n{listed}\n\nTo call one, write this, with its name and its own arguments:\n{call}"
    )
