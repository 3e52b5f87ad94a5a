"""Putting a conversation into a model's chat template, and making up for what that template lacks."""

import contextlib
import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from polystage.cluster.core.errors import InvalidRequest
from polystage.cluster.tasks.generate.call_history import fit_calls
from polystage.cluster.tasks.generate.chat_turns import (
    Turn,
    alternating,
    one_system,
    system_in_user,
    with_system,
    words,
)
from polystage.cluster.tasks.generate.escaping import Escaper
from polystage.cluster.tasks.generate.inputs import Conversation
from polystage.cluster.tasks.generate.messages import MediaPart, Message, Tool
from polystage.cluster.tasks.generate.output_parser import Markup
from polystage.cluster.tasks.generate.tool_formats import HARMONY, thinking_of, tool_format_of
from polystage.cluster.tasks.generate.tool_prompts import tool_prompt
from polystage.models.control_tokens import unescape
from polystage.models.text import TemplateRefusal, Text

_ROLES = {"developer": "system", "function": "tool"}
_NEEDLE = "a_few_words"
_DOCUMENTS = "You can draw on these documents:\n{documents}"
_ASSISTANTS_OWN = re.compile(
    r"think|tool.?(call|sep)", re.IGNORECASE
)  # in the names of markers that no tool format has
_HELLO = {"role": "user", "content": [words("Hello")]}
_SWITCHES = ("enable_thinking", "thinking")  # templates' names for it
_HARMONY_EFFORTS = ("low", "medium", "high")


