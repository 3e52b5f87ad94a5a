"""What is asked of a speech model, whatever protocol it came by."""

from typing import Annotated, Any, Literal

from pydantic import Field

from polystage.cluster.core.schema import Body, Count, Seed, Temperature, Unicode

MOST_AUDIO_BYTES = 32 << 20
MOST_TRANSCRIPT = 2000
SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "repetition_penalty")
Level = Literal["very_low", "low", "moderate", "high", "very_high"]


class VoiceStyle(Body):
    gender: Literal["female", "male"]
    pitch: Level = "moderate"
    speed: Level = "moderate"


class SpeechInput(Body):
    input: Annotated[Unicode, Field(max_length=100_000)]
    voice: str | VoiceStyle = "alloy"
    response_format: Literal["mp3", "wav", "pcm", "opus", "flac", "aac"] = "mp3"
    speed: float = Field(default=1, ge=0.25, le=4)
    sample_rate: Count | None = None
    ref_audio: Unicode = ""
    ref_text: Annotated[Unicode, Field(max_length=MOST_TRANSCRIPT)] = ""
    x_vector_only_mode: bool = False
    max_new_tokens: Count | None = None
    seed: Seed | None = None
    temperature: Temperature | None = None
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=0, lt=2**31)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)

    @property
    def sampling(self) -> dict[str, Any]:
        return {key: value for key in SAMPLING_FIELDS if (value := getattr(self, key)) is not None}
