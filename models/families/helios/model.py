"""The family's stages, from a folder in diffusers' layout."""

from polystage.models.checkpoint.quantization import read_quantization
from polystage.models.checkpoint.source import Source
from polystage.models.config import Config
from polystage.models.families.helios.denoiser import DenoiserStage
from polystage.models.families.helios.geometry import CHUNK_FRAMES, GRID, PROMPT_TOKENS
from polystage.models.families.helios.pipeline import HeliosVideoPipeline
from polystage.models.families.helios.sampling import DiffusionSampler
from polystage.models.families.helios.text_encoder import TextEncoderStage
from polystage.models.families.helios.transformer import read_transformer
from polystage.models.families.helios.vae import VaeDecoderStage, VaeEncoderStage, read_autoencoder
from polystage.models.model import Model
from polystage.models.video import DenoiseParams
from polystage.platforms.errors import PolystageError

_WIDE_RANGE = ("bfloat16", "float32")  # T5 overflows in float16, and the denoiser is not known to survive it


def helios(source: Source) -> Model | None:
    """None if this is not a diffusers pipeline."""
    if (values := source.json("model_index.json")) is None:
        return None
    index = Config(values, file="model_index.json")
    pyramid = index.choice("_class_name", "HeliosPipeline", "HeliosPyramidPipeline") == "HeliosPyramidPipeline"
    words, vae, body = (_config(source, f"{each}/config.json") for each in ("text_encoder", "vae", "transformer"))
    sampler = DiffusionSampler.read(_config(source, "scheduler/scheduler_config.json"), index, pyramid)
    spec, latents = read_transformer(body), read_autoencoder(vae)
    words.choice("model_type", "umt5")
    words.expect("transformers_weights", "model.safetensors")
    if words.count("d_model") != spec.text_width:
        raise words.refuse("d_model", f"the transformer's text_dim is {spec.text_width}")
    if len(latents.mean) != spec.channels:
        raise vae.refuse("z_dim", f"the transformer's in_channels is {spec.channels}")

    text = TextEncoderStage(
        "text", source.within("text_encoder"), words.dtype, read_quantization(words), words.values, dtypes=_WIDE_RANGE
    )
    quantization = read_quantization(body)
    denoiser = DenoiserStage(
        "denoiser", source.within("transformer"), body.dtype, quantization, spec, sampler, dtypes=_WIDE_RANGE
    )
    common = (source.within("vae"), vae.dtype, None, vae.values, latents, sampler.levels)
    encoder = VaeEncoderStage("encoder", *common, tensors=r"encoder\.|quant_conv\.")
    decoder = VaeDecoderStage("decoder", *common, tensors=r"decoder\.|post_quant_conv\.")
    steps = 2 if sampler.distilled else 20 if pyramid else 50
    video_pipeline = HeliosVideoPipeline(
        text,
        encoder,
        denoiser,
        decoder,
        recipe=DenoiseParams((steps,) * sampler.levels, 1.0 if sampler.distilled else 5.0, sampler.distilled),
        distilled=sampler.distilled,
        grid=GRID << sampler.levels - 1,
        trained=(640, 384),
        fps=24,
        chunk_frames=CHUNK_FRAMES,
        prompt_tokens=PROMPT_TOKENS,
        source=source,
        latents=latents,
    )
    return Model.of(source, text, encoder, denoiser, decoder, task="video", video_pipeline=video_pipeline)


def _config(source: Source, name: str) -> Config:
    values = source.json(name)
    if values is None:
        raise PolystageError(f"{source.name} lacks {name}. Add it from the model's source.")
    return Config(values, file=name)