class ChatRenderer:
    def __init__(self, text: Text) -> None:
        self._text = text
        self._tool_format, self._thinking = tool_format_of(text.template), thinking_of(text.template, text.added)
        own = set(filter(_ASSISTANTS_OWN.search, text.controls.ids))
        if self._tool_format is not HARMONY:  # whose words would let a message begin another, in any role
            own |= set(self._tool_format.words)
        if thinking := self._thinking:
            own |= {thinking.opening, thinking.closing, *thinking.wrapper}
        self._assistant_markers = re.compile(f"({'|'.join(map(re.escape, sorted(own))) or '(?!)'})")

    def render(self, conversation: Conversation) -> str:
        """The prompt, for ``Text.encode_escaped``."""
        escape = Escaper(self._text.controls)
        turns = [self._turn(message, escape) for message in conversation.messages]
        turns = list(map(self._as_shown, fit_calls(turns, self._tool_format)))
        variables = {name: escape(value) for name, value in self._variables(conversation).items()}
        if variables.get("documents") and not self._shows_documents(variables):
            listed = "\n".join(json.dumps(each, ensure_ascii=False) for each in variables.pop("documents"))
            turns = with_system(turns, _DOCUMENTS.format(documents=listed))
        if tools := escape([each.for_template() for each in conversation.offered]):
            if self._shows_tools:
                variables["tools"] = tools
            else:
                turns = with_system(turns, tool_prompt(tools, self._tool_format))
        try:
            return self._render_all(turns, variables)
        except TemplateRefusal as refusal:
            tidy = one_system(turns)
            plain = list(map(self._in_words, tidy))
            for simpler in (tidy, alternating(plain, system=True), alternating(plain, system=False)):
                with contextlib.suppress(TemplateRefusal):
                    return self._render_all(simpler, variables)
            message = f"The model's chat template refused the messages: {unescape(str(refusal))[:300]}"
            raise InvalidRequest(message, "messages") from None

    def markup(self, conversation: Conversation, rendered: str) -> Markup:
        """What the answer to ``rendered`` may hold."""
        thinking, ending, tools = self._thinking, rendered[-100:].rstrip(), conversation.offered
        already = bool(thinking and ending.endswith(thinking.opening))
        if thinking and not already and (ending.endswith(thinking.closing) or conversation.continue_final_message):
            thinking = None
        schemas = {each.function.name: each.function.parameters for each in tools}
        closed = bool(self._thinking and rendered.endswith(self._thinking.closing))
        return Markup(
            self._tool_format,
            schemas,
            conversation.several_calls,
            thinking,
            thinks_already=already,
            thought_already=closed,
            continues=conversation.continue_final_message,
            earlier_calls=sum(len(each.tool_calls) for each in conversation.messages),
        )

    def _variables(self, conversation: Conversation) -> dict[str, Any]:
        for name in conversation.chat_template_kwargs.keys() & self._text.reserved_variables:
            raise InvalidRequest(
                f"chat_template_kwargs.{name} is not a template's variable. Leave it out.", "chat_template_kwargs"
            )
        if conversation.continue_final_message and conversation.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt are both true. Leave out one."
            raise InvalidRequest(message, "continue_final_message")
        opens = not conversation.continue_final_message and conversation.add_generation_prompt is not False
        variables: dict[str, Any] = {"add_generation_prompt": opens}
        variables |= {"continue_final_message": conversation.continue_final_message}
        if conversation.documents:
            variables["documents"] = conversation.documents
        if effort := conversation.reasoning_effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        if conversation.enable_thinking is not None:
            self._check_switch(conversation.enable_thinking)
            variables |= dict.fromkeys(_SWITCHES, conversation.enable_thinking)
        variables |= conversation.chat_template_kwargs
        if self._tool_format is HARMONY and variables.get("reasoning_effort", "low") not in _HARMONY_EFFORTS:
            message = f"This model always reasons, and its reasoning_effort is one of {', '.join(_HARMONY_EFFORTS)}."
            raise InvalidRequest(f"{message} Give one of those.", "reasoning_effort")
        documents = variables.get("documents") or []
        if not isinstance(documents, list) or not all(isinstance(each, dict) for each in documents):
            raise InvalidRequest("chat_template_kwargs.documents must be a list of objects.", "chat_template_kwargs")
        return variables

    def _check_switch(self, thinks: bool) -> None:
        if self._always_thinks is (not thinks):
            does = "does not reason" if thinks else "always reasons"
            message = f"This model {does}, and its chat template has no switch for that. Leave out enable_thinking."
            raise InvalidRequest(message, "enable_thinking")

    def _turn(self, message: Message, escape: Escaper) -> Turn:
        role = _ROLES.get(message.role, message.role)
        kept = self._assistant_markers if role == "assistant" else None
        parts = [{"type": p.kind} if isinstance(p, MediaPart) else words(escape(p.text, kept)) for p in message.content]
        turn = escape(message.model_extra or {}) | {"role": role, "content": parts}
        if reasoning := escape(message.reasoning, kept):
            if role in ("assistant", "system") and self._takes_thinking_parts:
                before, after = parts[: message.reasoning_at], parts[message.reasoning_at :] or [words("")]
                turn["content"] = [*before, {"type": "thinking", "thinking": reasoning}, *after]
            else:
                turn |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if role == "tool":
            turn["tool_call_id"] = escape(message.tool_call_id)
        if message.tool_calls:
            turn["tool_calls"] = [
                {"id": escape(each.id), "type": "function"}
                | {"function": {"name": escape(each.function.name), "arguments": escape(each.function.arguments)}}
                for each in message.tool_calls
            ]
        return turn

    def _as_shown(self, turn: Turn) -> Turn:
        hidden = not self._shows_results if turn["role"] == "tool" else turn.get("tool_calls") and not self._shows_calls
        return self._in_words(turn) if hidden else turn

    def _in_words(self, turn: Turn) -> Turn:
        """With its calls or its result as plain content."""
        if turn["role"] == "tool":
            return {
                "role": "user",
                "content": [words("<tool_response>"), *turn["content"], words("</tool_response>")],
            }
        if calls := [(each["function"]["name"], each["function"]["arguments"]) for each in turn.get("tool_calls", ())]:
            parts = [each for each in turn["content"] if each != words("")]
            others = {key: value for key, value in turn.items() if key != "tool_calls"}
            return others | {"content": [*parts, words(self._tool_format.write(calls))]}
        return turn

    def _render_all(self, turns: list[Turn], variables: dict[str, Any]) -> str:
        """With system messages moved to where the template shows them."""
        if self._drops_system(turns, variables):
            turns = one_system(turns)
            if self._drops_system(turns, variables):
                turns = system_in_user(turns, last=self._puts_system_last)
        return self._render(turns, variables)

    def _drops_system(self, turns: list[Turn], variables: dict[str, Any]) -> bool:
        """It can depend on the other messages: Mistral Nemo's template needs the last to be the user's."""
        numbers, marked = [], []
        for at, turn in enumerate(turns):
            if turn["role"] == "system" and any(part.get("text", "").strip() for part in turn["content"]):
                numbers.append(at)
            marked.append(turn | {"content": [words(_numbered(at))]})
        shown = self._probe(marked, **variables) if numbers else ""
        return bool(shown) and not _has_each(shown, numbers)

    def _shows_documents(self, variables: dict[str, Any]) -> bool:
        """Whether it shows the main field of each, since it may know only ``text``."""
        documents = [each for each in variables["documents"] if each]
        marked = [each | {_main_field(each): _numbered(at)} for at, each in enumerate(documents)]
        return _has_each(self._probe([_HELLO], **variables | {"documents": marked}), range(len(marked)))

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
    def _takes_thinking_parts(self) -> bool:
        """Mistral's show reasoning only from those."""
        answer = {"role": "assistant", "content": [words("Hello")]}
        if not self._thinking or self._shows([answer | {"reasoning": _NEEDLE, "reasoning_content": _NEEDLE}]):
            return False
        parts = [{"type": "thinking", "thinking": _NEEDLE}, words("Hello")]
        return self._thinking.opening + _NEEDLE in "".join(self._probe([_HELLO, answer | {"content": parts}]).split())

    @cached_property
    def _puts_system_last(self) -> bool:
        roles = {"system": _NEEDLE, "user": "Hello", "assistant": "an_answer"}
        turns = [{"role": role, "content": [words(text)]} for role, text in roles.items()]
        return _NEEDLE in self._probe([*turns, _HELLO]).partition("an_answer")[2]

    @cached_property
    def _always_thinks(self) -> bool | None:
        """None if the template has a switch, or leaves it to the model."""
        settings = (dict.fromkeys(_SWITCHES, each) for each in (True, False))
        on, off = (self._probe([_HELLO], add_generation_prompt=True, **each) for each in settings)
        if on != off:
            return None
        if "reasoning_effort" in self._text.template:
            return True
        thinking, template = self._thinking, self._text.template
        if not thinking or not (thinking.opening in template or thinking.closing in template):
            return False
        return False if on.rstrip().endswith(thinking.closing) else thinking.opening in on or None

    @cached_property
    def _shows_tools(self) -> bool:
        return self._shows([], tools=[Tool.model_validate({"function": {"name": _NEEDLE}}).for_template()])

    @cached_property
    def _shows_calls(self) -> bool:
        return self._shows(fit_calls(_exchange(_NEEDLE, "done"), self._tool_format))

    @cached_property
    def _shows_results(self) -> bool:
        """One that knows nothing of tools may still print the role, which its model has never seen."""
        call, result = _exchange("tool", _NEEDLE)
        knows = self._shows_tools or any(each in self._text.template for each in self._tool_format.markers)
        return knows and self._shows([self._as_shown(call), result])

    def _shows(self, turns: list[Turn], **variables: Any) -> bool:
        return _NEEDLE in self._probe([_HELLO, *turns], **variables)

    def _probe(self, turns: list[Turn], /, **variables: Any) -> str:
        with contextlib.suppress(TemplateRefusal):
            return self._render(turns, variables)
        return ""


def _numbered(number: int) -> str:
    return f"{_NEEDLE}_{number}_"


def _has_each(rendered: str, numbers: Iterable[int]) -> bool:
    return set(map(_numbered, numbers)) <= set(re.findall(rf"{_NEEDLE}_\d+_", rendered))


def _main_field(document: dict[str, Any]) -> str:
    return "text" if document.get("text") else max(document, key=lambda key: len(str(document[key])))


def _exchange(name: str, result: str) -> list[Turn]:
    call = {"id": "123456789", "type": "function", "function": {"name": name, "arguments": {}}}
    answer = {"role": "tool", "tool_call_id": call["id"], "content": [words(result)]}
    return [{"role": "assistant", "content": [], "tool_calls": [call]}, answer]
