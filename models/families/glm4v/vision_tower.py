"""The vision tower: patches attend within their view, and a patch merger turns each square into one embedding."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from polystage.models.config import Config
from polystage.models.layers.encoder import LayerNorm, Linear
from polystage.models.layers.feed_forward import Dense, DenseSpec
from polystage.models.layers.norm import RMSNorm
from polystage.models.vision import PixelNormalization
from polystage.models.vision_tower import Grid, Tower, TowerAttention, TowerSpec, read_tower
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.reference.rowwise import Rotation


@dataclass(frozen=True)
class GlmTowerSpec(TowerSpec):
    qkv_bias: bool
    eps: float
    learned_side: int  # of the square table of positions
    merger_width: int

    def build(self, levels: PixelNormalization, builder: WeightBuilder) -> Tower:
        return _Tower(self, levels, builder)


def read_glm_tower(config: Config, output: int) -> GlmTowerSpec:
    config.choice("hidden_act", "silu")
    common = read_tower(config, output, layers=24, width=1536, heads=12, patch=14)
    spec = GlmTowerSpec(
        **vars(common),
        qkv_bias=config.flag("attention_bias"),
        eps=config.number("rms_norm_eps", 1e-5),
        learned_side=config.count("image_size", 336, least=common.shape.side) // common.shape.side,
        merger_width=config.count("intermediate_size", 13_696),
    )
    config.refuse_unread()
    return spec


class _Block:
    def __init__(self, spec: GlmTowerSpec, builder: WeightBuilder) -> None:
        self.norm1, self.norm2 = (RMSNorm(builder / name, spec.width, spec.eps) for name in ("norm1", "norm2"))
        self.attn = TowerAttention(spec, builder / "attn", spec.qkv_bias, output_bias=False)
        self.mlp = Dense(DenseSpec(spec.output), builder / "mlp", spec.width)

    def __call__(self, x: Tensor, rotation: Rotation, lengths: list[int]) -> None:
        x += self.mlp(self.norm2.after_adding(x, self.attn(self.norm1(x), rotation, lengths), 1))


class _Tower(Tower):
    def __init__(self, spec: GlmTowerSpec, levels: PixelNormalization, builder: WeightBuilder) -> None:
        super().__init__(spec, levels, builder)
        merge, width, output = spec.shape.merge, spec.width, spec.output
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

    def encode(self, x: Tensor, grids: list[Grid]) -> Tensor:
        x.copy_(self.post_conv_layernorm(x)).add_(self.stretched(self.position_embedding, grids, "bicubic"))
        rotation, lengths = self.rotary(self.places(grids).to(x.device)), [rows * columns for rows, columns in grids]
        for block in self.blocks:
            block(x, rotation, lengths)
        squares = self.post_layernorm(x).view(-1, self._shape.merge**2, x.shape[1]).transpose(1, 2).flatten(1)
        return self.merger(F.gelu(self.post_projection_norm(self.proj(self.downsample(squares)))))
