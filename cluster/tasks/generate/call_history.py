"""Fitting a conversation's earlier calls and their results to what a family's template assumes of them."""

import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

from polystage.cluster.tasks.generate import tool_formats
from polystage.cluster.tasks.generate.chat_turns import Turn, words
from polystage.cluster.tasks.generate.tool_formats import ToolCallFormat
from polystage.models.control_tokens import unescape

# Nothing but its place says which call a result answers.
_BY_PLACE = (tool_formats.DEEPSEEK_V3, tool_formats.DEEPSEEK_V31, tool_formats.DEEPSEEK_V32, tool_formats.DEEPSEEK_V4)
_Answered = list[tuple[dict[str, Any], list[Turn]]]  # each call, with its results


def fit_calls(turns: list[Turn], tool_format: ToolCallFormat) -> list[Turn]:
    if "[TOOL_CALLS]" in tool_format.markers:
        return list(map(_with_short_ids, turns))
    if tool_format is tool_formats.HARMONY:
        return list(_one_call_each(turns))
    if tool_format.call_id:
        return list(_with_own_ids(turns, tool_format))
    if tool_format in _BY_PLACE:
        return [each for turn, calls in _answered(turns) for each in (turn, *_results(calls))]
    return turns


def _with_short_ids(turn: Turn) -> Turn:
    """Mistral's templates take only nine letters and digits."""

    def short(escaped: str) -> str:
        given = unescape(escaped)
        return escaped if len(given) == 9 and given.isalnum() else hashlib.sha256(given.encode()).hexdigest()[:9]

    if turn["role"] == "tool":
        return turn | {"tool_call_id": short(turn["tool_call_id"])}
    calls = [each | {"id": short(each["id"])} for each in turn.get("tool_calls", ())]
    return turn | {"tool_calls": calls} if calls else turn


def _with_own_ids(turns: list[Turn], tool_format: ToolCallFormat) -> Iterator[Turn]:
    """Kimi's id is the only place where a call names its tool, so a client's own would hide that."""
    indices = itertools.count()
    for turn, calls in _answered(turns):
        renamed: _Answered = []
        for call, results in calls:
            own = tool_format.id_of(call["function"]["name"], next(indices))
            renamed.append((call | {"id": own}, [each | {"tool_call_id": own} for each in results]))
        yield turn | {"tool_calls": [call for call, _ in renamed]} if calls else turn
        yield from _results(renamed)


def _one_call_each(turns: list[Turn]) -> Iterator[Turn]:
    """Harmony's shows only a message's first call, and before it either ``thinking`` or text, as reasoning."""
    for turn, calls in _answered(turns):
        if not calls:
            yield turn
            continue
        said = [turn.get("reasoning"), *(part.get("text") for part in turn["content"])]
        turn = turn | {"content": [words("")], "thinking": "\n".join(filter(None, said)) or turn.get("thinking", "")}
        for call, results in calls:
            yield turn | {"tool_calls": [call]}
            yield from results
            turn = turn | {"thinking": ""}


def _answered(turns: list[Turn]) -> Iterator[tuple[Turn, _Answered]]:
    """Each turn, with any calls and the results that follow. One whose id is unknown answers the first call left."""
    at = 0
    while at < len(turns):
        turn, at = turns[at], at + 1
        calls: _Answered = [(each, []) for each in turn.get("tool_calls", ())]
        waiting: dict[str, list[list[Turn]]] = {}
        for call, results in reversed(calls):
            waiting.setdefault(call["id"], []).append(results)
        unknown: list[Turn] = []
        while calls and at < len(turns) and turns[at]["role"] == "tool":
            places = waiting.get(turns[at]["tool_call_id"])
            (places.pop() if places else unknown).append(turns[at])
            at += 1
        left = iter([results for _, results in calls if not results])
        for result in unknown:
            next(left, calls[-1][1]).append(result)
        yield turn, calls


def _results(calls: _Answered) -> list[Turn]:
    return [result for _, results in calls for result in results]
