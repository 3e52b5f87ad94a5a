"""What is asked of a text model, whatever protocol it came by. A protocol's bodies extend these models."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Field, model_validator

from polystage.cluster.core.errors import RequestError
from polystage.cluster.core.json_limits import parse
from polystage.cluster.core.schema import Body, List, Name, Object, Seed, Temperature, Unicode, whole_characters
from polystage.cluster.tasks.generate.messages import MediaPart, Message, Tool, within_limits

MOST_CHOICES = 2048  # n times the prompts
_MOST_BIASED = 1 << 14


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _schema(given: Any) -> Any:
    try:
        return parse(whole_characters(given).encode()) if isinstance(given, str) else given
    except (ValueError, RequestError):
        raise ValueError("must be a JSON schema within the limits on a body, as an object or as text") from None


def _few_biases(given: Any) -> Any:
    if isinstance(given, dict) and len(given) > _MOST_BIASED:
        raise ValueError(f"is over the limit of {_MOST_BIASED:,} tokens; send fewer")
    return given


Schema = Annotated[Object, BeforeValidator(_schema)]
Messages = Annotated[List[Message], Field(max_length=10_000), BeforeValidator(within_limits)]
MaxTokens = Annotated[int, Field(ge=0, lt=2**31)]


class SamplingOptions(Body):
    """How tokens are chosen, and when they stop. What is None takes the model's own default."""

    n: int = Field(default=1, ge=1, le=128)
    min_tokens: int = Field(default=0, ge=0, lt=2**31)
    temperature: Temperature | None = None
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_few_biases)] = {}
    seed: Seed | None = None
    stop: Annotated[List[Name], Field(max_length=64), BeforeValidator(_listed)] = []
    stop_token_ids: List[int] = Field(default=[], max_length=1024)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True


class Structure(Body):
    """The form that an answer must have."""

    unimplemented: ClassVar[dict[str, tuple[Any, ...]]] = {
        "disable_additional_properties": (False,),
        "structural_tag": (),
        "whitespace_pattern": (),
    }

    json_schema: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: Unicode | None = None
    choice: Annotated[List[Unicode], Field(min_length=1)] | None = None
    grammar: Unicode | None = None

    @model_validator(mode="after")
    def _check(self) -> "Structure":
        forms = (self.json_schema, self.json_object or None, self.regex, self.choice, self.grammar)
        if sum(each is not None for each in forms) != 1:
            raise ValueError("needs exactly one of json, json_object, regex, choice and grammar")
        return self


class OutputFormat(NamedTuple):
    structure: Structure
    param: str  # the field that asked for it
    strict: bool = True  # otherwise what cannot be enforced of a schema is left out


class Conversation(Body):
    """What a chat's prompt is made from."""

    messages: Messages = Field(min_length=1)
    tools: List[Tool] = Field(default=[], max_length=1024)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    documents: List[Object] = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    reasoning_effort: Name | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: Object = {}
    mm_processor_kwargs: Object = {}

    @property
    def several_calls(self) -> bool:
        return self.parallel_tool_calls and not isinstance(self.tool_choice, Tool)

    @property
    def offered(self) -> list[Tool]:
        """The tools that the model is told of."""
        return [] if self.tool_choice == "none" else self.tools

    @property
    def media(self) -> dict[str, MediaPart]:
        """The pictures and videos in order, by where each is."""
        return {
            f"messages[{number}].content[{at}]": part
            for number, message in enumerate(self.messages)
            for at, part in enumerate(message.content)
            if isinstance(part, MediaPart)
        }


@dataclass(frozen=True)
class GenerateInput:
    """It has a ``conversation`` or ``prompts``."""

    conversation: Conversation | None = None
    prompts: Sequence[str | list[int]] = ()
    add_special_tokens: bool = True  # to ``prompts``
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    default_seed: int | None = None  # for ``sampling`` that has none. Otherwise one is drawn
    max_tokens: int | None = None  # 0 if only the prompt's logprobs are wanted
    output_format: OutputFormat | None = None
    top_logprobs: int | None = None  # None for no logprobs, and 0 for the chosen token's alone
    prompt_top_logprobs: int | None = None
    prompt_logprobs_param: str = "prompt_logprobs"  # the field that asked for those
    echo: bool = False
    priority: int = 0
    cache_salt: str = ""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
