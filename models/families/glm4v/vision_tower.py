"""The vision tower: patches attend within their view, and a patch merger turns each square into one embedding."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from polystage.models.config import Config
from polystage.models.families.glm4v.image_processing import GlmVision, PatchShape
from polystage.models.layers.encoder import LayerNorm, Linear, attend_within
from polystage.models.layers.feed_forward import Dense, DenseSpec
from polystage.models.layers.norm import RMSNorm
from polystage.models.layers.rotary import Rotary, RotarySpec
from polystage.models.stage import BatchModel, BatchStage, FrameLimits
from polystage.models.vision import PixelNormalization, Pixels
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.reference.rowwise import Rotation


@dataclass(frozen=True)
class TowerSpec:
    shape: PatchShape
    layers: int
    width: int
    heads: int
    qkv_bias: bool
    eps: float
    theta: float
    learned_side: int  # of the square table of positions, which is stretched to each view
    output: int  # also the width of each layer's feed-forward
    merger_width: int


def read_tower(config: Config, output: int) -> TowerSpec:
    config.choice("hidden_act", "silu")
    config.expect("in_channels", 3)
    if config.count("out_hidden_size", 4096) != output:
        raise config.refuse("out_hidden_size", f"the decoder's hidden_size is {output}")
    width = config.count("hidden_size", 1536)
    heads = config.count(config.spelling("num_heads", "num_attention_heads"), 12)
    if width % (4 * heads):
        raise config.refuse("hidden_size", f"must give each of {heads} heads a multiple of 4 channels")
    config.expect("head_dim", width // heads)
    rope, patch = config.section(config.spelling("rope_parameters", "rope_scaling")), config.count("patch_size", 14)
    rope.choice(rope.spelling("rope_type", "type"), "axial", "default")
    spec = TowerSpec(
        PatchShape(patch, config.count("temporal_patch_size", 2), config.count("spatial_merge_size", 2)),
        config.count(config.spelling("depth", "num_hidden_layers"), 24),
        width,
        heads,
        qkv_bias=config.flag("attention_bias"),
        eps=config.number("rms_norm_eps", 1e-5),
        theta=rope.number("rope_theta", config.number("rope_theta", 10_000)),
        learned_side=config.count("image_size", 336, least=patch) // patch,
        output=output,
        merger_width=config.count("intermediate_size", 13_696),
    )
    config.refuse_unread()
    return spec


class _Block:
    def __init__(self, spec: TowerSpec, builder: WeightBuilder) -> None:
        width, self._heads, self._kernels = spec.width, spec.heads, builder.ctx.kernels
        self.norm1, self.norm2 = (RMSNorm(builder / name, width, spec.eps) for name in ("norm1", "norm2"))
        self.qkv = Linear(builder / "attn", {"qkv": 3 * width}, width, bias=spec.qkv_bias)
        self.proj = Linear(builder / "attn", {"proj": width}, width, bias=False)
        self.mlp = Dense(DenseSpec(spec.output), builder / "mlp", width)

    def __call__(self, x: Tensor, rotation: Rotation, lengths: list[int]) -> None:
        q, k, v = self.qkv(self.norm1(x)).view(len(x), 3 * self._heads, -1).chunk(3, 1)
        self._kernels.rotate(q, k, rotation)
        update = self.proj(attend_within(q, k, v, lengths))
        del q, k, v
        x += self.mlp(self.norm2.after_adding(x, update, 1))


class Tower:
    def __init__(self, spec: TowerSpec, levels: PixelNormalization, builder: WeightBuilder) -> None:
        self._spec, self._levels, self._ctx = spec, levels, builder.ctx
        (side, frames, merge), width, output = spec.shape, spec.width, spec.output
        self.patch_embed = Linear(builder / "patch_embed", {"proj": width}, 3, frames, side, side)
        self.post_conv_layernorm = RMSNorm(builder / "post_conv_layernorm", width, spec.eps)
        self.position_embedding = builder.tensor(
            "embeddings.position_embedding.weight", spec.learned_side**2, width, dtype=torch.float32
        )
        self.blocks = [_Block(spec, builder / "blocks" / number) for number in range(spec.layers)]
        self.post_layernorm = RMSNorm(builder / "post_layernorm", width, spec.eps)
        self.downsample = Linear(builder, {"downsample": output}, width, merge, merge)
        self.proj = Linear(builder / "merger", {"proj": output}, output, bias=False)
        self.post_projection_norm = LayerNorm(builder / "merger" / "post_projection_norm", output, 1e-5)
        self.merger = Dense(DenseSpec(spec.merger_width), builder / "merger", output)
        pairs = width // spec.heads // 4  # for each of the two axes
        frequencies = tuple(spec.theta ** (-pair / pairs) for pair in range(pairs))
        self.rotary = Rotary(RotarySpec(frequencies * 2, 0, sections=(pairs, pairs)), builder.ctx.device)

    def __call__(self, views: list[Pixels]) -> list[Tensor]:
        side, _, merge = self._spec.shape
        grids = [(view.shape[1] // side, view.shape[2] // side) for view in views]
        lengths = [rows * columns for rows, columns in grids]
        x = self.post_conv_layernorm(self.patch_embed(torch.cat([self._patches(view) for view in views])))
        x += torch.cat([self._learned(*grid) for grid in grids]).to(x.dtype)
        places = [torch.from_numpy(np.indices(grid)).permute(1, 2, 0) for grid in grids]
        rotation = self.rotary(torch.cat([self._by_square(each) for each in places]).T.to(x.device))
        for block in self.blocks:
            block(x, rotation, lengths)
        squares = self.post_layernorm(x).view(-1, merge**2, x.shape[1]).transpose(1, 2).flatten(1)
        merged = self.merger(F.gelu(self.post_projection_norm(self.proj(self.downsample(squares)))))
        return list(merged.split([length // merge**2 for length in lengths]))

    def _patches(self, pixels: Pixels) -> Tensor:
        """A row for each patch, as channel, frame, y and x."""
        side, frames, _ = self._spec.shape
        values = self._levels(pixels, self._ctx).expand(frames, -1, -1, -1)
        patches = values.unflatten(2, (-1, side)).unflatten(1, (-1, side)).permute(1, 3, 5, 0, 2, 4)
        return self._by_square(patches.flatten(2))

    def _learned(self, rows: int, columns: int) -> Tensor:
        """The table, stretched bicubically. As two products it needs no kernel that a card might lack."""
        side, table = self._spec.learned_side, self.position_embedding
        down, across = (
            F.interpolate(torch.eye(side)[None, None], (count, side), mode="bicubic")[0, 0].to(table.device)
            for count in (rows, columns)
        )
        return self._by_square(across @ (down @ table.view(side, -1)).view(rows, side, -1))

    def _by_square(self, grid: Tensor) -> Tensor:
        """From [rows, columns, width] to rows in which the patches that are merged are neighbours."""
        merge = self._spec.shape.merge
        return grid.unflatten(1, (-1, merge)).unflatten(0, (-1, merge)).transpose(1, 2).flatten(0, 3)


@dataclass(eq=False)
class TowerStage(BatchStage):
    spec: TowerSpec
    vision: GlmVision

    def assemble(self, builder: WeightBuilder) -> BatchModel:
        return Tower(self.spec, self.vision.levels, builder / "model.visual")

    def size(self, inputs: Pixels) -> int:
        return math.prod(inputs.shape[1:3]) // self.spec.shape.token_side**2

    def dummy_inputs(self, largest: FrameLimits | None) -> Pixels:
        shape, tokens = self.spec.shape, self.vision.most_tokens if largest else 1
        return np.zeros((shape.frames, shape.token_side, tokens * shape.token_side, 3), np.uint8)
