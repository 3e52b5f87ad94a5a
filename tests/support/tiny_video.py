"""Tiny Helios checkpoints in the published layout, and diffusers' pipeline as the reference for them."""

import functools
import io
import queue
from concurrent.futures import ThreadPoolExecutor

import av
import diffusers
import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

from polystage.actors.protocol import wire
from polystage.engine.diffusion_engine import DiffusionEngine, follow_denoise_steps
from polystage.engine.request import JobProgress, StageJob
from polystage.models.families.helios.sampling import chunk_generator
from polystage.models.registry import open_model
from polystage.models.weight_builder import ModelContext
from polystage.platforms.collectives import Mesh
from tests.support.engines import CPU, kernels_of
from tests.support.thread_ranks import thread_groups

WORDS = ["<pad>", "</s>", "<unk>", "a", "red", "blue", "train", "boat", "crosses", "the", "bridge", "lake", "blurry"]
PROMPT = "a red train crosses the bridge"
# With the VAE any narrower, its norms are over so few channels that rounding can flip a sign.
TINY = {"layers": 2, "heads": 3, "head_size": 12, "ffn": 40, "text": 32, "vae": 8, "widening": (1, 1, 1, 1)}


def write_helios(folder, variant="distilled", gamma=0.33333, **sizes):
    """Diffusers cannot draw its noise at the published gamma of 1/3."""
    size = TINY | sizes
    torch.manual_seed(0)
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    text = UMT5Config(vocab_size=32, d_model=size["text"], d_kv=8, d_ff=2 * size["text"], num_layers=2, num_heads=4)
    side = size["head_size"] // 6 * 2
    parts = {
        "tokenizer": PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>"),
        "text_encoder": UMT5EncoderModel(text),
        "vae": diffusers.AutoencoderKLWan(base_dim=size["vae"], dim_mult=list(size["widening"]), num_res_blocks=1),
        "transformer": diffusers.HeliosTransformer3DModel(
            num_attention_heads=size["heads"],
            attention_head_dim=size["head_size"],
            num_layers=size["layers"],
            ffn_dim=size["ffn"],
            text_dim=size["text"],
            freq_dim=32,
            rope_dim=(size["head_size"] - 2 * side, side, side),
        ),
    }
    with torch.no_grad():  # norms begin as ones and zeros, which would hide a mix-up
        for part in ("text_encoder", "vae", "transformer"):
            for name, parameter in parts[part].named_parameters():
                parameter += 0.1 * torch.randn_like(parameter) * ("norm" in name)
    shifting = {"use_dynamic_shifting": True, "gamma": gamma}
    if variant == "base":
        scheduler = diffusers.HeliosScheduler(stages=1, stage_range=[0, 1], **shifting)
        pipeline = diffusers.HeliosPipeline(scheduler=scheduler, **parts)
    else:
        distilled = variant == "distilled"
        scheduler = (diffusers.HeliosDMDScheduler if distilled else diffusers.HeliosScheduler)(**shifting)
        flags = {"is_distilled": distilled, "is_cfg_zero_star": not distilled}
        pipeline = diffusers.HeliosPyramidPipeline(scheduler=scheduler, **flags, **parts)
    pipeline.save_pretrained(folder, max_shard_size="100KB" if not sizes else "2GB")
    return folder


@functools.cache
def pipeline_of(folder):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def reference_frames(folder, params, prompt=PROMPT, **inputs):
    """Diffusers' frames for the whole canvas, from the noise that this shot has."""
    pipeline, generator, chunks = pipeline_of(folder), chunk_generator(params.seed, -1), iter(range(1000))
    prepare, recipe = type(pipeline).prepare_latents, params.recipe

    def reseeded(*arguments, **keywords):
        generator.set_state(chunk_generator(params.seed, next(chunks)).get_state())
        return prepare(pipeline, *arguments, **keywords)

    pipeline.prepare_latents = reseeded
    if len(recipe.steps) == 1:
        inputs |= {"num_inference_steps": recipe.steps[0]}
    else:
        inputs |= {"pyramid_num_inference_steps_list": list(recipe.steps)}
        inputs |= {"is_amplify_first_chunk": recipe.amplify_first_chunk}
    width, height = open_model(str(folder)).video_pipeline.canvas(params.width, params.height)
    inputs |= {"width": width, "height": height, "guidance_scale": recipe.guidance, "generator": generator}
    # It drops up to three frames from the end of its last chunk.
    frames = pipeline(prompt, num_frames=params.frames + 3, **inputs).frames[0][: params.frames]
    return torch.from_numpy(frames * 255).round().to(torch.uint8)


