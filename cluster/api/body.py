"""What the bodies of all requests share. A null field is an absent one."""

import json
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from polystage.cluster.api.errors import ApiError

_Item = TypeVar("_Item")


def whole_characters(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"character {error.start} is half of a surrogate pair; send whole characters") from None
    return text


def plain_json(value: _Item) -> _Item:
    """Python's reader lets in what a template, a grammar or a reply could not write out again."""
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        raise ValueError("holds half of a surrogate pair, or a number that is not finite") from None
    return value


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
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data

    def refuse_unimplemented(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if value not in self.unimplemented.get(name, [value]):
                raise ApiError(f"{name} is not supported, and would change the result. Leave it out.", name)
