"""The bodies of requests for text."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from polystage.cluster.core.errors import RequestError
from polystage.cluster.protocols.json_limits import parse
from polystage.cluster.protocols.openai.body import (
    Body,
    Count,
    List,
    Name,
    Object,
    Seed,
    Temperature,
    Unicode,
    whole_characters,
)
from polystage.cluster.protocols.openai.messages import MediaPart, Message, Tool, within_limits
from polystage.engine.request import MAX_LOGPROBS

MOST_CHOICES = 2048  # n times the prompts
_Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
_MOST_BIASED = 1 << 14
_Messages = Annotated[List[Message], Field(max_length=10_000), BeforeValidator(within_limits)]
_FORMS = ("json", "regex", "choice", "grammar")
_SWITCHES = (({"type": "enabled"}, True), ({"type": "disabled"}, False), (True, True), (False, False))
_UNIMPLEMENTED_IN_PROMPTS: dict[str, tuple[Any, ...]] = {
    "chat_template": (),
    "function_call": ("none",),
    "functions": ([],),
    "media_io_kwargs": ({},),
    "reasoning": ({},),
    "thinking": (),
    "truncate_prompt_tokens": (),
}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _prompts(given: Any) -> list[str | list[int]]:
    prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    if len(prompts) > MOST_CHOICES:
        raise ValueError(f"has {len(prompts)} prompts, over the limit of {MOST_CHOICES}; send fewer")
    for each in prompts:
        if not isinstance(each, str) and (not isinstance(each, list) or set(map(type, each)) - {int}):
            raise ValueError("must be a text, a list of token ids, or a list of either")
    return [whole_characters(each) if isinstance(each, str) else each for each in prompts]


def _schema(given: Any) -> Any:
    try:
        return parse(whole_characters(given).encode()) if isinstance(given, str) else given
    except (ValueError, RequestError):
        raise ValueError("must be a JSON schema within the limits on a body, as an object or as text") from None


def _few_biases(given: Any) -> Any:
    if isinstance(given, dict) and len(given) > _MOST_BIASED:
        raise ValueError(f"is over the limit of {_MOST_BIASED:,} tokens; send fewer")
    return given


_Schema = Annotated[Object, BeforeValidator(_schema)]
_Texts = str | list[int] | list[str] | list[list[int]]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Body):
    given: _Schema = Field(default={"type": "object"}, alias="schema")
    strict: bool = False


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check(self) -> "ResponseFormat":
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError('the type json_schema needs "json_schema": {"name": ..., "schema": ...}')
        return self


class Structure(Body):
    """The form that an answer must have."""

    unimplemented: ClassVar[dict[str, tuple[Any, ...]]] = {
        "disable_additional_properties": (False,),
        "structural_tag": (),
        "whitespace_pattern": (),
    }

    json_schema: _Schema | None = Field(default=None, alias="json")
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


class Generation(Body):
    """What chat and completions share. A sampling field left out takes the model's own default."""

    unimplemented: ClassVar[dict[str, tuple[Any, ...]]] = _UNIMPLEMENTED_IN_PROMPTS | {
        "allowed_token_ids": (),
        "audio": (),
        "bad_words": ([],),
        "ec_transfer_params": ({},),
        "guided_whitespace_pattern": (),
        "kv_transfer_params": ({},),
        "logits_processors": ([],),
        "logprob_token_ids": ([],),
        "modalities": (["text"],),
        "moderation": (),
        "prompt_embeds": (),
        "repetition_detection": (),
        "structural_tag": (),
        "suffix": ("",),
        "thinking_budget": (),
        "thinking_token_budget": (),
        "use_beam_search": (False,),
        "verbosity": ("medium",),
        "vllm_xargs": ({},),
        "watermarking": (False,),
        "web_search_options": (),
    }

    model: Name | None = None
    n: int = Field(default=1, ge=1, le=128)
    best_of: Count | None = None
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
    response_format: ResponseFormat | None = None
    structured_outputs: Structure | None = None
    echo: bool = False
    prompt_logprobs: _Alternatives | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    priority: int = Field(default=0, gt=-(2**31), lt=2**31)
    cache_salt: Name = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _take_guided_fields(cls, data: Any) -> Any:
        """They are vLLM's older spelling."""
        if not isinstance(data, dict) or not isinstance(newer := data.get("structured_outputs") or {}, dict):
            return data
        guided = {form: data[f"guided_{form}"] for form in _FORMS if data.get(f"guided_{form}") is not None}
        given = {key: value for key, value in newer.items() if value is not None}
        return data | {"structured_outputs": guided | given or None}

    def refuse_unimplemented(self, within: str = "") -> None:
        super().refuse_unimplemented(within)
        if self.structured_outputs:
            self.structured_outputs.refuse_unimplemented("structured_outputs.")

    @property
    def structure(self) -> tuple[str, Structure] | None:
        """The form asked for, and the field that asked."""
        if self.structured_outputs:
            return "structured_outputs", self.structured_outputs
        if not (asked := self.response_format) or asked.type == "text":
            return None
        schema = asked.json_schema.given if asked.json_schema else {"type": "object"}
        return "response_format", Structure(json=schema)


class Conversation(Body):
    """What a chat's prompt is made from."""

    messages: _Messages = Field(min_length=1)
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

    @model_validator(mode="before")
    @classmethod
    def _take_other_spellings(cls, data: Any) -> Any:
        """Those of the models' own APIs. One that says more, such as a budget, stays and is refused."""
        if not isinstance(data, dict):
            return data
        data = dict(data)
        for spelling, thinks in _SWITCHES:
            if data.get("thinking") == spelling and data.get("enable_thinking") in (None, thinks):
                data |= {"thinking": None, "enable_thinking": thinks}
        asked = data.get("reasoning")
        if isinstance(asked, dict) and asked.keys() == {"effort"}:
            data |= {"reasoning": None, "reasoning_effort": data.get("reasoning_effort") or asked["effort"]}
        return {key: value for key, value in data.items() if value is not None}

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


class ChatRequest(Generation, Conversation):
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    include_reasoning: bool = True

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    @property
    def prompt_alternatives(self) -> int | None:
        return self.prompt_logprobs


class CompletionRequest(Generation):
    unimplemented: ClassVar[dict[str, tuple[Any, ...]]] = Generation.unimplemented | {
        "documents": ([],),
        "tools": ([],),
    }

    prompts: Annotated[Any, BeforeValidator(_prompts, json_schema_input_type=_Texts)] = Field(alias="prompt")
    max_tokens: int | None = Field(
        default=None, ge=0, lt=2**31, validation_alias=AliasChoices("max_tokens", "max_completion_tokens")
    )
    add_special_tokens: bool = True
    alternatives: Annotated[_Alternatives | None, BeforeValidator(lambda given: None if given is False else given)] = (
        Field(default=None, alias="logprobs")
    )

    @property
    def prompt_alternatives(self) -> int | None:
        asked = (self.prompt_logprobs, self.alternatives if self.echo else None)
        return max((each for each in asked if each is not None), default=None)


class TokenizeRequest(Conversation):
    """It has a prompt or messages."""

    unimplemented: ClassVar[dict[str, tuple[Any, ...]]] = _UNIMPLEMENTED_IN_PROMPTS

    model: Name | None = None
    prompt: Unicode | None = None
    messages: _Messages = []
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    model: Name | None = None
    tokens: List[int]


TextRequest = ChatRequest | CompletionRequest
