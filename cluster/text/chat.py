"""Putting a conversation into a model's chat template, and making up for what that template lacks."""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

from polystage.cluster.api.errors import ApiError
from polystage.cluster.api.messages import MediaPart, Message, Tool
from polystage.cluster.api.schema import Conversation
from polystage.cluster.text.dialects import dialect_of, thinking_of
from polystage.cluster.text.reader import Markup
from polystage.models.text import TemplateRefusal, Text

Turn = dict[str, Any]  # a message as templates take it, but with content that is always a list of parts
_ROLES = {"developer": "system", "function": "tool"}
_NEEDLE = "a_few_words"
_LESSON = "You can call these tools:\n{tools}\n\nTo call one, write this, with its name and its own arguments:\n{call}"


class Chat:
    def __init__(self, text: Text) -> None:
        self._text = text
        self._dialect, self._thinking = dialect_of(text.template), thinking_of(text.template, text.added)

    def render(self, body: Conversation, disguise: Callable[[Any], Any] = lambda value: value) -> str:
        """``disguise`` changes all that came from the user."""
        turns, tools = list(map(self._turn, body.messages)), [each.shown() for each in body.offered]
        if tools and not self._shows_tools:
            turns, tools = _with_system(turns, self._lesson(tools)), []
        variables = disguise(self._variables(body) | ({"tools": tools} if tools else {}))
        turns = disguise(turns)
        try:
            return self._render(turns, variables)
        except TemplateRefusal as refusal:
            tidy = _one_system(turns)
            plain = list(map(self._in_words, tidy))
            for simpler in (tidy, _alternating(plain, system=True), _alternating(plain, system=False)):
                with contextlib.suppress(TemplateRefusal):
                    return self._render(simpler, variables)
            message = f"The model's chat template refused the messages: {str(refusal)[:300]}"
            raise ApiError(message, "messages") from None

    def markup(self, body: Conversation, rendered: str) -> Markup:
        """What the answer to ``rendered`` may hold."""
        thinking, ending, tools = self._thinking, rendered[-100:].rstrip(), body.offered
        already = bool(thinking and ending.endswith(thinking.opening))
        if thinking and not already and (ending.endswith(thinking.closing) or body.continue_final_message):
            thinking = None
        schemas = {each.function.name: each.function.parameters for each in tools}
        return Markup(self._dialect, schemas, body.several_calls, thinking, already)

    def _variables(self, body: Conversation) -> dict[str, Any]:
        for name in body.chat_template_kwargs.keys() & self._text.reserved_variables:
            raise ApiError(
                f"chat_template_kwargs.{name} is not a template's variable. Leave it out.", "chat_template_kwargs"
            )
        if body.continue_final_message and body.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt are both true. Leave out one."
            raise ApiError(message, "continue_final_message")
        opens = not body.continue_final_message and body.add_generation_prompt is not False
        variables: dict[str, Any] = {"add_generation_prompt": opens}
        variables |= {"continue_final_message": body.continue_final_message}
        if body.documents:
            variables["documents"] = body.documents
        if effort := body.reasoning_effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return variables | body.chat_template_kwargs

    def _turn(self, message: Message) -> Turn:
        parts = [{"type": p.kind} if isinstance(p, MediaPart) else _words(p.text) for p in message.content]
        turn = (message.model_extra or {}) | {"role": _ROLES.get(message.role, message.role), "content": parts}
        if message.reasoning:
            turn |= {"reasoning": message.reasoning, "reasoning_content": message.reasoning}
        if turn["role"] == "tool":
            turn["tool_call_id"] = self._call_id(message.tool_call_id)
        if message.tool_calls:
            turn["tool_calls"] = [
                {"id": self._call_id(each.id), "type": "function"}
                | {"function": {"name": each.function.name, "arguments": each.function.arguments}}
                for each in message.tool_calls
            ]
        hidden = not self._shows_results if turn["role"] == "tool" else message.tool_calls and not self._shows_calls
        return self._in_words(turn) if hidden else turn

    def _call_id(self, given: str) -> str:
        """Mistral's templates take only nine letters and digits."""
        strict = "[TOOL_CALLS]" in self._dialect.marks and not (len(given) == 9 and given.isalnum())
        return hashlib.sha256(given.encode()).hexdigest()[:9] if strict else given

    def _in_words(self, turn: Turn) -> Turn:
        """With its calls or its result as plain content."""
        if turn["role"] == "tool":
            return {
                "role": "user",
                "content": [_words("<tool_response>"), *turn["content"], _words("</tool_response>")],
            }
        if calls := [(each["function"]["name"], each["function"]["arguments"]) for each in turn.get("tool_calls", ())]:
            said = [each for each in turn["content"] if each != _words("")]
            return {"role": turn["role"], "content": [*said, _words(self._dialect.write(calls))]}
        return turn

    def _lesson(self, tools: list[dict[str, Any]]) -> str:
        listed = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in tools)
        return _LESSON.format(tools=listed, call=self._dialect.write([("tool_name", {"argument_name": "value"})]))

    def _render(self, turns: list[Turn], variables: dict[str, Any]) -> str:
        def shown(parts: list[dict[str, str]]) -> Any:
            plain = all(part["type"] == "text" for part in parts) and self._takes_strings
            return "\n".join(part["text"] for part in parts) if plain else parts

        return self._text.render([turn | {"content": shown(turn["content"])} for turn in turns], variables)

    @cached_property
    def _takes_strings(self) -> bool:
        """Some templates show only lists of parts."""
        with contextlib.suppress(TemplateRefusal):
            return _NEEDLE in self._text.render([{"role": "user", "content": _NEEDLE}], {})
        return True

    @cached_property
    def _shows_tools(self) -> bool:
        return self._shows([], tools=[Tool.model_validate({"function": {"name": _NEEDLE}}).shown()])

    @cached_property
    def _shows_calls(self) -> bool:
        return self._shows(_exchange(_NEEDLE, "done"))

    @cached_property
    def _shows_results(self) -> bool:
        """One that knows nothing of tools may still print the role, which its model has never seen."""
        return self._shows_tools and self._shows(_exchange("tool", _NEEDLE))

    def _shows(self, turns: list[Turn], **variables: Any) -> bool:
        with contextlib.suppress(TemplateRefusal):
            return _NEEDLE in self._render([{"role": "user", "content": [_words("Hello")]}, *turns], variables)
        return False


def _words(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _exchange(name: str, result: str) -> list[Turn]:
    call = {"id": "123456789", "type": "function", "function": {"name": name, "arguments": {}}}
    answer = {"role": "tool", "tool_call_id": call["id"], "content": [_words(result)]}
    return [{"role": "assistant", "content": [], "tool_calls": [call]}, answer]


def _with_system(turns: list[Turn], text: str) -> list[Turn]:
    first, *rest = turns if turns[0]["role"] == "system" else [{"role": "system", "content": []}, *turns]
    return [first | {"content": [*first["content"], _words(text)]}, *rest]


def _one_system(turns: list[Turn]) -> list[Turn]:
    """Those that come first are joined, and later ones become the user's."""
    leading = list(itertools.takewhile(lambda each: each["role"] == "system", turns))
    rest = [each | {"role": "user"} if each["role"] == "system" else each for each in turns[len(leading) :]]
    return _alternating(leading, system=True) + rest


def _alternating(turns: list[Turn], system: bool) -> list[Turn]:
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
