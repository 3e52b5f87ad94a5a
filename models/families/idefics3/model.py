"""The family's stages, read from its config."""

import dataclasses

from polystage.models.checkpoint.quantization import read_quantization
from polystage.models.checkpoint.source import Source
from polystage.models.config import Config
from polystage.models.families.idefics3.image_processing import read_vision
from polystage.models.families.idefics3.vision_tower import TowerStage, read_tower
from polystage.models.families.llama import llama
from polystage.models.model import Model
from polystage.models.stage import DecoderStage
from polystage.models.vision import STAGE

_TOWER = r"model\.(vision_model|connector)\."


def idefics3(source: Source, config: Config) -> Model:
    quantization, text = read_quantization(config), config.section("text_config")
    text.choice("model_type", "llama")
    spec = dataclasses.replace(llama(text), prefix="model.text_model", tied=config.flag("tie_word_embeddings"))
    text.refuse_unread()
    tower = read_tower(config, spec.hidden_size)
    vision = read_vision(source, config, tower.tile, tower.token_rows)
    return Model.of(
        source,
        TowerStage(STAGE, source, config.dtype, quantization, tower, vision.levels, tensors=_TOWER),
        DecoderStage("language", source, config.dtype, quantization, spec, tensors=f"(?!{_TOWER})"),
        vision=vision,
    )
