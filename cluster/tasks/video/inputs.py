"""What is asked of a video model, whatever protocol it came by. A form or a command line gives every value as text."""

import contextlib
import json
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from polystage.cluster.core.schema import Body, Count, List, Seed, Unicode

MOST_REFERENCE_BYTES = 64 << 20
MOST_FRAMES = 1_000_000
REFERENCES = ("input_reference", "image_reference", "video_reference")
_UNIMPLEMENTED = ("audio_reference", "boundary_ratio", "flow_shift", "guidance_scale_2", "lora", "true_cfg_scale")
_Prompt = Annotated[Unicode, Field(max_length=32_000)]
_Steps = Annotated[int, Field(ge=1, le=200)]


def parsed_if_json(given: Any) -> Any:
    """A form carries a list or an object as JSON text."""
    if isinstance(given, str) and given.lstrip()[:1] in ("[", "{"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(given)
    return given


def _numbers(given: Any) -> Any:
    given = parsed_if_json(given)
    return given.replace(",", " ").split() if isinstance(given, str) else given


class VideoInput(Body):
    unimplemented: ClassVar[dict[str, tuple[Any, ...]]] = dict.fromkeys(_UNIMPLEMENTED, ())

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
    input_reference: str | bytes | None = None  # a URL, or a file's content
    image_reference: str | bytes | None = None
    video_reference: str | bytes | None = None
    extra_params: Annotated[dict[str, Any], BeforeValidator(parsed_if_json)] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _take_extra_params(cls, data: Any) -> Any:
        extra = parsed_if_json(data.get("extra_params")) if isinstance(data, dict) else None
        return {k: v for k, v in extra.items() if v is not None} | data if isinstance(extra, dict) else data

    @property
    def unused(self) -> list[str]:
        """Those of ``extra_params`` that mean nothing here."""
        return [name for name in self.extra_params if name in (self.model_extra or {})]
