"""What the inputs of all tasks, and the bodies that extend them, are validated with. A null field is an absent one."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from polystage.cluster.core.errors import InvalidRequest, RequestError

_Item = TypeVar("_Item")


def whole_characters(text: str) -> str:
    """With U+FFFD for each half of a surrogate pair, which is what a client leaves when it cuts through an emoji."""
    return text if text.isascii() else text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def plain_json(value: _Item) -> _Item:
    """Python's reader lets in what a template, a grammar or a reply could not write out again."""
    try:
        written = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        raise ValueError("holds a number that is not finite, or is nested too deep") from None
    return value if (whole := whole_characters(written)) == written else json.loads(whole)


Unicode = Annotated[str, AfterValidator(whole_characters)]
Name = Annotated[Unicode, Field(max_length=1024)]
Object = Annotated[dict[str, Any], AfterValidator(plain_json)]
List = Annotated[list[_Item], Field(fail_fast=True)]  # a million complaints would take seconds to word
Temperature = Annotated[float, Field(ge=0, le=100), AfterValidator(lambda given: given if given >= 1e-5 else 0.0)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)
    # Fields that would change the result and are not implemented, each with the values that change nothing.
    unimplemented: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {whole_characters(key): value for key, value in data.items() if value is not None}

    def refuse_unimplemented(self, within: str = "") -> None:
        """``within`` is the path to a body that is part of another."""
        for name, value in (self.model_extra or {}).items():
            if value not in self.unimplemented.get(name, [value]):
                raise unsupported(within + name)


def unsupported(param: str) -> RequestError:
    return InvalidRequest(f"{param} is not supported, and would change the result. Leave it out.", param)


def validation_error(problems: Sequence[Any]) -> InvalidRequest:
    """The first of pydantic's complaints, naming its field."""
    problem = problems[0]
    path = list(problem["loc"])
    if path[:1] in (["body"], ["query"]):
        del path[0]
    if path[2:3] == ["content"]:
        del path[4:5]  # pydantic puts a part's type in the path
    if path[:1] == ["tool_choice"]:
        message = 'tool_choice must be auto, none, required, or {"function": {"name": NAME}}.'
        return InvalidRequest(message, "tool_choice")
    if problem["type"] == "json_invalid" or not path:
        return InvalidRequest("The body must be a JSON object, sent with Content-Type: application/json.")
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")[:200]
    return InvalidRequest(f"{param}: {problem['msg'].removeprefix('Value error, ')[:300]}.", param)
