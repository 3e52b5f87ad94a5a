"""A chat's messages and tools, in the many shapes that clients send."""

import contextlib
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from polystage.cluster.core.errors import RequestError
from polystage.cluster.core.json_limits import parse
from polystage.cluster.core.schema import Body, List, Name, Object, Unicode, plain_json, whole_characters

_MOST_PARTS = 1 << 15
_MOST_PUNCTUATION = 1 << 20
_ALIASES = {"input_text": "text", "output_text": "text", "refusal": "text", "input_image": "image_url"}
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning")
_ToolName = Annotated[str, Field(max_length=256, pattern=r"^[\w.:/-]+$")]


class TextPart(Body):
    type: Literal["text"]
    text: Unicode = Field(validation_alias=AliasChoices("text", "refusal"))


class Location(Body):
    url: Unicode
    detail: Literal["auto", "low", "high", "original"] = "auto"


_Location = Annotated[Location, BeforeValidator(lambda given: {"url": given} if isinstance(given, str) else given)]


class MediaPart(Body):
    type: Literal["image_url", "video_url"]
    source: _Location = Field(validation_alias=AliasChoices("image_url", "video_url"))

    @property
    def kind(self) -> str:
        return self.type.removesuffix("_url")


def _part(given: Any) -> Any:
    if isinstance(given, str):
        return {"type": "text", "text": given}
    if not isinstance(given, dict):
        return given
    kind = given.get("type") or next((each for each in ("text", "image_url", "video_url") if each in given), "text")
    return given | {"type": _ALIASES.get(str(kind), kind)}


def _parts(content: Any) -> Any:
    listed = [content] if isinstance(content, str | dict) else content
    return list(map(_part, listed)) if isinstance(listed, list) else content


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _THOUGHTS


def _thought(part: Any) -> str:
    """Mistral's own clients put text parts inside it."""
    thought = (
        (part.get("thinking") or part.get("reasoning") or part.get("text") or "") if isinstance(part, dict) else part
    )
    return "".join(map(_thought, thought)) if isinstance(thought, list) else str(thought)


def _arguments(given: Any) -> Any:
    """Templates want an object. A model's mistake comes back in its history, and must not end the chat."""
    if not isinstance(given, str):
        return given
    with contextlib.suppress(ValueError, RequestError):
        if isinstance(parsed := plain_json(parse(whole_characters(given).strip().encode() or b"{}")), dict):
            return parsed
    return {"arguments": given}


class Call(Body):
    name: Name
    arguments: Annotated[Object, BeforeValidator(_arguments, json_schema_input_type=str | dict[str, Any])] = {}


class ToolCall(Body):
    id: Name = ""
    function: Call


_Part = Annotated[TextPart | MediaPart, Field(discriminator="type")]


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[List[_Part], BeforeValidator(_parts, json_schema_input_type=str | list[_Part])] = []
    reasoning: Unicode = Field(default="", validation_alias=AliasChoices("reasoning", "reasoning_content"))
    reasoning_at: SkipJsonSchema[int] = 0  # how many of the parts came before it
    tool_calls: List[ToolCall] = []
    tool_call_id: Name = ""

    @model_validator(mode="before")
    @classmethod
    def _take_older_shapes(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = dict(data)
        if (call := data.pop("function_call", None)) and not data.get("tool_calls"):
            data["tool_calls"] = [{"function": call}]
        if not data.get("content") and data.get("refusal"):
            data["content"] = data.pop("refusal")
        if isinstance(parts := data.get("content"), list):
            thoughts = [at for at, each in enumerate(parts) if _is_thought(each)]
            data["content"] = [each for each in parts if not _is_thought(each)]
            if thought := "".join(_thought(parts[at]) for at in thoughts):
                data |= {"reasoning": thought, "reasoning_at": thoughts[0]}
        return data

    @model_validator(mode="after")
    def _check_extras(self) -> "Message":
        self.__pydantic_extra__ = plain_json(self.model_extra)  # a template may print any of them
        return self


def within_limits(messages: Any) -> Any:
    """Before they are looked at one by one, which holds up every stream."""

    def listed(key: str) -> list[list[Any]]:
        found = (each.get(key) for each in messages if isinstance(each, dict))
        return [each if isinstance(each, list) else [{"function": each}] for each in found if each]

    if not isinstance(messages, list):
        return messages
    calls = listed("tool_calls") + listed("function_call")
    if sum(map(len, listed("content") + calls)) > _MOST_PARTS:
        raise ValueError(f"has over the limit of {_MOST_PARTS:,} parts and calls; send fewer")
    functions = (call.get("function") for each in calls for call in each if isinstance(call, dict))
    texts = (each.get("arguments") for each in functions if isinstance(each, dict))
    if sum(each.count(character) for each in texts if isinstance(each, str) for character in ",[{") > _MOST_PUNCTUATION:
        raise ValueError(
            f"has over the limit of {_MOST_PUNCTUATION:,} commas and brackets in calls' arguments; send fewer"
        )
    return messages


class Function(Body):
    name: _ToolName
    description: Unicode = ""
    parameters: Object = {}
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> dict[str, Any]:
        """As templates take it."""
        parameters = self.function.parameters or {"type": "object", "properties": {}}
        named = {"name": self.function.name, "description": self.function.description}
        return {"type": "function", "function": named | {"parameters": parameters}}
