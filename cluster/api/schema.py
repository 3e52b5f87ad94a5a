"""The bodies of chat and completion requests. A null field is an absent one."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from polystage.cluster.api.errors import ApiError

_DEEPEST = 32
# Fields that would change the result and are not implemented, each with the values that change nothing.
_UNIMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "cache_salt": (),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "echo": (False,),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "logit_bias": ({},),
    "logprobs": (),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "n": (1,),
    "prompt_logprobs": (),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}


def _unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"character {error.start} is half of a surrogate pair; send whole characters") from None
    return text


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _parts(content: Any) -> Any:
    return [{"type": "text", "text": _unicode(content)}] if isinstance(content, str) else content


def _one_prompt(prompt: Any) -> Any:
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, str):
        return _unicode(prompt)
    if not isinstance(prompt, list) or not all(type(token) is int for token in prompt):
        raise ValueError("must be one text, or one list of token ids")
    return prompt


Unicode = Annotated[str, AfterValidator(_unicode)]
Temperature = Annotated[float, Field(ge=0, le=100), AfterValidator(lambda given: given if given >= 1e-5 else 0.0)]
Count = Annotated[int, Field(ge=1, lt=2**31)]


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class StreamOptions(Body):
    include_usage: bool = False


class Generation(Body):
    """What chat and completions share. A sampling field left out takes the model's own default."""

    model: str | None = None
    max_tokens: Count | None = None
    temperature: Temperature | None = None
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    stop: Annotated[list[Annotated[Unicode, Field(max_length=1024)]], BeforeValidator(_listed)] = Field(
        default=[], max_length=64
    )
    stop_token_ids: list[int] = Field(default=[], max_length=1024)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def refuse_unimplemented(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if (
                name in _UNIMPLEMENTED
                and value not in _UNIMPLEMENTED[name]
                and (name != "logprobs" or value is not False)
            ):
                raise ApiError(f"{name} is not supported, and would change the result. Leave it out.", name)


class TextPart(Body):
    type: Literal["text"]
    text: Unicode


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


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Annotated[TextPart | MediaPart, Field(discriminator="type")]], BeforeValidator(_parts)] = []

    @model_validator(mode="after")
    def _check_extras(self) -> "Message":
        """A template may print any other field."""
        level: list[Any] = [self.model_extra]
        for _ in range(_DEEPEST):
            level = [_unicode(each) if isinstance(each, str) else each for each in level]
            nested = (each for each in level if isinstance(each, dict | list))
            level = [item for each in nested for item in ([*each, *each.values()] if isinstance(each, dict) else each)]
            if not level:
                return self
        raise ValueError(f"has fields nested over {_DEEPEST} deep")


class ChatRequest(Generation):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    mm_processor_kwargs: dict[str, Any] = {}

    @property
    def media(self) -> dict[str, MediaPart]:
        """The pictures and videos in order, by where each is."""
        return {
            f"messages[{number}].content[{at}]": part
            for number, message in enumerate(self.messages)
            for at, part in enumerate(message.content)
            if isinstance(part, MediaPart)
        }


class CompletionRequest(Generation):
    prompt: Annotated[str | list[int], BeforeValidator(_one_prompt)]
    add_special_tokens: bool = True


TextRequest = ChatRequest | CompletionRequest
