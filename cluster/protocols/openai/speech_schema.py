"""The body of a speech request."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from polystage.cluster.core.errors import InvalidRequest
from polystage.cluster.protocols.openai.body import Body, Count, Name, Object, Seed, Temperature, Unicode, unsupported

MOST_AUDIO_BYTES = 32 << 20
MOST_TRANSCRIPT = 2000
_SAMPLING = ("temperature", "top_k", "top_p", "repetition_penalty")
Level = Literal["very_low", "low", "moderate", "high", "very_high"]


class VoiceStyle(Body):
    gender: Literal["female", "male"]
    pitch: Level = "moderate"
    speed: Level = "moderate"


def _voice(given: Any) -> Any:
    """Checked here, so that a mistake is reported of the one form that was meant."""
    if isinstance(given, dict) and "id" not in given:
        return VoiceStyle.model_validate(given)
    name = given["id"] if isinstance(given, dict) else given
    if not isinstance(name, str) or not name.isprintable():
        raise ValueError('must be a name, or an object such as {"gender": "female", "pitch": "low"}')
    return name


class SpeechRequest(Body):
    unimplemented: ClassVar[dict[str, tuple[Any, ...]]] = {
        "speaker_embedding": (),
        "task_type": ("Base", "CustomVoice"),
    }

    model: Name | None = None
    input: Annotated[Unicode, Field(max_length=100_000)]
    voice: Annotated[str | VoiceStyle, BeforeValidator(_voice)] = "alloy"
    response_format: Literal["mp3", "wav", "pcm", "opus", "flac", "aac"] = "mp3"
    speed: float = Field(default=1, ge=0.25, le=4)
    sample_rate: Count | None = None
    stream: bool = False
    stream_format: Literal["audio", "sse"] | None = None
    ref_audio: Unicode = ""
    ref_text: Annotated[Unicode, Field(max_length=MOST_TRANSCRIPT)] = ""
    x_vector_only_mode: bool = False
    instructions: Unicode = ""
    max_new_tokens: Count | None = None
    seed: Seed | None = None
    temperature: Temperature | None = None
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=0, lt=2**31)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    extra_params: Object = {}

    @model_validator(mode="before")
    @classmethod
    def _take_extra_params(cls, data: Any) -> Any:
        extra = data.get("extra_params") if isinstance(data, dict) else None
        if not isinstance(extra, dict):
            return data
        return data | {key: extra[key] for key in _SAMPLING if data.get(key) is None and extra.get(key) is not None}

    @property
    def streaming(self) -> str | None:
        return self.stream_format or ("sse" if self.stream else None)

    @property
    def sampling(self) -> dict[str, Any]:
        return {key: value for key in _SAMPLING if (value := getattr(self, key)) is not None}

    def refuse_unimplemented(self, within: str = "") -> None:
        super().refuse_unimplemented(within)
        for name, value in self.extra_params.items():
            if name not in _SAMPLING and value is not None:
                raise unsupported(f"extra_params.{name[:100]}")
        if self.instructions.strip():
            message = "instructions is not supported, and would change the result. Leave it out, and choose a voice."
            raise InvalidRequest(message, "instructions")
