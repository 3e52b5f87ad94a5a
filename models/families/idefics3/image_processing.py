"""Idefics3's image processor: an image becomes square tiles, followed by a thumbnail of all of it."""

import dataclasses
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from polystage.models.checkpoint.source import Source
from polystage.models.config import Config
from polystage.models.vision import (
    PixelNormalization,
    Placeholder,
    ProcessedMedia,
    View,
    Vision,
    processor_config,
    read_placeholders,
    resampling,
)

if TYPE_CHECKING:
    from PIL.Image import Image

_FRAME, _WHOLE = "<fake_token_around_image>", "<global-img>"
_IMAGE = Placeholder("<image>", 128_257)
_LONGEST = 4096


@dataclass(frozen=True)
class TiledVision(Vision):
    marks: ClassVar = {"image": _IMAGE.text}

    levels: PixelNormalization
    resample: int
    tile: int  # pixels each way
    token_rows: int  # of a tile, and as many columns
    longest: int  # every picture is first scaled so that its longer side is this
    splits: bool

    def resized(self, settings: Config, size: Config) -> "TiledVision":
        longest = min(size.count("longest_edge", self.longest), _LONGEST)
        return dataclasses.replace(self, longest=longest, splits=settings.flag("do_image_splitting", self.splits))

    def picture(self, image: "Image", low_detail: bool = False) -> ProcessedMedia:
        tile, text, parts = self.tile, "", []
        image = self._scaled(image, self.longest, 2)
        if self.splits and not low_detail:
            image = self._scaled(image, math.ceil(self.longest / tile) * tile, tile)
            for row in range(image.height // tile if max(image.size) > tile else 0):
                for column in range(image.width // tile):
                    parts.append(image.crop((column * tile, row * tile, (column + 1) * tile, (row + 1) * tile)))
                    text += f"{_FRAME}<row_{row + 1}_col_{column + 1}>{_IMAGE.text}"
                text += "\n"
        text += "\n" * bool(parts) + f"{_FRAME}{_WHOLE}{_IMAGE.text}{_FRAME}"
        parts.append(image.resize((tile, tile), self.resample))
        return ProcessedMedia(text, [View(np.array(each)[None], self.token_rows, self.token_rows) for each in parts])

    def _scaled(self, image: "Image", longer: int, unit: int) -> "Image":
        """With its longer side as given, and the other rounded up to the ``unit``."""
        wide, aspect = image.width >= image.height, image.width / image.height
        shorter = max(1, math.ceil(int(longer / aspect if wide else longer * aspect) / unit) * unit)
        return image.resize((longer, shorter) if wide else (shorter, longer), self.resample)


def read_vision(source: Source, whole: Config, tile: int, token_rows: int) -> TiledVision:
    config = processor_config(source, "preprocessor_config.json", "image_processor")
    config.expect("do_resize", True)
    if (tiles := config.section("max_image_size")).count("longest_edge", tile) != tile:
        raise tiles.refuse("longest_edge", f"the tower in config.json takes tiles of {tile}")
    levels = PixelNormalization.read(config, (0.5,) * 3, (0.5,) * 3)
    placeholders = read_placeholders(whole, image=_IMAGE)
    plain = TiledVision(placeholders, levels, resampling(config, 1), tile, token_rows, 4 * tile, splits=True)
    return plain.resized(config, config.section("size"))
