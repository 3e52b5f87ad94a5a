"""GLM-4V's image and video processor: resizing, frame sampling and M-RoPE positions."""

import dataclasses
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from polystage.models.checkpoint.source import Source
from polystage.models.config import Config
from polystage.models.vision import (
    LOW_DETAIL,
    Clip,
    PixelNormalization,
    ProcessedMedia,
    View,
    Vision,
    processor_config,
    resampling,
)

if TYPE_CHECKING:
    from PIL.Image import Image

_MEAN, _STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
# A video's frames are treated as pictures are, so its processor must agree on these. The values are the defaults.
_SHARED_WITH_VIDEO = {
    "do_resize": True,
    "resample": 3,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": list(_MEAN),
    "image_std": list(_STD),
}
_MOMENTS = {30: 3.0, 300: 1.0, math.inf: 0.5}  # a second, for a video of up to so many seconds
_MOST_FRAMES = 640


class PatchShape(NamedTuple):
    side: int  # pixels
    frames: int
    merge: int  # a token stands for this many patches each way

    @property
    def token_side(self) -> int:
        return self.side * self.merge


@dataclass(frozen=True)
class GlmVision(Vision):
    """Sizes count the pixels of every frame, and a picture is as many equal frames as a patch is deep."""

    placeholder: ClassVar = "<|image|>"
    marks: ClassVar = {"image": "<|image|>", "video": "<|video|>"}

    shape: PatchShape
    levels: PixelNormalization
    resample: int
    fewest_pixels: int
    most_pixels: int
    most_video_pixels: int
    whole_seconds: bool  # GLM-4.1V's way with a video: two frames a second, each pair followed by a bare number

    @property
    def most_tokens(self) -> int:
        return max(1, self.most_pixels // (self.shape.frames * self.shape.token_side**2))

    def resized(self, settings: Config, size: Config) -> "GlmVision":
        most = settings.count("max_pixels", size.count("longest_edge", self.most_video_pixels))
        fewest = settings.count("min_pixels", size.count("shortest_edge", self.fewest_pixels))
        return dataclasses.replace(
            self,
            fewest_pixels=fewest,
            most_pixels=min(most, self.most_pixels),
            most_video_pixels=min(most, self.most_video_pixels),
        )

    def picture(self, image: "Image", low_detail: bool = False) -> ProcessedMedia:
        frames = self.shape.frames
        most = min(self.most_pixels, frames * LOW_DETAIL**2) if low_detail else self.most_pixels
        return ProcessedMedia(
            self.placeholder, [self._view([image], *self._grid(image.height, image.width, frames, most))]
        )

    def video(self, clip: Clip, tokens: int) -> ProcessedMedia:
        depth, indices = self.shape.frames, self._sample(clip)
        count = len(indices) + -len(indices) % depth
        budget = min(tokens * depth * self.shape.token_side**2, self.most_pixels * count // depth)
        grid = self._grid(clip.height, clip.width, count, min(self.most_video_pixels, budget))
        frames, text, views = clip.read(indices), "", []
        for first in range(0, len(indices), depth):
            moment = [next(frames) for _ in indices[first : first + depth]]
            views.append(self._view(moment + moment[-1:] * (depth - len(moment)), *grid))
            seconds = indices[first] / clip.rate
            stamp = int(seconds) if self.whole_seconds else f"{seconds:.1f} seconds"
            text += f"<|begin_of_image|>{self.placeholder}<|end_of_image|>{stamp}"
        return ProcessedMedia(text, views)

    def positions(self, length: int, runs: list[tuple[int, View]]) -> list[list[int]]:
        """Text counts up on every axis. A view is one time, and a grid; what follows starts after its longer side."""
        places, shift = np.arange(length)[:, None].repeat(3, 1), 0
        for start, view in runs:
            places[start : start + view.tokens] = (
                np.indices((1, view.rows, view.columns)).reshape(3, -1).T + start - shift
            )
            saved = view.tokens - max(view.rows, view.columns)
            places[start + view.tokens :] -= saved
            shift += saved
        return places.tolist()

    def _grid(self, height: int, width: int, frames: int, most: int) -> tuple[int, int]:
        """The rows and columns of tokens: the nearest to the picture's own size that is within the limits."""
        side = self.shape.token_side
        if (growth := side / min(height, width)) > 1:
            height, width = int(height * growth), int(width * growth)
        rows, columns, pixels = round(height / side), round(width / side), frames * height * width
        fewest = min(self.fewest_pixels, most)
        if frames * rows * columns * side**2 > most:
            rows, columns = (max(1, math.floor(each / math.sqrt(pixels / most) / side)) for each in (height, width))
        elif frames * rows * columns * side**2 < fewest:
            rows, columns = (math.ceil(each * math.sqrt(fewest / pixels) / side) for each in (height, width))
        # Rounding up, and the floor of one token, must not outgrow the plan.
        shorter = min(rows, columns, self.most_tokens)
        longer = min(max(rows, columns), self.most_tokens // shorter)
        return (shorter, longer) if rows <= columns else (longer, shorter)

    def _view(self, frames: list["Image"], rows: int, columns: int) -> View:
        size = columns * self.shape.token_side, rows * self.shape.token_side
        return View(np.stack([np.asarray(each.resize(size, self.resample)) for each in frames]), rows, columns)

    def _sample(self, clip: Clip) -> list[int]:
        """The frames to show: at a steady rate if that gives the right number, and otherwise evenly spread."""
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


def read_vision(source: Source, placeholder_id: int, shape: PatchShape) -> GlmVision:
    config = processor_config(source, "preprocessor_config.json", "image_processor")
    video = processor_config(source, "video_preprocessor_config.json", "video_processor")
    for key, value in zip(("patch_size", "temporal_patch_size", "merge_size"), shape, strict=True):
        for each in (config, video):
            if each.count(key, value) != value:
                raise each.refuse(key, f"the tower in config.json has {value}")
    config.expect("do_resize", True)
    for key, default in _SHARED_WITH_VIDEO.items():
        video.expect(key, config.get(key, default))
    video.expect("do_sample_frames", True)
    if whole_seconds := str(config.get("image_processor_type")).startswith("Glm4v"):
        video.expect("fps", 2)
        video.expect("max_duration", 300)
    size = config.section("size")
    return GlmVision(
        placeholder_id,
        shape,
        PixelNormalization.read(config, _MEAN, _STD),
        resampling(config, 3),
        fewest_pixels=size.count("shortest_edge", 12_544),
        most_pixels=size.count("longest_edge", 11_760_000),
        most_video_pixels=video.section("size").count("longest_edge", 47_040_000),
        whole_seconds=whole_seconds,
    )
