"""The processor of a native-resolution tower, which takes a picture of any shape: resizing, and M-RoPE positions."""

import dataclasses
import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from polystage.models.config import Config
from polystage.models.vision import LOW_DETAIL, Clip, PixelNormalization, ProcessedMedia, View, Vision

if TYPE_CHECKING:
    from PIL.Image import Image

CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class PatchShape(NamedTuple):
    side: int  # pixels
    frames: int
    merge: int  # a token stands for this many patches each way

    @property
    def token_side(self) -> int:
        return self.side * self.merge


class PixelRange(NamedTuple):
    fewest: int
    most: int
    all_frames: bool = False  # it counts every frame, and a picture as many equal frames as a patch is deep

    def read(self, config: Config, size: Config) -> "PixelRange":
        """As a processor's settings and their ``size`` section have it, with this one's values as defaults."""
        return self._replace(
            fewest=config.count("min_pixels", size.count("shortest_edge", self.fewest)),
            most=config.count("max_pixels", size.count("longest_edge", self.most)),
        )


@dataclass(frozen=True)
class NativeVision(Vision):
    """A picture is one view. A video is a view for each moment, which is as many frames as a patch is deep."""

    shape: PatchShape
    levels: PixelNormalization
    resample: int
    image_pixels: PixelRange
    video_pixels: PixelRange

    @abstractmethod
    def sample(self, clip: Clip) -> list[int]:
        """The frames to show, in order."""

    @abstractmethod
    def with_times(self, clip: Clip, moments: list[list[int]], views: list[View]) -> ProcessedMedia:
        """A video's views, and what tells the model when each was. ``moments`` has each one's frames."""

    @property
    def most_tokens(self) -> int:
        """Of any view."""
        return max(1, self._most_frame_pixels // self.shape.token_side**2)

    @property
    def _most_frame_pixels(self) -> int:
        return self.image_pixels.most // (self.shape.frames if self.image_pixels.all_frames else 1)

    def resized(self, settings: Config, size: Config) -> "NativeVision":
        def within(planned: PixelRange) -> PixelRange:
            asked = planned.read(settings, size)
            return asked._replace(most=min(asked.most, planned.most))

        return dataclasses.replace(self, image_pixels=within(self.image_pixels), video_pixels=within(self.video_pixels))

    def picture(self, image: "Image", low_detail: bool = False) -> ProcessedMedia:
        frames = self.shape.frames
        budget = frames * (LOW_DETAIL**2 if low_detail else self.image_pixels.most)
        grid = self._grid(image.height, image.width, frames, self.image_pixels, budget)
        return ProcessedMedia(self.placeholders["image"].text, [self._view([image], *grid)])

    def video(self, clip: Clip, tokens: int) -> ProcessedMedia:
        depth, indices = self.shape.frames, self.sample(clip)
        indices += indices[-1:] * (-len(indices) % depth)
        budget = min(tokens * depth * self.shape.token_side**2, len(indices) * self._most_frame_pixels)
        grid = self._grid(clip.height, clip.width, len(indices), self.video_pixels, budget)
        frames, moments = clip.read(indices), [indices[at : at + depth] for at in range(0, len(indices), depth)]
        return self.with_times(clip, moments, [self._view([next(frames) for _ in each], *grid) for each in moments])

    def positions(self, length: int, runs: list[tuple[int, View]]) -> list[list[int]]:
        """Text counts up on every axis. A view is one time, and a grid; what follows starts after its largest."""
        places, placed, following, origin = np.empty((length, 3), np.int64), 0, 0, 0
        for start, view in runs:
            places[placed:start] = following + np.arange(start - placed)[:, None]
            origin, placed = origin if view.time else following + start - placed, start + view.tokens
            grid = np.indices((1, view.rows, view.columns)).reshape(3, -1).T
            places[start:placed] = grid + np.array([origin + int(view.time), origin, origin])
            following = int(places[placed - 1].max()) + 1
        places[placed:] = following + np.arange(length - placed)[:, None]
        return places.tolist()

    def _grid(self, height: int, width: int, frames: int, limits: PixelRange, budget: int) -> tuple[int, int]:
        """The rows and columns of tokens: the nearest to the frames' own size within the limits and the budget.

        The budget is the pixels of all frames together.
        """
        side, counted = self.shape.token_side, frames if limits.all_frames else 1
        if limits.all_frames and (growth := side / min(height, width)) > 1:
            height, width = int(height * growth), int(width * growth)
        rows, columns, pixels = round(height / side), round(width / side), counted * height * width
        most = max(1, min(limits.most, budget * counted // frames))
        fewest = min(limits.fewest, most)
        if counted * rows * columns * side**2 > most:
            rows, columns = (max(1, math.floor(each / math.sqrt(pixels / most) / side)) for each in (height, width))
        elif counted * rows * columns * side**2 < fewest:
            rows, columns = (math.ceil(each * math.sqrt(fewest / pixels) / side) for each in (height, width))
        # Rounding up, and the floor of one token, must not outgrow the plan.
        shorter = min(rows, columns, self.most_tokens)
        longer = min(max(rows, columns), self.most_tokens // shorter)
        return (shorter, longer) if rows <= columns else (longer, shorter)

    def _view(self, frames: list["Image"], rows: int, columns: int) -> View:
        size = columns * self.shape.token_side, rows * self.shape.token_side
        return View(np.stack([np.asarray(each.resize(size, self.resample)) for each in frames]), rows, columns)


def read_levels(
    image: Config, video: Config, shape: PatchShape, mean: tuple[float, ...], std: tuple[float, ...]
) -> PixelNormalization:
    """A video's frames are treated as pictures are, so the two processors must agree, and with the tower.

    ``mean`` and ``std`` are the family's defaults.
    """
    for key, value in zip(("patch_size", "temporal_patch_size", "merge_size"), shape, strict=True):
        for each in (image, video):
            if each.count(key, value) != value:
                raise each.refuse(key, f"the tower in config.json has {value}")
    image.expect("do_resize", True)
    shared = {"do_resize": True, "resample": 3, "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}
    for key, default in (shared | {"image_mean": list(mean), "image_std": list(std)}).items():
        video.expect(key, image.get(key, default))
    return PixelNormalization.read(image, mean, std)
