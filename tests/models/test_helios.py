"""Helios against diffusers' pipelines, and split against whole."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from polystage.engine.diffusion_engine import DiffusionEngine
from polystage.engine.request import JobProgress, Output, StageJob
from polystage.models.families.helios.sampling import patch_noise
from polystage.models.families.helios.vae import _in_tiles
from polystage.models.registry import open_model
from polystage.models.video import DenoiseParams, VideoParams
from polystage.platforms.errors import PolystageError
from tests.support.thread_ranks import assert_near
from tests.support.tiny_video import (
    PROMPT,
    denoised,
    loaded,
    moving,
    opening,
    our_frames,
    pictures,
    pipeline_of,
    reference_frames,
    run_job,
)

# Base has an odd number of patches each way. Diffusers fails on Mid at 64 by 64.
SHOTS = {
    "base": VideoParams(80, 48, 40, 1, DenoiseParams((3,), 5)),
    "mid": VideoParams(192, 128, 35, 2, DenoiseParams((4, 2, 1), 3)),
    "distilled": VideoParams(128, 64, 100, 3, DenoiseParams((2, 2, 2), 1, amplify_first_chunk=True)),
}


def assert_same_frames(ours, theirs):
    apart = (ours.int() - theirs.int()).abs()
    assert ours.shape == theirs.shape and theirs.float().std() > 10
    assert apart.max() <= 1 and apart.float().mean() < 0.01


@pytest.mark.parametrize("mode", ["text", "image", "video"])
@pytest.mark.parametrize("variant", SHOTS)
def test_frames_match_diffusers(tiny, variant, mode):
    folder, params = tiny("helios", variant=variant), SHOTS[variant]
    count = {"text": 0, "image": 1, "video": 101 if variant == "base" else 36}[mode]
    reference = moving(count, params.width, params.height) if count else None
    given = {"image": pictures(reference)[0]} if count == 1 else {"video": pictures(reference)} if count else {}
    theirs = reference_frames(folder, params, negative_prompt="blurry", **given)
    assert_same_frames(our_frames(folder, params, (PROMPT, "blurry"), reference), theirs)


def test_any_size_is_the_middle_of_the_canvas_and_a_long_prompt_is_cut_as_diffusers_cuts_it(tiny):
    folder, params = tiny("helios"), VideoParams(70, 30, 6, 0, DenoiseParams((1, 1, 1), 1))
    prompt = "a &amp;amp; blue \n boat " * 200
    theirs = reference_frames(folder, params, prompt)[:, 17:47, 29:99]
    assert_same_frames(our_frames(folder, params, [prompt], back_end="reference"), theirs)
    assert open_model(str(folder)).video_pipeline.tokenizer()(prompt)[1] == 801 - 512


@pytest.fixture(scope="module")
def chunk(tiny):
    """The denoiser, a job whose token counts divide by nothing much, and its result on one rank."""
    video_pipeline, params = (
        open_model(str(tiny("helios"))).video_pipeline,
        VideoParams(64, 64, 33, 5, DenoiseParams((2, 1, 1), 2)),
    )
    job = video_pipeline.denoiser_inputs(params, opening(video_pipeline, params, reference=moving(33)), 0)
    return video_pipeline.denoiser, job, denoised(video_pipeline.denoiser, job)


@pytest.mark.parametrize(("tensor", "sequence"), [(2, 1), (3, 1), (1, 2), (1, 5), (2, 2), (1, 11)])
def test_ranks_match_one_rank(chunk, tensor, sequence):
    stage, job, whole = chunk
    assert_near(denoised(stage, job, tensor, sequence, back_end="reference"), whole)


def test_int8_stays_close_in_the_denoiser_and_the_text_encoder(tiny, chunk):
    stage, job, whole = chunk
    folder, tokens = tiny("helios"), [3, 4, 6, 1]
    rows = run_job(open_model(str(folder)).video_pipeline.text, tokens, weights="int8")
    theirs = pipeline_of(folder).text_encoder(torch.tensor([tokens])).last_hidden_state[0].detach()
    for rounded, exact in (denoised(stage, job, 2, weights="int8"), whole), (rows, theirs):
        assert 1e-5 < (rounded - exact).norm() / exact.norm() < 0.1


def test_the_pyramids_noise_has_its_covariance_at_the_published_gamma():
    noise = patch_noise(torch.Size([16, 9, 64, 64]), 1 / 3, torch.Generator().manual_seed(0))
    values = noise.view(-1, 2, 32, 2).permute(1, 3, 0, 2).flatten(2).flatten(0, 1)
    torch.testing.assert_close(values.cov(), torch.eye(4) * 4 / 3 - 1 / 3, atol=0.015, rtol=0)
    assert values.sum(0).abs().max() < 1e-4


@pytest.mark.parametrize(("height", "width"), [(40, 56), (8, 200), (33, 32), (128, 128)])
def test_tiles_join_exactly_where_the_work_is_local_and_are_never_too_large(height, width):
    x, areas = torch.randn(2, 1, height, width), []

    def enlarge(part):
        areas.append(part[0].numel())
        return part.repeat_interleave(8, -1).repeat_interleave(8, -2)

    tiled = _in_tiles(enlarge, x, 1, 8, 32)
    assert len(areas) > 1 and max(areas) <= 32 * 32
    torch.testing.assert_close(tiled, enlarge(x))


@torch.inference_mode()
def test_tiles_stray_no_further_from_the_whole_than_diffusers_own(tiny):
    video_pipeline, params = (
        open_model(str(tiny("helios"))).video_pipeline,
        VideoParams(448, 320, 1, 0, DenoiseParams((1, 1, 1), 1)),
    )
    latents, frames = torch.randn(16, 1, 40, 56, generator=torch.Generator().manual_seed(0)), moving(1, 448, 320)
    vae, pixels = pipeline_of(tiny("helios")).vae, torch.from_numpy(frames).permute(3, 0, 1, 2) / 127.5 - 1
    decoded = vae.tiled_decode((latents * video_pipeline.latents.deviation + video_pipeline.latents.mean)[None]).sample[
        0
    ]
    for stage, job, theirs in (
        (
            video_pipeline.decoder,
            video_pipeline.decoder_inputs(params, latents, 0),
            ((decoded + 1) * 127.5).round().permute(1, 2, 3, 0),
        ),
        (video_pipeline.encoder, video_pipeline.encoder_inputs(frames), vae.tiled_encode(pixels[None])[0]),
    ):
        whole, tiled = (run_job(stage, job, tile=tile).float() for tile in (0, 256))
        assert 0 < (tiled - whole).square().mean() <= (theirs - whole).square().mean()


def test_a_job_stops_at_any_step_and_one_that_overflows_fails_alone(chunk):
    stage, job, whole = chunk
    engine = DiffusionEngine(loaded(stage), stage.denoise, lambda step: None)
    conditioning = type(job.conditioning)(
        [each * float("inf") for each in job.conditioning.prompts], job.conditioning.memory
    )
    for name, inputs in ("stopped", job), ("overflows", type(job)(conditioning, job.recipe, 0, 0)), ("sound", job):
        engine.add(StageJob(name, inputs))
    assert engine.step().id == "stopped"
    engine.abort("stopped")
    failure, *steps, (name, result) = (engine.step() for _ in range(5))
    assert isinstance(failure, Output) and failure.id == "overflows" and "not finite" in failure.error
    assert (
        all(isinstance(each, JobProgress) for each in steps) and 0 < steps[0].done < steps[1].done < steps[2].done < 1
    )
    assert name == "sound" and torch.equal(result, whole) and not engine.busy


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("model_index.json", {"_class_name": "WanPipeline"}, "WanPipeline"),
        ("transformer/config.json", {"is_amplify_history": True}, "is_amplify_history"),
        ("transformer/config.json", {"rope_dim": [4, 4, 2]}, "rope_dim"),
        ("transformer/config.json", {"num_layers": 1}, "unexpected tensor blocks.1"),
        ("vae/config.json", {"base_dim": 4}, "has shape"),
        ("text_encoder/config.json", {"d_model": 16}, "text_dim"),
        ("scheduler/scheduler_config.json", {"gamma": 0.4}, "gamma"),
        ("scheduler/scheduler_config.json", {"stage_range": [0, 1]}, "scheduler_config.json does not work"),
    ],
)
def test_a_config_that_cannot_work_is_refused_by_name(editable, file, change, named):
    folder = editable("helios")
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | change))
    with pytest.raises(PolystageError, match=named):
        for stage in open_model(str(folder)).stages.values():
            stage.check()


def test_a_text_encoder_that_claims_to_be_untied_still_uses_its_shared_table(tiny, editable):
    folder = editable("helios")
    config = folder / "text_encoder/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": False}))
    for file in config.parent.glob("*.safetensors"):
        save_file({name: each for name, each in load_file(file).items() if "embed_tokens" not in name}, file)
    theirs = pipeline_of(tiny("helios")).text_encoder(torch.tensor([[3, 7, 1]])).last_hidden_state[0]
    assert_near(run_job(open_model(str(folder)).video_pipeline.text, [3, 7, 1]), theirs.detach())