def moving(count, width=64, height=64):
    """Frames of coloured waves."""
    time, y, x, colour = np.ogrid[:count, :height, :width, :3]
    return (127 + 120 * np.sin(x / (9 + colour) + y / (13 - 2 * colour) + time / 5 + 2 * colour)).astype(np.uint8)


def pictures(frames):
    return [Image.fromarray(each) for each in frames]


def played(data):
    """The frames of an MP4 file."""
    with av.open(io.BytesIO(data)) as file:
        return torch.from_numpy(np.stack([each.to_ndarray(format="rgb24") for each in file.decode(video=0)]))


def loaded(stage, back_end="cpu", mesh=None, weights="expanded", tile=0):
    model, builder = stage.build(ModelContext(CPU, torch.float32, kernels_of(back_end), mesh or Mesh(), weights, tile))
    builder.load()
    return model


@torch.inference_mode()
def run_job(stage, inputs, **how):
    return wire.decode(wire.encode(loaded(stage, **how)([wire.decode(wire.encode(inputs))])[0]))


def denoised(stage, inputs, tensor=1, sequence=1, **how):
    """A chunk, from ranks that are threads."""
    across, along = [thread_groups(tensor) for _ in range(sequence)], [thread_groups(sequence) for _ in range(tensor)]
    meshes = [Mesh(across[s][t], sequence=along[t][s]) for s in range(sequence) for t in range(tensor)]
    first, *others = (loaded(stage, mesh=mesh, **how) for mesh in meshes)
    inboxes = [queue.SimpleQueue() for _ in others]

    def tell(message):
        for inbox in inboxes:
            inbox.put(message)

    engine = DiffusionEngine(first, stage.denoise, lambda step: tell(wire.encode(step.inputs)))
    engine.add(StageJob("chunk", wire.decode(wire.encode(inputs))))
    with ThreadPoolExecutor(len(meshes)) as pool:
        followers = pool.map(follow_denoise_steps, others, (map(wire.decode, iter(each.get, b"")) for each in inboxes))
        try:
            while isinstance(result := engine.step(), JobProgress):
                pass
        finally:
            tell(b"")
        list(followers)
    return result[1]


def opening(video_pipeline, params, prompts=(PROMPT, ""), reference=None, **how):
    tokens = video_pipeline.tokenizer()
    rows = [
        run_job(video_pipeline.text, tokens(each)[0], **how) for each in prompts[: 1 + (params.recipe.guidance > 1)]
    ]
    runs = [] if reference is None else video_pipeline.reference_runs(len(reference))
    return video_pipeline.initial_state(
        params,
        rows,
        [run_job(video_pipeline.encoder, video_pipeline.encoder_inputs(reference[run]), **how) for run in runs],
    )


def our_frames(folder, params, prompts=(PROMPT, ""), reference=None, **how):
    """The stages, one after another in this process."""
    video_pipeline = open_model(str(folder)).video_pipeline
    state, frames = opening(video_pipeline, params, prompts, reference, **how), []
    for chunk in range(video_pipeline.chunks(params)):
        latents = denoised(video_pipeline.denoiser, video_pipeline.denoiser_inputs(params, state, chunk), **how)
        frames.append(run_job(video_pipeline.decoder, video_pipeline.decoder_inputs(params, latents, chunk), **how))
        state = video_pipeline.next_state(state, latents)
    return torch.cat(frames)
