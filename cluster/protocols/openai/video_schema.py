"""The body of a request for a video, as JSON or as a form, whose values are all text."""

import contextlib
import json
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from polystage.cluster.protocols.openai.body import Body, Count, List, Name, Seed, Unicode

MOST_REFERENCE_BYTES = 64 << 20
MOST_FRAMES = 1_000_000
REFERENCES = ("input_reference", "image_reference", "video_reference")
_UNIMPLEMENTED = ("audio_reference", "boundary_ratio", "flow_shift", "guidance_scale_2", "lora", "true_cfg_scale")
_Prompt = Annotated[Unicode, Field(max_length=32_000)]
_Steps = Annotated[int, Field(ge=1, le=200)]


def _parsed(given: Any) -> Any:
    """A form carries a list or an object as JSON text."""
    if isinstance(given, str) and given.lstrip()[:1] in ("[", "{"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(given)
    return given


def _numbers(given: Any) -> Any:
    given = _parsed(given)
    return given.replace(",", " ").split() if isinstance(given, str) else given


def _reference(given: Any) -> Any:
    given = _parsed(given)
    for key in ("image_url", "video_url", "url"):
        given = given[key] if isinstance(given, dict) and key in given else given
    if not isinstance(given, str | bytes):
        raise ValueError('must be a file, a URL, or an object such as {"image_url": URL}')
    return given


_Reference = Annotated[Any, BeforeValidator(_reference)]  # a URL, or the bytes of an upload


class VideoRequest(Body):
    unimplemented: ClassVar[dict[str, tuple[Any, ...]]] = dict.fromkeys(_UNIMPLEMENTED, ())

    model: Name | None = None
    prompt: _Prompt
    negative_prompt: _Prompt = ""
    size: Annotated[str, Field(max_length=100)] | None = None
    width: Count | None = None
    height: Count | None = None
    seconds: float | None = Field(default=None, gt=0, le=MOST_FRAMES)
    num_frames: int | None = Field(default=None, ge=1, le=MOST_FRAMES)
    fps: float | None = Field(default=None, ge=1, le=240)
    seed: Seed | None = None
    num_inference_steps: _Steps | None = None
    pyramid_steps: Annotated[List[_Steps] | None, BeforeValidator(_numbers)] = Field(
        default=None, validation_alias=AliasChoices("pyramid_num_inference_steps_list", "pyramid_steps")
    )
    guidance_scale: float | None = Field(default=None, ge=0, le=100)
    amplify_first_chunk: bool | None = Field(
        default=None, validation_alias=AliasChoices("is_amplify_first_chunk", "amplify_first_chunk")
    )
    input_reference: _Reference = None
    image_reference: _Reference = None
    video_reference: _Reference = None
    extra_params: Annotated[dict[str, Any], BeforeValidator(_parsed)] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _take_extra_params(cls, data: Any) -> Any:
        extra = _parsed(data.get("extra_params")) if isinstance(data, dict) else None
        return {k: v for k, v in extra.items() if v is not None} | data if isinstance(extra, dict) else data

    @property
    def unused(self) -> list[str]:
        """Those of ``extra_params`` that mean nothing here."""
        return [name for name in self.extra_params if name in (self.model_extra or {})]
