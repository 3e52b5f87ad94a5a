"""Recognising a model's family from its config."""

from collections.abc import Callable
from dataclasses import dataclass

from polystage.models.checkpoint.quantization import read_quantization
from polystage.models.checkpoint.source import Source
from polystage.models.config import Config
from polystage.models.decoder import DecoderSpec
from polystage.models.families import ernie, granite, llama, qwen
from polystage.models.stage import TokenStage
from polystage.platforms.errors import PolystageError

FAMILIES: dict[str, Callable[[Config], DecoderSpec]] = {
    "ernie4_5": ernie.ernie,
    "ernie4_5_moe": ernie.ernie_moe,
    "granitemoe": granite.granite_moe,
    "llama": llama.llama,
    "mistral": llama.mistral,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
}


@dataclass(frozen=True)
class Model:
    source: Source
    stages: dict[str, TokenStage]


def open_model(name: str, revision: str | None = None) -> Model:
    """Read a model's configs. Its weights are not touched."""
    source = Source.open(name, revision)
    values = source.json("config.json")
    if values is None:
        raise PolystageError(f"{name} has no config.json. Give a model in the Hugging Face layout.")
    config = Config(values)
    family, classes = str(config.get("model_type")), config.items("architectures", str)
    if family not in FAMILIES or not all(each.endswith("ForCausalLM") for each in classes):
        raise PolystageError(
            f"The architecture {', '.join(classes) or 'of this model'} (model_type {family}) is not supported. "
            f"Use a causal language model of one of these types: {', '.join(FAMILIES)}."
        )
    quantization = read_quantization(config)
    spec = FAMILIES[family](config)
    config.refuse_unread()
    return Model(source, {"language": TokenStage("language", source, spec, config.dtype, quantization)})
