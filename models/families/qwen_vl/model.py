"""The families' stages, read from their configs."""

import dataclasses
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from polystage.models.checkpoint.files import CheckpointFiles
from polystage.models.checkpoint.quantization import read_quantization
from polystage.models.checkpoint.source import Source
from polystage.models.config import Config
from polystage.models.decoder import DecoderSpec
from polystage.models.families import qwen, qwen3_5
from polystage.models.families.qwen3_5 import nested
from polystage.models.families.qwen_vl.image_processing import read_qwen2_5_vision, read_qwen3_vision
from polystage.models.families.qwen_vl.qwen2_5_tower import read_qwen2_5_tower
from polystage.models.families.qwen_vl.qwen3_tower import read_qwen3_tower
from polystage.models.model import Model
from polystage.models.stage import DecoderStage
from polystage.models.vision_tower import TOWER_TENSORS, with_tower

_QWEN3: dict[str, Any] = {"context": 128_000, "theta": 500_000, "axes": 3, "interleaved_axes": True}


def qwen2_5_vl(source: Source, config: Config) -> Model:
    # The published ones have the decoder's keys at the top, and transformers 4 saved them in both places.
    text = config.section("text_config") if "text_config" in config else config
    config.get("sliding_window")
    spec = qwen.qwen2(text, theta=1_000_000, eps=1e-5, axes=3)
    spec = dataclasses.replace(spec, tied=config.flag("tie_word_embeddings") or spec.tied)
    if text is not config:
        text.refuse_unread()
    eyes = config.section("vision_config")
    positions_per_second = eyes.number("tokens_per_second", 4)
    tower = read_qwen2_5_tower(eyes, spec.hidden_size)
    vision = read_qwen2_5_vision(source, config, tower.shape, positions_per_second)
    return with_tower(source, config, config.dtype, spec, tower, vision)


def qwen3_vl(source: Source, config: Config) -> Model:
    return _deepstack(source, config, nested(partial(qwen.qwen3, **_QWEN3))(config))


def qwen3_vl_moe(source: Source, config: Config) -> Model:
    def read(text: Config) -> DecoderSpec:
        text.expect("norm_topk_prob", True)
        return qwen.qwen3_moe(text, normalize=True, **_QWEN3)

    return _deepstack(source, config, nested(read)(config))


def qwen3_5_dense(source: Source, config: Config) -> Model:
    return _qwen3_5(source, config, qwen3_5.dense)


def qwen3_5_moe(source: Source, config: Config) -> Model:
    return _qwen3_5(source, config, qwen3_5.moe)


def _deepstack(source: Source, config: Config, spec: DecoderSpec) -> Model:
    tower = read_qwen3_tower(config.section("vision_config"), spec.hidden_size, deepstack=True)
    spec = dataclasses.replace(spec, deepstack=len(tower.deepstack))
    vision = read_qwen3_vision(source, config, tower.shape, 151_655)
    return with_tower(source, config, config.dtype, spec, tower, vision)


def _qwen3_5(source: Source, config: Config, read: Callable[..., DecoderSpec]) -> Model:
    """Many of its checkpoints have had the tower cut out, with or without its config. They are served as text."""
    names = CheckpointFiles(source).names()
    if "vision_config" not in config or (names and not any(re.match(TOWER_TENSORS, name) for name in names)):
        spec, quantization = nested(read)(config), read_quantization(config)
        return Model.of(source, DecoderStage("language", source, config.dtype, quantization, spec))
    spec = nested(partial(read, axes=3))(config)
    tower = read_qwen3_tower(config.section("vision_config"), spec.hidden_size, deepstack=False)
    vision = read_qwen3_vision(source, config, tower.shape, 248_056)
    return with_tower(source, config, config.dtype, spec, tower, vision)
