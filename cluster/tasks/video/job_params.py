"""Turning a request into what a job stores, with every choice made and every check that can refuse it."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from polystage.cluster.core.errors import InvalidRequest
from polystage.cluster.tasks.video.inputs import MOST_FRAMES, VideoInput
from polystage.models.stage import FrameLimits
from polystage.models.video import DenoiseParams, VideoParams, VideoPipeline
from polystage.placement.options import LONGEST_SIDE, read_size

_STORED_VIDEO = "shot"  # the key of ``JobParams.video`` in the job store
_CHUNKS = 4  # in a video whose length is not given


@dataclass(frozen=True)
class JobParams:
    """Its JSON is part of the job store's format."""

    prompt: str
    negative_prompt: str
    video: VideoParams
    fps: float
    reference: str | None  # the field that it came in; its bytes are a file of the job's
    warnings: list[str]

    def as_json(self) -> dict[str, Any]:
        return {_STORED_VIDEO if key == "video" else key: value for key, value in dataclasses.asdict(self).items()}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "JobParams":
        rest = dict(values)
        video = dict(rest.pop(_STORED_VIDEO))
        recipe = dict(video.pop("recipe"))
        return cls(video=VideoParams(recipe=DenoiseParams(tuple(recipe.pop("steps")), **recipe), **video), **rest)

    @property
    def prompts(self) -> dict[str, str]:
        """Those that are used, by field."""
        guided = self.video.recipe.guidance > 1
        return {"prompt": self.prompt} | ({"negative_prompt": self.negative_prompt} if guided else {})


def make_job_params(
    given: VideoInput,
    video_pipeline: VideoPipeline,
    largest: tuple[int, int],
    reference: str | None = None,
    seed: int = 0,
) -> JobParams:
    """``seed`` is for an input that has none."""
    given.refuse_unimplemented()
    if not given.prompt.strip():
        raise InvalidRequest("prompt is blank. Describe the video.", "prompt")
    (width, height), fps = frame_size(given, video_pipeline), given.fps or video_pipeline.fps
    frames = given.num_frames or (
        max(1, round(given.seconds * fps)) if given.seconds else _CHUNKS * video_pipeline.chunk_frames
    )
    if frames > MOST_FRAMES:
        raise InvalidRequest(
            f"seconds gives {frames:,} frames, over the limit of {MOST_FRAMES:,}. Ask for fewer.", "seconds"
        )
    video = VideoParams(
        width, height, frames, seed if given.seed is None else given.seed, _recipe(given, video_pipeline)
    )
    check_video_params(video, video_pipeline, largest)

    warnings = [f"extra_params has {name[:100]!r}, which was ignored." for name in given.unused[:20]]
    if (width, height) != video_pipeline.trained:
        warnings.append(
            f"The model was trained on {video_pipeline.trained[0]}x{video_pipeline.trained[1]} only. "
            "At other sizes the picture may be "
            f"worse{', and in portrait it may jump about once a second' * (height > width)}."
        )
    if video_pipeline.distilled and video.recipe.guidance > 1:
        warnings.append("This model was distilled to need no guidance. With it, it is slower and may be worse.")
    if given.negative_prompt and video.recipe.guidance <= 1:
        warnings.append("negative_prompt has no effect unless guidance_scale is above 1.")
    return JobParams(given.prompt, given.negative_prompt, video, fps, reference, warnings)


def truncation_warnings(
    params: JobParams, video_pipeline: VideoPipeline, tokens: Callable[[str], tuple[list[int], int]]
) -> list[str]:
    """Warnings of those that are too long."""
    return [
        f"{field} is {more} tokens over the model's {video_pipeline.prompt_tokens}, so its end was left out."
        for field, text in params.prompts.items()
        if (more := tokens(text)[1])
    ]


def frame_size(given: VideoInput, video_pipeline: VideoPipeline) -> tuple[int, int]:
    size = (
        read_size(given.size)
        if given.size
        else (given.width or video_pipeline.trained[0], given.height or video_pipeline.trained[1])
    )
    if size is None:
        raise InvalidRequest("size must be a width and a height, such as 640x384.", "size")
    if size[0] % 2 or size[1] % 2 or max(size) > LONGEST_SIDE:
        raise InvalidRequest(
            f"size is {size[0]}x{size[1]}, but H.264 needs even sides of up to {LONGEST_SIDE}.", "size"
        )
    return size


def check_video_params(video: VideoParams, video_pipeline: VideoPipeline, largest: tuple[int, int]) -> None:
    """Also for a job that another server took, which may have had another plan or another variant."""
    asked, tokens = (video.width, video.height), video_pipeline.denoiser.size
    wider = math.prod(video_pipeline.canvas(*asked)) > math.prod(video_pipeline.canvas(*largest))
    if wider or tokens(FrameLimits(*asked)) > tokens(FrameLimits(*largest)):
        raise InvalidRequest(
            f"size is {video.width}x{video.height}, but the server planned for {largest[0]}x{largest[1]}, "
            f"with sides rounded up to multiples of {video_pipeline.grid}. "
            f"Ask for less, or start it with --max-video-size {video.width}x{video.height}.",
            "size",
            code="size_not_planned",
        )
    if len(video.recipe.steps) != (levels := len(video_pipeline.recipe.steps)):
        name = "pyramid_num_inference_steps_list"
        remedy = f"Give {levels} numbers." if levels > 1 else "Use num_inference_steps."
        raise InvalidRequest(f"{name} does not suit this model's {levels} level{'s' * (levels > 1)}. {remedy}", name)
    if video.recipe.amplify_first_chunk and not video_pipeline.distilled:
        raise InvalidRequest(
            "is_amplify_first_chunk is only for a distilled model. Leave it out.", "is_amplify_first_chunk"
        )


def _recipe(given: VideoInput, video_pipeline: VideoPipeline) -> DenoiseParams:
    usual = video_pipeline.recipe
    steps, levels = usual.steps, len(usual.steps)
    if given.pyramid_steps is not None:
        steps = tuple(given.pyramid_steps)
    elif total := given.num_inference_steps:
        steps = tuple(max(1, (total + levels - 1 - level) // levels) for level in range(levels))
    return DenoiseParams(
        steps,
        usual.guidance if given.guidance_scale is None else given.guidance_scale,
        usual.amplify_first_chunk if given.amplify_first_chunk is None else given.amplify_first_chunk,
    )
