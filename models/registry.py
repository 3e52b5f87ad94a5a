"""The model registry: from a config's ``model_type`` to its family."""

from collections.abc import Callable
from dataclasses import replace

from polystage.models.checkpoint.modelslim import described_quantization
from polystage.models.checkpoint.quantization import read_quantization
from polystage.models.checkpoint.source import Source
from polystage.models.config import Config
from polystage.models.config_overrides import refuse_unknown_keys
from polystage.models.decoder import DecoderSpec
from polystage.models.drafters.draft_model import DraftModel
from polystage.models.drafters.eagle3 import is_eagle3, open_eagle3
from polystage.models.drafters.mtp import open_mtp
from polystage.models.drafters.spec import DrafterOrigin
from polystage.models.families import (
    deepseek,
    ernie,
    gemma,
    glm4_moe,
    gpt_oss,
    granite,
    llama,
    minimax,
    mixtral,
    qwen,
    qwen3_5,
    qwen3_next,
)
from polystage.models.families.deepseek_v4.model import deepseek_v4
from polystage.models.families.drama.model import drama
from polystage.models.families.glm4v.model import glm4v, glm4v_moe
from polystage.models.families.helios.model import helios
from polystage.models.families.idefics3.model import idefics3
from polystage.models.families.qwen_vl import model as qwen_vl
from polystage.models.families.spark.model import spark
from polystage.models.families.transformers_backend.architecture import Architecture
from polystage.models.families.transformers_backend.stage import transformers_backend
from polystage.models.model import Model
from polystage.models.stage import DecoderStage, TokenStage
from polystage.platforms.errors import PolystageError

Family = Callable[[Source, Config], Model]
_GENERATIVE = ("ForCausalLM", "ForConditionalGeneration", "OmniModel", "LMHeadModel")
_NOT_FLOAT16 = ("bfloat16", "float32")  # for models whose residual stream overflows it


def _text(read: Callable[[Config], DecoderSpec], dtypes: tuple[str, ...] = DecoderStage.dtypes) -> Family:
    """A family whose one stage is a decoder."""

    def family(source: Source, config: Config) -> Model:
        stage = DecoderStage("language", source, config.dtype, read_quantization(config), read(config), dtypes=dtypes)
        return Model.of(source, stage)

    return family


FAMILIES: dict[str, Family] = {
    "deepseek_v3": _text(deepseek.deepseek_v3, _NOT_FLOAT16),
    "deepseek_v32": _text(deepseek.deepseek_v32, _NOT_FLOAT16),
    "deepseek_v4": deepseek_v4,
    "ernie4_5": _text(ernie.ernie),
    "ernie4_5_moe": _text(ernie.ernie_moe),
    "fish_omni": drama,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma3_text": gemma.gemma3_text,
    "glm4_moe": _text(glm4_moe.glm4_moe),
    "glm4v": glm4v,
    "glm4v_moe": glm4v_moe,
    "glm_moe_dsa": _text(deepseek.glm_moe_dsa),
    "gpt_oss": _text(gpt_oss.gpt_oss, _NOT_FLOAT16),
    "granitemoe": _text(granite.granite_moe),
    "idefics3": idefics3,
    "kimi_k2": _text(deepseek.deepseek_v3),
    "llama": _text(llama.llama),
    "minimax_m2": _text(minimax.minimax_m2),
    "mistral": _text(llama.mistral),
    "mixtral": _text(mixtral.mixtral),
    "qwen2": _text(qwen.qwen2),
    "qwen2_5_vl": qwen_vl.qwen2_5_vl,
    "qwen3": _text(qwen.qwen3),
    "qwen3_5": qwen_vl.qwen3_5_dense,
    "qwen3_5_moe": qwen_vl.qwen3_5_moe,
    "qwen3_5_moe_text": _text(qwen3_5.moe),
    "qwen3_5_text": _text(qwen3_5.dense),
    "qwen3_moe": _text(qwen.qwen3_moe),
    "qwen3_next": _text(qwen3_next.qwen3_next),
    "qwen3_vl": qwen_vl.qwen3_vl,
    "qwen3_vl_moe": qwen_vl.qwen3_vl_moe,
}


def open_model(
    name: str,
    revision: str | None = None,
    trusted: bool = False,
    overrides: str = "",
    drafter: DrafterOrigin | None = None,
) -> Model:
    """Read a model's configs. Its weights are not touched. ``overrides`` are as ``Source.overrides``.

    The ``drafter``'s method may be auto, where its config.json is to tell.
    """
    model = _open(replace(Source.open(name, revision, trusted), overrides=overrides), name)
    if drafter:
        if model.task != "text":
            raise PolystageError(f"{name} gives {model.task}, which nothing can draft. Leave out --speculative-config.")
        _add_drafter(model.language, *drafter)
    return model


def _add_drafter(stage: TokenStage, method: str, name: str | None, revision: str | None) -> None:
    source = Source.open(name, revision, stage.source.trusted) if name else None
    if method == "mtp":
        stage.drafter = open_mtp(stage, source)
        return
    assert name and source
    config = Config(source.json("config.json") or {}, file=f"The config.json of {name}")
    if method == "eagle3" or (method == "auto" and is_eagle3(config)):
        stage.drafter = head = open_eagle3(stage, source, config)
        assert isinstance(stage, DecoderStage)
        stage.spec = replace(stage.spec, aux_layers=head.aux_layers)
        return
    if is_eagle3(config):
        raise PolystageError(f"{name} is an EAGLE-3 head. Give --speculative-config the method eagle3.")
    draft = _open(source, name)
    if draft.task != "text":
        raise PolystageError(f"{name} gives {draft.task}. Give --speculative-config a text model.")
    stage.drafter = DraftModel(draft.language)


def _open(source: Source, name: str) -> Model:
    values, overrides = source.json("config.json"), source.overrides
    if values is None and overrides:
        raise PolystageError(f"{name} has no config.json to override. Leave out --hf-overrides and --rope-scaling.")
    if values is None and (model := spark(source) or helios(source)):
        return model
    if values is None:
        raise PolystageError(f"{name} has no config.json. Give a model in the Hugging Face layout.")
    config = Config(values | described_quantization(source))
    family, classes = str(config.get("model_type")), config.items("architectures", str)
    if not all(each.endswith(_GENERATIVE) for each in classes):
        raise Architecture(source, FAMILIES).refuse("it does not generate text")
    if family in FAMILIES:
        model = FAMILIES[family](source, config)
        config.refuse_unread()
    else:
        model = transformers_backend(architecture := Architecture(source, FAMILIES), config)
        config.asked |= architecture.config_keys
    if overrides:
        refuse_unknown_keys(replace(source, overrides="").json("config.json") or {}, values, config.asked)
    return model
