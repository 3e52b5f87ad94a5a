"""The tower of Qwen2.5-VL. In all but a few layers, patches attend only within a square window."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from polystage.models.config import Config
from polystage.models.layers.encoder import Linear, attend_in_windows, attend_within
from polystage.models.layers.feed_forward import Dense, DenseSpec
from polystage.models.layers.norm import RMSNorm
from polystage.models.vision import PixelNormalization
from polystage.models.vision_tower import Grid, Tower, TowerAttention, TowerSpec, read_tower
from polystage.models.weight_builder import WeightBuilder
from polystage.platforms.reference.rowwise import Rotation

_EPS = 1e-6


@dataclass(frozen=True)
class Qwen25TowerSpec(TowerSpec):
    dtypes: ClassVar = ("bfloat16", "float32")  # the last layers of the published ones overflow float16

    inner: int
    window: int  # tokens each way
    full_attention: frozenset[int]  # the layers without windows

    def build(self, levels: PixelNormalization, builder: WeightBuilder) -> Tower:
        return _Tower(self, levels, builder)


def read_qwen2_5_tower(config: Config, output: int) -> Qwen25TowerSpec:
    config.choice("hidden_act", "silu")
    common, key = read_tower(config, output, layers=32, width=3584, heads=16, patch=14), "fullatt_block_indexes"
    spec = Qwen25TowerSpec(
        **vars(common),
        inner=config.count("intermediate_size", 3420),
        window=config.count("window_size", 112, least=common.shape.token_side) // common.shape.token_side,
        full_attention=frozenset(config.items(key, int) if key in config else (7, 15, 23, 31)),
    )
    config.refuse_unread()
    return spec


class _Block:
    def __init__(self, spec: Qwen25TowerSpec, builder: WeightBuilder, windowed: bool) -> None:
        self.windowed = windowed
        self.norm1, self.norm2 = (RMSNorm(builder / name, spec.width, _EPS) for name in ("norm1", "norm2"))
        self.attn = TowerAttention(spec, builder / "attn", attend=attend_in_windows if windowed else attend_within)
        self.mlp = Dense(DenseSpec(spec.inner, bias=True), builder / "mlp", spec.width)

    def __call__(self, x: Tensor, rotation: Rotation, lengths: list[int]) -> None:
        x += self.mlp(self.norm2.after_adding(x, self.attn(self.norm1(x), rotation, lengths), 1))


class _Tower(Tower):
    def __init__(self, spec: Qwen25TowerSpec, levels: PixelNormalization, builder: WeightBuilder) -> None:
        super().__init__(spec, levels, builder, patch_bias=False)
        self._window, self._square = spec.window, spec.width * spec.shape.merge**2
        self.blocks = [
            _Block(spec, builder / "blocks" / number, number not in spec.full_attention)
            for number in range(spec.layers)
        ]
        self.ln_q = RMSNorm(builder / "merger.ln_q", spec.width, _EPS)
        self.fc1 = Linear(builder / "merger.mlp", {"0": self._square}, self._square)
        self.fc2 = Linear(builder / "merger.mlp", {"2": spec.output}, self._square)

    def encode(self, x: Tensor, grids: list[Grid]) -> Tensor:
        area, windows = self._shape.merge**2, self._windows(grids)
        order = torch.from_numpy(np.concatenate(windows))
        x.copy_(x.view(-1, self._square).index_select(0, order.to(x.device)).view_as(x))
        rotation = self.rotary(self.places(grids).unflatten(1, (-1, area))[:, order].flatten(1).to(x.device))
        in_windows, in_views = [len(each) * area for each in windows], [rows * columns for rows, columns in grids]
        for block in self.blocks:
            block(x, rotation, in_windows if block.windowed else in_views)
        merged = self.fc2(F.gelu(self.fc1(self.ln_q(x).view(-1, self._square))))
        return merged.index_select(0, order.argsort().to(x.device))

    def _windows(self, grids: list[Grid]) -> list[NDArray[np.int64]]:
        """The tokens of each window. Those at a view's edges are smaller, so a view's are sorted by size."""
        side, merge, first, windows = self._window, self._shape.merge, 0, []
        for rows, columns in ((rows // merge, columns // merge) for rows, columns in grids):
            tokens = np.arange(first, first + rows * columns).reshape(rows, columns)
            corners = ((top, left) for top in range(0, rows, side) for left in range(0, columns, side))
            windows += sorted((tokens[top : top + side, left : left + side].ravel() for top, left in corners), key=len)
            first += tokens.size
        return windows
