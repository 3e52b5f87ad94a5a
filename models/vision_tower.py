"""What native-resolution vision towers share: patches, their positions and attention, and the stage that runs one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from polystage.models.checkpoint.quantization import read_quantization
from polystage.models.checkpoint.source import Source
from polystage.models.config import Config
from polystage.models.decoder import DecoderSpec
from polystage.models.layers.encoder import Linear, attend_within
from polystage.models.layers.rotary import Rotary, RotarySpec
from polystage.models.model import Model
from polystage.models.native_resolution import NativeVision, PatchShape
from polystage.models.stage import BatchModel, BatchStage, DecoderStage, FrameLimits
from polystage.models.vision import STAGE, PixelNormalization, Pixels
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.reference.rowwise import Rotation

TOWER_TENSORS = r"(model\.)?visual\."
Grid = tuple[int, int]  # the rows and columns of a view's patches


@dataclass(frozen=True)
class TowerSpec:
    dtypes: ClassVar[tuple[str, ...]] = BatchStage.dtypes

    shape: PatchShape
    layers: int
    width: int
    heads: int
    theta: float
    output: int

    def build(self, levels: PixelNormalization, builder: WeightBuilder) -> "Tower":
        raise NotImplementedError


def read_tower(config: Config, output: int, layers: int, width: int, heads: int, patch: int) -> TowerSpec:
    """The keys that every such tower has. The arguments after ``output`` are the family's defaults."""
    config.expect(config.spelling("in_channels", "in_chans"), 3)
    if config.count("out_hidden_size", output) != output:
        raise config.refuse("out_hidden_size", f"the decoder's hidden_size is {output}")
    width = config.count("hidden_size", width)
    heads = config.count(config.spelling("num_heads", "num_attention_heads"), heads)
    if width % (4 * heads):
        raise config.refuse("hidden_size", f"must give each of {heads} heads a multiple of 4 channels")
    config.expect("head_dim", width // heads)
    rope, patch = config.section(config.spelling("rope_parameters", "rope_scaling")), config.count("patch_size", patch)
    rope.choice(rope.spelling("rope_type", "type"), "axial", "default")
    return TowerSpec(
        PatchShape(patch, config.count("temporal_patch_size", 2), config.count("spatial_merge_size", 2)),
        config.count(config.spelling("depth", "num_hidden_layers"), layers),
        width,
        heads,
        rope.number("rope_theta", config.number("rope_theta", 10_000)),
        output,
    )


class TowerAttention:
    def __init__(
        self,
        spec: TowerSpec,
        builder: WeightBuilder,
        qkv_bias: bool = True,
        output_bias: bool = True,
        attend: Callable[[Tensor, Tensor, Tensor, list[int]], Tensor] = attend_within,
    ) -> None:
        self._heads, self._kernels, self._attend = spec.heads, builder.ctx.kernels, attend
        self.qkv = Linear(builder, {"qkv": 3 * spec.width}, spec.width, bias=qkv_bias)
        self.proj = Linear(builder, {"proj": spec.width}, spec.width, bias=output_bias)

    def __call__(self, x: Tensor, rotation: Rotation, lengths: list[int]) -> Tensor:
        """Each run of rows attends only to itself."""
        q, k, v = self.qkv(x).view(len(x), 3 * self._heads, -1).chunk(3, 1)
        del x
        self._kernels.rotate(q, k, rotation)
        return self.proj(self._attend(q, k, v, lengths))


class Tower(ABC):
    """Its rows are patches, view after view, in an order in which those that are merged into a token are neighbours."""

    def __init__(
        self, spec: TowerSpec, levels: PixelNormalization, builder: WeightBuilder, patch_bias: bool = True
    ) -> None:
        self._shape, self._levels, self._ctx = spec.shape, levels, builder.ctx
        side, frames, _ = spec.shape
        self.patch_embed = Linear(builder / "patch_embed", {"proj": spec.width}, 3, frames, side, side, bias=patch_bias)
        pairs = spec.width // spec.heads // 4  # for each of the two axes
        frequencies = tuple(spec.theta ** (-pair / pairs) for pair in range(pairs))
        self.rotary = Rotary(RotarySpec(frequencies * 2, 0, sections=(pairs, pairs)), builder.ctx.device)

    @abstractmethod
    def encode(self, x: Tensor, grids: list[Grid]) -> Tensor:
        """From embedded patches, which it may overwrite, to a row for each token."""

    def __call__(self, views: list[Pixels]) -> list[Tensor]:
        side, _, merge = self._shape
        grids = [(view.shape[1] // side, view.shape[2] // side) for view in views]
        merged = self.encode(self.patch_embed(torch.cat([self._patches(view) for view in views])), grids)
        return list(merged.split([rows * columns // merge**2 for rows, columns in grids]))

    def places(self, grids: list[Grid]) -> Tensor:
        """Each patch's row and column, as [2, patches] on the host."""
        return torch.cat([self._by_square(torch.from_numpy(np.indices(grid)).permute(1, 2, 0)) for grid in grids]).T

    def stretched(self, table: Tensor, grids: list[Grid], mode: str, align_corners: bool = False) -> Tensor:
        """A square table of learned positions, resized to each view. As two products it needs no special kernel."""
        side, parts = math.isqrt(len(table)), []
        identity = torch.eye(side)[None, None]
        for grid in grids:
            down, across = (
                F.interpolate(identity, (count, side), mode=mode, align_corners=align_corners)[0, 0].to(table.device)
                for count in grid
            )
            parts.append(self._by_square(across @ (down @ table.view(side, -1)).view(len(down), side, -1)))
        return torch.cat(parts).to(self._ctx.dtype)

    def _patches(self, pixels: Pixels) -> Tensor:
        """A row for each patch, as channel, frame, y and x."""
        side, frames, _ = self._shape
        values = self._levels(pixels, self._ctx).expand(frames, -1, -1, -1)
        patches = values.unflatten(2, (-1, side)).unflatten(1, (-1, side)).permute(1, 3, 5, 0, 2, 4)
        return self._by_square(patches.flatten(2))

    def _by_square(self, grid: Tensor) -> Tensor:
        """From [rows, columns, width] to this tower's order."""
        merge = self._shape.merge
        return grid.unflatten(1, (-1, merge)).unflatten(0, (-1, merge)).transpose(1, 2).flatten(0, 3)


@dataclass(eq=False)
class TowerStage(BatchStage):
    spec: TowerSpec
    vision: NativeVision

    def assemble(self, builder: WeightBuilder) -> BatchModel:
        prefix = "visual" if builder.find("visual.patch_embed.proj") else "model.visual"
        return self.spec.build(self.vision.levels, builder / prefix)

    def size(self, inputs: Pixels) -> int:
        return math.prod(inputs.shape[1:3]) // self.spec.shape.token_side**2

    def dummy_inputs(self, largest: FrameLimits | None) -> Pixels:
        shape, tokens = self.spec.shape, self.vision.most_tokens if largest else 1
        return np.zeros((shape.frames, shape.token_side, tokens * shape.token_side, 3), np.uint8)


def with_tower(
    source: Source, config: Config, dtype: torch.dtype, decoder: DecoderSpec, tower: TowerSpec, vision: NativeVision
) -> Model:
    """A tower and a decoder that share one checkpoint."""
    stored = source, dtype, read_quantization(config)
    return Model.of(
        source,
        TowerStage(STAGE, *stored, tower, vision, dtypes=tower.dtypes, tensors=TOWER_TENSORS),
        DecoderStage("language", *stored, decoder, tensors=f"(?!{TOWER_TENSORS})"),
        vision=vision,
    )
