"""Rearranging a conversation's turns for a template that would refuse or drop some of them."""

import itertools
from typing import Any

Turn = dict[str, Any]  # a message as templates take it, but with content that is always a list of parts


def words(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def with_system(turns: list[Turn], text: str) -> list[Turn]:
    first, *rest = turns if turns[0]["role"] == "system" else [{"role": "system", "content": []}, *turns]
    return [first | {"content": [*first["content"], words(text)]}, *rest]


def one_system(turns: list[Turn]) -> list[Turn]:
    """Those that come first are joined, and later ones become the user's."""
    leading = list(itertools.takewhile(lambda each: each["role"] == "system", turns))
    rest = [each | {"role": "user"} if each["role"] == "system" else each for each in turns[len(leading) :]]
    return alternating(leading, system=True) + rest


def system_in_user(turns: list[Turn], last: bool) -> list[Turn]:
    """The first turn, which is the system's, becomes the opening paragraph of the user's first or ``last``."""
    system, *rest = turns
    if not (users := [at for at, each in enumerate(rest) if each["role"] == "user"]):
        return [system | {"role": "user"}, *rest]
    at = users[-1 if last else 0]
    text, parts = "\n".join(part.get("text", "") for part in system["content"]), list(rest[at]["content"])
    following = parts.pop(0)["text"] if parts and parts[0]["type"] == "text" else ""
    rest[at] = rest[at] | {"content": [words(f"{text}\n\n{following}"), *parts]}
    return rest


def alternating(turns: list[Turn], system: bool) -> list[Turn]:
    """For a strict template: perhaps a ``system`` turn, and then the user's and the assistant's by turns."""
    merged: list[Turn] = []
    for turn in turns:
        role = turn["role"] if system or turn["role"] == "assistant" else "user"
        if role == "assistant" and all(each["role"] == "system" for each in merged[-1:]):
            merged.append({"role": "user", "content": []})
        if not merged or merged[-1]["role"] != role:
            merged.append({"role": role, "content": []})
        merged[-1]["content"] += turn["content"]
    return merged
