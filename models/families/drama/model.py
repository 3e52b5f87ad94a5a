"""The family's stages."""

from polystage.models.checkpoint.source import Source
from polystage.models.config import Config
from polystage.models.families.drama.backbone import read_stage
from polystage.models.families.drama.codec import codec_stage
from polystage.models.families.drama.codec_encoder import reference_stage
from polystage.models.families.drama.processor import DramaProcessor
from polystage.models.model import Model
from polystage.models.speech import Speech, TextTokenizer


def drama(source: Source, config: Config) -> Model:
    config.choice("speech_template_version", "reference-bracket-v1")
    reference, codec = reference_stage(source), codec_stage(source)
    language = read_stage(source, config, list(codec.spec.codebooks.values()))
    speech = Speech(reference, codec, lambda: DramaProcessor(TextTokenizer(source), language.rows))
    return Model.of(source, reference, language, codec, task="speech", speech=speech)
