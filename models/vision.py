"""Multimodal processing: from an image or a video to inputs for the vision tower, and placeholders in the prompt."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polystage.models.checkpoint.source import Source
from polystage.models.config import Config
from polystage.models.weight_builder import ModelContext

if TYPE_CHECKING:
    from PIL.Image import Image

Pixels = NDArray[np.uint8]  # [frames, height, width, 3]
STAGE = "vision"
LOW_DETAIL = 512  # the side of a picture whose ``detail`` is low


class View(NamedTuple):
    """One job for the vision tower, and one run of placeholders: an image, a tile of one, or frames of a video."""

    pixels: Pixels
    rows: int  # of tokens
    columns: int
    time: float = 0  # if positive, it continues the view before it, so many rotary positions after their video began

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


class ProcessedMedia(NamedTuple):
    """What replaces the chat template's marker for an image or a video."""

    text: str  # with one placeholder for each view
    views: list[View]


class Placeholder(NamedTuple):
    """The token that a view's vectors replace."""

    text: str
    id: int


class Clip(Protocol):
    """A video whose header has been read."""

    width: int
    height: int
    frames: int
    rate: float  # frames a second

    def read(self, indices: list[int]) -> Iterator["Image"]:
        """These frames, which are in order."""


@dataclass(frozen=True)
class Vision(ABC):
    marks: ClassVar[dict[str, str]]  # what the chat template writes for an "image" part, and for a "video" if it can

    placeholders: dict[str, Placeholder]  # for an "image", and for a "video" if that has its own

    def with_settings(self, settings: Config) -> "Vision":
        """With ``mm_processor_kwargs``, any of which that it does not know being refused."""
        tuned = self.resized(settings, size := settings.section("size"))
        size.refuse_unread(everything=True)
        settings.refuse_unread(everything=True)
        return tuned

    @abstractmethod
    def resized(self, settings: Config, size: Config) -> "Vision":
        """With these settings and their ``size`` section. They cannot make a view larger than was planned."""

    @abstractmethod
    def picture(self, image: "Image", low_detail: bool = False) -> ProcessedMedia:
        """``image`` is RGB."""

    def video(self, clip: Clip, tokens: int) -> ProcessedMedia:
        """In about so many tokens at most."""
        raise NotImplementedError

    def positions(self, length: int, runs: list[tuple[int, View]]) -> list[list[int]] | None:
        """Each token's rotary positions, given where each view starts. None if they are just its place."""
        return None


@dataclass(frozen=True)
class PixelNormalization:
    """From a pixel's bytes to the values that a tower was trained on."""

    scale: tuple[float, ...]  # for each channel
    shift: tuple[float, ...]

    @classmethod
    def read(cls, config: Config, mean: tuple[float, ...], std: tuple[float, ...]) -> "PixelNormalization":
        """``mean`` and ``std`` are the family's defaults."""
        factor = config.number("rescale_factor", 1 / 255) if config.flag("do_rescale", True) else 1
        mean, std = (_channels(config, key, default) for key, default in (("image_mean", mean), ("image_std", std)))
        if min(std) <= 0:
            raise config.refuse("image_std", "must be positive")
        if not config.flag("do_normalize", True):
            mean, std = (0, 0, 0), (1, 1, 1)
        return cls(tuple(factor / each for each in std), tuple(-m / s for m, s in zip(mean, std, strict=True)))

    def __call__(self, pixels: Pixels, ctx: ModelContext) -> Tensor:
        """The bytes go to the device as they are, and are widened there."""
        scale, shift = (torch.tensor(each).to(ctx.device) for each in (self.scale, self.shift))
        return torch.from_numpy(pixels).to(ctx.device).float().mul_(scale).add_(shift).to(ctx.dtype)


def _channels(config: Config, key: str, default: tuple[float, ...]) -> tuple[float, ...]:
    values = tuple(config.items(key, (int, float))) or default
    if len(values) != 3:
        raise config.refuse(key, "must hold three numbers")
    return values


def read_placeholders(config: Config, **defaults: Placeholder) -> dict[str, Placeholder]:
    return {
        kind: each._replace(id=config.count(f"{kind}_token_id", each.id, least=0)) for kind, each in defaults.items()
    }


def processor_config(source: Source, file: str, section: str) -> Config:
    """A processor's settings, from their own file or, as newer checkpoints have them, a section of a joint one."""
    joint: dict[str, Any] = source.json("processor_config.json") or {}
    if section in joint:
        return Config(joint, file="processor_config.json").section(section)
    return Config(source.json(file) or {}, file=file)


def resampling(config: Config, default: int) -> int:
    """Pillow's number for a filter."""
    if (value := config.count("resample", default, least=0)) > 5:
        raise config.refuse("resample", "must be one of Pillow's filters, 0 to 5")
    return value
