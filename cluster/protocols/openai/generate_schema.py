"""The bodies of requests for text, and the input that each stands for."""

import uuid
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from polystage.cluster.core.errors import InvalidRequest
from polystage.cluster.core.schema import (
    Body,
    Count,
    List,
    Name,
    Unicode,
    unsupported,
    whole_characters,
)
from polystage.cluster.protocols.endpoint import TaskRequest
from polystage.cluster.tasks.generate.inputs import (
    MOST_CHOICES,
    Conversation,
    GenerateInput,
    MaxTokens,
    Messages,
    OutputFormat,
    SamplingOptions,
    Schema,
    Structure,
)
from polystage.engine.request import MAX_LOGPROBS

_TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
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


def _prompts(given: Any) -> list[str | list[int]]:
    prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    if len(prompts) > MOST_CHOICES:
        raise ValueError(f"has {len(prompts)} prompts, over the limit of {MOST_CHOICES}; send fewer")
    for each in prompts:
        if not isinstance(each, str) and (not isinstance(each, list) or set(map(type, each)) - {int}):
            raise ValueError("must be a text, a list of token ids, or a list of either")
    return [whole_characters(each) if isinstance(each, str) else each for each in prompts]


_Texts = str | list[int] | list[str] | list[list[int]]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_event_ids: bool = True


class NamedSchema(Body):
    given: Schema = Field(default={"type": "object"}, alias="schema")
    strict: bool = False


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check(self) -> "ResponseFormat":
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError('the type json_schema needs "json_schema": {"name": ..., "schema": ...}')
        return self


class GenerateRequest(SamplingOptions, TaskRequest):
    """What chat and completions share."""

    id_prefix: ClassVar[str]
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

    best_of: Count | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: Structure | None = None
    echo: bool = False
    prompt_logprobs: _TopLogprobs | None = None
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
        if self.best_of not in (None, self.n):
            raise unsupported("best_of")

    def _input(self, **fields: Any) -> GenerateInput:
        self.refuse_unimplemented()
        return GenerateInput(
            sampling=self,
            output_format=self._output_format(),
            echo=self.echo,
            priority=self.priority,
            cache_salt=self.cache_salt,
            id=f"{self.id_prefix}-{uuid.uuid4().hex}",
            **fields,
        )

    def _output_format(self) -> OutputFormat | None:
        kind = self.response_format.type if self.response_format else "text"
        named = self.response_format.json_schema if self.response_format else None
        strict = not named or named.strict
        if kind == "text":
            asked = self.structured_outputs
            return OutputFormat(asked, "structured_outputs", strict) if asked else None
        if self.structured_outputs:
            raise InvalidRequest("response_format and structured_outputs are both given. Send one.", "response_format")
        # The schema has been validated, and a large one would hold up the event loop a second time.
        structure = Structure.model_construct(json=named.given if named else {"type": "object"})
        return OutputFormat(structure, "response_format", strict)


class ChatFields(Conversation):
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


class ChatRequest(GenerateRequest, ChatFields):
    id_prefix: ClassVar[str] = "chatcmpl"

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0
    include_reasoning: bool = True

    @property
    def num_top_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    def to_input(self) -> GenerateInput:
        return self._input(
            conversation=self,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            top_logprobs=self.num_top_logprobs,
            prompt_top_logprobs=self.prompt_logprobs,
        )


class CompletionRequest(GenerateRequest):
    id_prefix: ClassVar[str] = "cmpl"
    unimplemented: ClassVar[dict[str, tuple[Any, ...]]] = GenerateRequest.unimplemented | {
        "documents": ([],),
        "tools": ([],),
    }

    prompts: Annotated[Any, BeforeValidator(_prompts, json_schema_input_type=_Texts)] = Field(alias="prompt")
    max_tokens: MaxTokens | None = Field(
        default=None, validation_alias=AliasChoices("max_tokens", "max_completion_tokens")
    )
    add_special_tokens: bool = True
    num_top_logprobs: Annotated[
        _TopLogprobs | None, BeforeValidator(lambda given: None if given is False else given)
    ] = Field(default=None, alias="logprobs")

    def to_input(self) -> GenerateInput:
        asked = (self.prompt_logprobs, self.num_top_logprobs if self.echo else None)
        return self._input(
            prompts=self.prompts,
            add_special_tokens=self.add_special_tokens,
            max_tokens=self.max_tokens,
            top_logprobs=self.num_top_logprobs,
            prompt_top_logprobs=max((each for each in asked if each is not None), default=None),
            prompt_logprobs_param="logprobs" if self.prompt_logprobs is None else "prompt_logprobs",
        )


class TokenizeRequest(TaskRequest, ChatFields):
    """It has a prompt or messages."""

    unimplemented: ClassVar[dict[str, tuple[Any, ...]]] = _UNIMPLEMENTED_IN_PROMPTS

    prompt: Unicode | None = None
    messages: Messages = []
    return_token_strs: bool = False

    def to_input(self) -> GenerateInput:
        self.refuse_unimplemented()
        if (self.prompt is None) != bool(self.messages):
            raise InvalidRequest("The body needs either prompt or messages.", "prompt")
        if self.prompt is None:
            return GenerateInput(self)
        special = self.add_special_tokens or "add_special_tokens" not in self.model_fields_set
        return GenerateInput(prompts=[self.prompt], add_special_tokens=special)


class DetokenizeRequest(TaskRequest):
    tokens: List[int]


TextRequest = ChatRequest | CompletionRequest
