"""The tower of Qwen3-VL and Qwen3.5. With DeepStack, some layers' outputs are merged into further features."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from polystage.models.config import Config
from polystage.models.layers.encoder import LayerNorm, Linear
from polystage.models.vision import PixelNormalization
from polystage.models.vision_tower import Grid, Tower, TowerAttention, TowerSpec, read_tower
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.reference.rowwise import Rotation

_EPS = 1e-6


@dataclass(frozen=True)
class Qwen3TowerSpec(TowerSpec):
    inner: int
    learned_positions: int
    deepstack: tuple[int, ...]  # the layers whose outputs are features too

    def build(self, levels: PixelNormalization, builder: WeightBuilder) -> Tower:
        return _Tower(self, levels, builder)


def read_qwen3_tower(config: Config, output: int, deepstack: bool) -> Qwen3TowerSpec:
    config.choice("hidden_act", "gelu_pytorch_tanh")
    common, key = read_tower(config, output, layers=27, width=1152, heads=16, patch=16), "deepstack_visual_indexes"
    tapped = config.items(key, int) if key in config or not deepstack else [8, 16, 24]
    if tapped and not deepstack:
        raise config.refuse(key, "this family has no DeepStack")
    if tapped != sorted(set(tapped) & set(range(common.layers))):
        raise config.refuse(key, f"must list layers below {common.layers}, in rising order")
    learned = config.count("num_position_embeddings", 2304)
    if math.isqrt(learned) ** 2 != learned:
        raise config.refuse("num_position_embeddings", "must be a square")
    inner = config.count("intermediate_size", 4304)
    config.refuse_unread()
    return Qwen3TowerSpec(**vars(common), inner=inner, learned_positions=learned, deepstack=tuple(tapped))


class _Mlp:
    def __init__(self, builder: WeightBuilder, inputs: int, inner: int, outputs: int, approximate: str) -> None:
        self.linear_fc1 = Linear(builder, {"linear_fc1": inner}, inputs)
        self.linear_fc2 = Linear(builder, {"linear_fc2": outputs}, inner)
        self._approximate = approximate

    def __call__(self, x: Tensor) -> Tensor:
        return self.linear_fc2(F.gelu(self.linear_fc1(x), approximate=self._approximate))


class _Block:
    def __init__(self, spec: Qwen3TowerSpec, builder: WeightBuilder) -> None:
        self.norm1, self.norm2 = (LayerNorm(builder / name, spec.width, _EPS) for name in ("norm1", "norm2"))
        self.attn = TowerAttention(spec, builder / "attn")
        self.mlp = _Mlp(builder / "mlp", spec.width, spec.inner, spec.width, "tanh")

    def __call__(self, x: Tensor, rotation: Rotation, lengths: list[int]) -> None:
        x += self.attn(self.norm1(x), rotation, lengths)
        x += self.mlp(self.norm2(x))


class _Merger:
    def __init__(self, spec: Qwen3TowerSpec, builder: WeightBuilder, norms_squares: bool) -> None:
        self._square = spec.width * spec.shape.merge**2
        self._normed = self._square if norms_squares else spec.width
        self.norm = LayerNorm(builder / "norm", self._normed, _EPS)
        self.mlp = _Mlp(builder, self._square, self._square, spec.output, "none")

    def __call__(self, x: Tensor) -> Tensor:
        return self.mlp(self.norm(x.view(-1, self._normed)).view(-1, self._square))


class _Tower(Tower):
    def __init__(self, spec: Qwen3TowerSpec, levels: PixelNormalization, builder: WeightBuilder) -> None:
        super().__init__(spec, levels, builder)
        self.pos_embed = builder.tensor("pos_embed.weight", spec.learned_positions, spec.width, dtype=torch.float32)
        self.blocks = [_Block(spec, builder / "blocks" / number) for number in range(spec.layers)]
        self.merger = _Merger(spec, builder / "merger", norms_squares=False)
        self.deepstack_mergers = {
            layer: _Merger(spec, builder / "deepstack_merger_list" / number, norms_squares=True)
            for number, layer in enumerate(spec.deepstack)
        }

    def encode(self, x: Tensor, grids: list[Grid]) -> Tensor:
        """A token's row is its embedding, followed by its DeepStack features."""
        x += self.stretched(self.pos_embed, grids, "bilinear", align_corners=True)
        rotation, lengths = self.rotary(self.places(grids).to(x.device)), [rows * columns for rows, columns in grids]
        features = []
        for number, block in enumerate(self.blocks):
            block(x, rotation, lengths)
            if merger := self.deepstack_mergers.get(number):
                features.append(merger(x))
        return torch.cat([self.merger(x), *features], 1)
