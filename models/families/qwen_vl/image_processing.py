"""Qwen's image and video processors: their settings, frame sampling, and how each generation is told a frame's time."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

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

_IMAGE, _VIDEO = "<|image_pad|>", "<|video_pad|>"
_FRAMED_VIDEO = f"<|vision_start|>{_VIDEO}<|vision_end|>"


class FrameSampling(NamedTuple):
    fps: float = 2
    fewest: int = 4
    most: int = 768

    def read(self, config: Config) -> "FrameSampling":
        """With this one's values as defaults."""
        fewest, most = config.count("min_frames", self.fewest), config.count("max_frames", self.most)
        return FrameSampling(config.number("fps", self.fps), fewest, most)

    def frames(self, clip: Clip) -> int:
        return int(min(max(clip.frames / clip.rate * self.fps, self.fewest), self.most, clip.frames))


@dataclass(frozen=True)
class QwenVision(NativeVision):
    sampling: FrameSampling

    def resized(self, settings: Config, size: Config) -> NativeVision:
        asked = self.sampling.read(settings)
        sampled = dataclasses.replace(self, sampling=asked._replace(most=min(asked.most, self.sampling.most)))
        return NativeVision.resized(sampled, settings, size)


@dataclass(frozen=True)
class Qwen25Vision(QwenVision):
    """A video is one run of placeholders, whose first rotary axis counts time."""

    marks: ClassVar = {"image": _IMAGE, "video": _VIDEO}

    positions_per_second: float

    def sample(self, clip: Clip) -> list[int]:
        count = max(1, self.sampling.frames(clip) // self.shape.frames * self.shape.frames)
        return [number * clip.frames // count for number in range(count)]

    def with_times(self, clip: Clip, moments: list[list[int]], views: list[View]) -> ProcessedMedia:
        rate = len(moments) * self.shape.frames / clip.frames * clip.rate
        # In float32, as in transformers, since a position is what is left after rounding down.
        step = np.float32(self.positions_per_second) * np.float32(self.shape.frames / rate)
        timed = [view._replace(time=float(np.float32(number) * step)) for number, view in enumerate(views)]
        return ProcessedMedia(_VIDEO * len(views), timed)


@dataclass(frozen=True)
class Qwen3Vision(QwenVision):
    """Each moment of a video stands alone, after a timestamp."""

    marks: ClassVar = {"image": _IMAGE, "video": _FRAMED_VIDEO}

    def sample(self, clip: Clip) -> list[int]:
        return np.linspace(0, clip.frames - 1, self.sampling.frames(clip)).round().astype(int).tolist()

    def with_times(self, clip: Clip, moments: list[list[int]], views: list[View]) -> ProcessedMedia:
        middles = ((each[0] / clip.rate + each[-1] / clip.rate) / 2 for each in moments)
        return ProcessedMedia("".join(f"<{seconds:.1f} seconds>{_FRAMED_VIDEO}" for seconds in middles), views)


def read_qwen2_5_vision(source: Source, whole: Config, shape: PatchShape, positions_per_second: float) -> Qwen25Vision:
    pixels = PixelRange(3136, 12_845_056)
    fields = _read(source, whole, shape, 151_655, CLIP_MEAN, CLIP_STD, pixels, pixels)
    return Qwen25Vision(**fields, positions_per_second=positions_per_second)


def read_qwen3_vision(source: Source, whole: Config, shape: PatchShape, image_token: int) -> Qwen3Vision:
    image, video = PixelRange(65_536, 16_777_216), PixelRange(4096, 25_165_824, all_frames=True)
    return Qwen3Vision(**_read(source, whole, shape, image_token, (0.5,) * 3, (0.5,) * 3, image, video))


def _read(
    source: Source,
    whole: Config,
    shape: PatchShape,
    image_token: int,
    mean: tuple[float, ...],
    std: tuple[float, ...],
    image_pixels: PixelRange,
    video_pixels: PixelRange,
) -> dict[str, Any]:
    """The fields of a ``QwenVision``. The arguments after the shape are defaults, as the published models have them."""
    image = processor_config(source, "preprocessor_config.json", "image_processor")
    video = processor_config(source, "video_preprocessor_config.json", "video_processor")
    video = video if video.values else image
    video.expect("num_frames", None)
    video.expect("cap_pixels_per_frame", False)
    placeholders = {"image": Placeholder(_IMAGE, image_token), "video": Placeholder(_VIDEO, image_token + 1)}
    return {
        "placeholders": read_placeholders(whole, **placeholders),
        "shape": shape,
        "levels": read_levels(image, video, shape, mean, std),
        "resample": resampling(image, 3),
        "image_pixels": image_pixels.read(image, image.section("size")),
        "video_pixels": video_pixels.read(video, video.section("size")),
        "sampling": FrameSampling().read(video),
    }
