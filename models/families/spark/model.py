"""The family's stages. Each has a folder of its own, and the root has no config.json."""

from polystage.models.checkpoint.quantization import read_quantization
from polystage.models.checkpoint.source import Source
from polystage.models.config import Config
from polystage.models.families.qwen import qwen2
from polystage.models.families.spark.codec import codec_stage
from polystage.models.families.spark.codec_encoder import reference_stage
from polystage.models.families.spark.processor import SparkProcessor
from polystage.models.model import Model
from polystage.models.speech import Speech, TextTokenizer
from polystage.models.stage import DecoderStage

_FOLDER = "LLM"


def spark(source: Source) -> Model | None:
    """None if these are not its folders."""
    values = (inner := source.within(_FOLDER)).json("config.json")
    if values is None:
        return None
    config = Config(values, file=f"{_FOLDER}/config.json")
    config.choice("model_type", "qwen2")
    quantization, spec, end = read_quantization(config), qwen2(config), config.count("eos_token_id", least=0)
    config.refuse_unread()
    # In float16 its logits overflow, and it says "!" for ever.
    language = DecoderStage("language", inner, config.dtype, quantization, spec, dtypes=("bfloat16", "float32"))
    reference, codec = reference_stage(source), codec_stage(source)
    speech = Speech(reference, codec, lambda: SparkProcessor(TextTokenizer(inner), codec.spec, end))
    return Model.of(source, reference, language, codec, task="speech", speech=speech)
