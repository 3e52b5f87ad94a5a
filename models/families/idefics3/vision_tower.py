"""The vision tower: a SigLIP encoder, and a pixel-shuffle connector to the decoder's embeddings."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from polystage.models.config import Config
from polystage.models.layers.encoder import LayerNorm, Linear, attend_within
from polystage.models.stage import BatchModel, BatchStage, FrameLimits
from polystage.models.vision import PixelNormalization, Pixels
from polystage.models.weight_builder import WeightBuilder


@dataclass(frozen=True)
class TowerSpec:
    tile: int  # pixels each way
    patch: int
    merge: int  # a token stands for this many patches each way
    layers: int
    width: int
    heads: int
    inner: int
    eps: float
    output: int

    @property
    def patches(self) -> int:
        return (self.tile // self.patch) ** 2

    @property
    def token_rows(self) -> int:
        return self.tile // self.patch // self.merge


def read_tower(whole: Config, output: int) -> TowerSpec:
    config = whole.section("vision_config")
    config.choice("hidden_act", "gelu_pytorch_tanh")
    config.expect("num_channels", 3)
    spec = TowerSpec(
        tile=config.count("image_size", 224),
        patch=config.count("patch_size", 32),
        merge=whole.count("scale_factor", 2),
        layers=config.count("num_hidden_layers", 12),
        width=config.count("hidden_size", 1152),
        heads=config.count("num_attention_heads", 16),
        inner=config.count("intermediate_size", 3072),
        eps=config.number("layer_norm_eps", 1e-6),
        output=output,
    )
    if spec.tile % (spec.patch * spec.merge):
        raise config.refuse(
            "image_size", f"must be a multiple of patch_size times scale_factor, {spec.patch * spec.merge}"
        )
    if spec.width % spec.heads:
        raise config.refuse("hidden_size", f"must be a multiple of num_attention_heads, {spec.heads}")
    config.refuse_unread()
    return spec


class _Layer:
    def __init__(self, spec: TowerSpec, builder: WeightBuilder) -> None:
        self._spec, width = spec, spec.width
        self.layer_norm1, self.layer_norm2 = (LayerNorm(builder / f"layer_norm{n}", width, spec.eps) for n in (1, 2))
        self.qkv_proj = Linear(builder / "self_attn", dict.fromkeys(("q_proj", "k_proj", "v_proj"), width), width)
        self.out_proj = Linear(builder / "self_attn", {"out_proj": width}, width)
        self.fc1 = Linear(builder / "mlp", {"fc1": spec.inner}, width)
        self.fc2 = Linear(builder / "mlp", {"fc2": width}, spec.inner)

    def __call__(self, x: Tensor, lengths: list[int]) -> None:
        q, k, v = self.qkv_proj(self.layer_norm1(x)).view(len(x), 3 * self._spec.heads, -1).chunk(3, 1)
        x += self.out_proj(attend_within(q, k, v, lengths))
        x += self.fc2(F.gelu(self.fc1(self.layer_norm2(x)), approximate="tanh"))


class Tower:
    def __init__(self, spec: TowerSpec, levels: PixelNormalization, builder: WeightBuilder) -> None:
        self._spec, self._levels, self._ctx = spec, levels, builder.ctx
        body, width = builder / "vision_model", spec.width
        self.patch_embedding = Linear(body / "embeddings", {"patch_embedding": width}, 3, spec.patch, spec.patch)
        self.position_embedding = body.tensor("embeddings.position_embedding.weight", spec.patches, width)
        self.layers = [_Layer(spec, body / "encoder.layers" / number) for number in range(spec.layers)]
        self.post_layernorm = LayerNorm(body / "post_layernorm", width, spec.eps)
        connector = builder / "connector.modality_projection"
        self.proj = Linear(connector, {"proj": spec.output}, width * spec.merge**2, bias=False)

    def __call__(self, tiles: list[Pixels]) -> list[Tensor]:
        spec, count = self._spec, len(tiles)
        side, rows = spec.tile // spec.patch, spec.token_rows
        values = self._levels(np.concatenate(tiles), self._ctx).view(count, side, spec.patch, side, spec.patch, 3)
        x = self.patch_embedding(values.permute(0, 1, 3, 5, 2, 4).reshape(count * spec.patches, -1))
        x.view(count, spec.patches, -1).add_(self.position_embedding)
        for layer in self.layers:
            layer(x, [spec.patches] * count)
        squares = self.post_layernorm(x).view(count * rows, spec.merge, rows, -1).transpose(1, 2)
        return list(torch.chunk(self.proj(squares.reshape(count * rows**2, -1)), count))


@dataclass(eq=False)
class TowerStage(BatchStage):
    spec: TowerSpec
    levels: PixelNormalization

    def assemble(self, builder: WeightBuilder) -> BatchModel:
        return Tower(self.spec, self.levels, builder / "model")

    def size(self, inputs: Pixels) -> int:
        return self.spec.patches

    def dummy_inputs(self, largest: FrameLimits | None) -> Pixels:
        return np.zeros((1, self.spec.tile, self.spec.tile, 3), np.uint8)
