"""GLM-4V's image and video processor: its settings, frame sampling and timestamps."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from polystage.models.checkpoint.source import Source
from polystage.models.config import Config
from polystage.models.native_resolution import CLIP_MEAN, CLIP_STD, NativeVision, PatchShape, PixelRange, read_levels
from polystage.models.vision import (
    Clip,
    Placeholder,
    ProcessedMedia,
    View,
    processor_config,
    read_placeholders,
    resampling,
)

_IMAGE = "<|image|>"
_MOMENTS = {30: 3.0, 300: 1.0, math.inf: 0.5}  # a second, for a video of up to so many seconds
_MOST_FRAMES = 640


@dataclass(frozen=True)
class GlmVision(NativeVision):
    marks: ClassVar = {"image": _IMAGE, "video": "<|video|>"}

    whole_seconds: bool  # GLM-4.1V's way with a video: two frames a second, each pair followed by a bare number

    def with_times(self, clip: Clip, moments: list[list[int]], views: list[View]) -> ProcessedMedia:
        times = (each[0] / clip.rate for each in moments)
        stamps = (int(seconds) if self.whole_seconds else f"{seconds:.1f} seconds" for seconds in times)
        return ProcessedMedia("".join(f"<|begin_of_image|>{_IMAGE}<|end_of_image|>{each}" for each in stamps), views)

    def sample(self, clip: Clip) -> list[int]:
        """At a steady rate if that gives the right number, and otherwise evenly spread."""
        seconds, last = clip.frames / clip.rate, clip.frames - 1
        moments = next(rate for longest, rate in _MOMENTS.items() if seconds <= longest)
        rate = 2 if self.whole_seconds else self.shape.frames * moments
        count = max(1, min(int(seconds * rate), _MOST_FRAMES))
        span = count / rate if self.whole_seconds else int(seconds)
        # A running sum, as in transformers, where its rounding decides whether there is one more.
        times = np.cumsum([0, *[1 / rate] * min(int(span * rate), _MOST_FRAMES)])
        steady = np.searchsorted(np.arange(clip.frames) * (1 / clip.rate), times[times < span])
        steady = steady[steady <= last]
        if len(steady) != count or count == _MOST_FRAMES < seconds * rate:
            steady = np.linspace(0, steady[-1] if 1 < len(steady) < count <= clip.frames else last, count, dtype=int)
        return np.unique(steady).tolist()


def read_vision(source: Source, whole: Config, shape: PatchShape, image_token: int) -> GlmVision:
    """``image_token`` is the family's default."""
    config = processor_config(source, "preprocessor_config.json", "image_processor")
    video = processor_config(source, "video_preprocessor_config.json", "video_processor")
    video.expect("do_sample_frames", True)
    if whole_seconds := str(config.get("image_processor_type")).startswith("Glm4v"):
        video.expect("fps", 2)
        video.expect("max_duration", 300)
    size = config.section("size")
    fewest = size.count("shortest_edge", 12_544)
    return GlmVision(
        read_placeholders(whole, image=Placeholder(_IMAGE, image_token)),
        shape,
        read_levels(config, video, shape, CLIP_MEAN, CLIP_STD),
        resampling(config, 3),
        image_pixels=PixelRange(fewest, size.count("longest_edge", 11_760_000), all_frames=True),
        video_pixels=PixelRange(fewest, video.section("size").count("longest_edge", 47_040_000), all_frames=True),
        whole_seconds=whole_seconds,
    )
