"""Qwen2.5-VL, Qwen3-VL and Qwen3.5 with pictures and video, from messages to logprobs, against transformers."""

import functools
import json
import pickle
import sys
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.video_utils import VideoMetadata

from polystage.models.config import Config
from polystage.models.registry import open_model
from polystage.platforms.errors import PolystageError
from tests.support import fused
from tests.support.engines import load, load_once, make_engine
from tests.support.plans import SHARED, plan_on, real_config
from tests.support.prompts import check_logprobs, prompt_for
from tests.support.thread_ranks import PROMPTS, assert_near, engine_on_ranks, logits_of
from tests.support.tiny import edit_json, edit_tensors
from tests.support.tiny_vision import FIRST, QWEN, chat, picture, reference_inputs, video_part, vision_reference

WIDE, TALL = picture(150, 90), picture(60, 200, 1)
PARTS = ["Is", WIDE, "like", TALL, "?"]
GENERATIONS = ["qwen2.5-vl", "qwen3-vl"]


def engine_for(folder, **limits):
    return make_engine(load_once(folder), max_model_len=512, **limits)


@pytest.mark.parametrize("name", QWEN)
def test_pictures_give_transformers_logprobs_in_steps_that_cut_through_them(tiny, name):
    folder = tiny(name)
    engine = engine_for(folder, max_num_batched_tokens=7)
    check_logprobs(folder, engine, prompt_for(folder, chat(*PARTS)), reference_inputs(folder, *PARTS))


@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3-vl-moe"])
def test_so_does_the_layout_that_transformers_saves(tiny, name):
    folder = tiny(name, published=False)
    check_logprobs(folder, engine_for(folder), prompt_for(folder, chat(*PARTS)), reference_inputs(folder, *PARTS))


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen3-vl", {"bounds": (0, 1, 2, 3)}),
        ("qwen3-vl-moe", {"tensor": 2, "bounds": (0, 1, 3), "whole_experts": True}),
        ("qwen3-vl-moe", {"tensor": 2}),
        ("qwen3.5-vl-moe", {"tensor": 2, "bounds": (0, 2, 3)}),
    ],
    ids=str,
)
def test_features_reach_their_layers_on_every_rank(tiny, name, layout):
    folder = tiny(name)
    with engine_on_ranks(open_model(str(folder)).main, **layout, max_num_batched_tokens=20) as engine:
        check_logprobs(folder, engine, prompt_for(folder, chat(*PARTS)), reference_inputs(folder, *PARTS))


_ON_A_CARD = """
import pickle
from polystage.engine.model_runner import ModelRunner
from polystage.engine.request import Embedding, EngineConfig, Request
from polystage.engine.token_engine import TokenEngine
from polystage.models.registry import open_model
from polystage.models.weight_builder import ModelContext
from tests.support.engines import drain

with open({file!r}, "rb") as file:
    tokens, positions, starts, views = pickle.load(file)
built = [each.build(ModelContext(device, float16, fast)) for each in open_model({folder!r}).stages.values()]
for _, builder in built:
    builder.load()
with torch.inference_mode():
    embeddings = [Embedding(start, each.cpu(), b"") for start, each in zip(starts, built[0][0](views))]
limits = EngineConfig(256, 12, 12, card.block_size, 16)
runner = ModelRunner(*built[1], limits)
assert not runner.record()
request = Request("a", tokens, 1, embeddings=embeddings, positions=positions, prompt_top_logprobs=1)
[score[3] for score in drain(TokenEngine(runner, limits), request)["a"][0].prompt_logprobs]
"""


@pytest.mark.drill
@fused.can_simulate
@pytest.mark.parametrize("card", [fused.ASCEND, fused.KUNLUN])
@torch.no_grad()
def test_simulated_cards_with_steps_small_enough_for_their_graphs(tiny, tmp_path, card):
    with fused.ranks() as on:
        for folder in map(tiny, GENERATIONS):
            prompt, file = prompt_for(folder, chat(*PARTS)), tmp_path / "prompt"
            runs = [each.start for each in prompt.items], [each.pixels for each in prompt.items]
            file.write_bytes(pickle.dumps((prompt.tokens, prompt.positions, *runs)))
            best = on(card)(_ON_A_CARD.format(file=str(file), folder=str(folder)))
            wanted = vision_reference(folder)(**reference_inputs(folder, *PARTS)).logits[0, :-1].log_softmax(-1)
            torch.testing.assert_close(torch.tensor(best), wanted.amax(1), atol=0.03, rtol=0)


def test_a_cached_prefix_may_end_inside_a_picture_and_keys_on_what_it_shows(tiny):
    engine = engine_for(folder := tiny("qwen3-vl"))

    def cached(seed):
        parts = "x" * 56, picture(150, 90, seed), "y"
        prompt = prompt_for(folder, chat(*parts))
        assert prompt.items[0].start < 64 < prompt.items[0].start + prompt.items[0].tokens
        return check_logprobs(folder, engine, prompt, reference_inputs(folder, *parts), of_prompt=False)

    assert [cached(0), cached(5), cached(0)] == [0, 32, 64]


@settings(max_examples=25)
@given(st.sampled_from(GENERATIONS), st.integers(3, 500), st.integers(3, 500), st.integers(10_000, 50_000))
def test_pixels_are_transformers(tiny, name, width, height, most):
    size, image = {"shortest_edge": 4096, "longest_edge": most}, picture(width, height)
    vision = open_model(str(tiny(name))).vision.with_settings(Config({"min_pixels": 4096, "max_pixels": most}))
    (view,), side = vision.picture(image).views, vision.shape.side
    processor = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=side, do_rescale=False, do_normalize=False)
    theirs = processor([image])
    assert view.tokens <= vision.most_tokens
    if len(theirs["pixel_values"]) // 4 <= vision.most_tokens:
        ours = view.pixels.reshape(view.rows, 2, side, view.columns, 2, side, 3).transpose(0, 3, 1, 4, 6, 2, 5)
        assert np.array_equal(ours.ravel(), np.reshape(theirs["pixel_values"], (-1, 2, side**2))[:, 0].ravel())


@functools.cache
def video_module(name):
    """It imports torchvision, which only its resizing and scaling of frames use."""
    family = "qwen2_vl" if name == "qwen2.5-vl" else "qwen3_vl"
    absent = ["torchvision", "torchvision.transforms.v2", "torchvision.transforms.v2.functional"]
    with mock.patch.dict(sys.modules, dict.fromkeys(absent, mock.Mock())):
        module = import_module(f"transformers.models.{family}.video_processing_{family}")
    return module, module.Qwen2VLVideoProcessor if family == "qwen2_vl" else module.Qwen3VLVideoProcessor


def sampled(name, frames, rate, fps=2):
    settings = SimpleNamespace(fps=fps, num_frames=None, temporal_patch_size=2, min_frames=4, max_frames=768)
    metadata = VideoMetadata(frames, rate)
    metadata.frames_indices = video_module(name)[1].sample_frames(settings, metadata).tolist()
    return metadata


def reference_video(folder, name, frames, rate):
    """Transformers' tensors for a video, and the text that replaces the template's."""
    (module, processor), metadata = video_module(name), sampled(name, len(frames), rate)
    chosen, side = [frames[at] for at in metadata.frames_indices], 14 if name == "qwen2.5-vl" else 16
    if name == "qwen2.5-vl":
        height, width = module.smart_resize(*frames[0].size[::-1], 28, 3136, 50_000)
    else:
        height, width = module.smart_resize(len(chosen), *frames[0].size[::-1], 2, 32, 4096, 120_000)
    pixels = torch.from_numpy(np.stack([each.resize((width, height), 3) for each in chosen])) / 255
    pixels = (pixels - torch.tensor(processor.image_mean)) / torch.tensor(processor.image_std)
    patches, *grid = processor.patchify(None, pixels.permute(0, 3, 1, 2).contiguous()[None], side, 2, 2)
    inputs = {"pixel_values_videos": patches[0], "video_grid_thw": torch.tensor([grid])}
    if name == "qwen2.5-vl":
        inputs["second_per_grid_ts"] = torch.tensor([2 / metadata.sampled_fps])
        return inputs, f"<|vision_start|>{'<|video_pad|>' * (len(patches[0]) // 4)}<|vision_end|>"
    joint = object.__new__(import_module("transformers.models.qwen3_vl.processing_qwen3_vl").Qwen3VLProcessor)
    joint.vision_start_token, joint.video_token, joint.vision_end_token = (
        f"<|{each}|>" for each in ("vision_start", "video_pad", "vision_end")
    )
    joint.video_processor = processor
    return inputs, joint.replace_video_token(inputs | {"video_metadata": [metadata]}, 0)


@pytest.mark.parametrize("name", [*GENERATIONS, "qwen3.5-vl"])
def test_a_video_before_a_picture_gives_transformers_logprobs(tiny, name):
    folder, frames = tiny(name), [picture(200, 110, seed) for seed in range(19)]
    video, text = reference_video(folder, name, frames, 5)
    inputs = reference_inputs(folder, f"{text}or", TALL) | video
    inputs["mm_token_type_ids"] += 2 * (inputs["input_ids"] == FIRST + 3)
    check_logprobs(folder, engine_for(folder), prompt_for(folder, chat(video_part(frames, 5), "or", TALL)), inputs)


@pytest.mark.parametrize(("frames", "rate", "fps"), [(3, 2, 2), (48, 24, 2), (263, 25, 0.7), (90_000, 29.97, 2)])
@pytest.mark.parametrize("name", GENERATIONS)
def test_frames_are_sampled_as_transformers_does(tiny, name, frames, rate, fps):
    vision = open_model(str(tiny(name))).vision.with_settings(Config({"fps": fps}))
    assert vision.sample(SimpleNamespace(frames=frames, rate=rate)) == sampled(name, frames, rate, fps).frames_indices


@pytest.mark.parametrize("name", GENERATIONS)
def test_a_video_may_be_one_frame_and_keeps_to_half_of_the_context(tiny, name):
    assert len(prompt_for(tiny(name), chat(video_part([WIDE], 5))).items) == 1
    items = prompt_for(tiny(name), chat(video_part([WIDE] * 8, 2)), context=64).items
    assert len(items) == 4 and 16 <= sum(each.tokens for each in items) <= 32


@pytest.mark.parametrize(
    ("name", "file"), [("qwen2.5-vl", "qwen2_5_vl"), ("qwen3-vl", "qwen3_vl"), ("qwen3.5-vl", "qwen3_5_think")]
)
def test_the_published_template_places_pictures_and_video(tiny, name, file):
    if not (path := SHARED.parent / "chat-templates" / f"{file}.jinja").exists():
        pytest.skip("needs the publisher's chat template, which is not part of this repository")
    folder, frames, template = tiny(name), [picture(64, 64, seed) for seed in range(4)], path.read_text()
    prompt = prompt_for(folder, chat(WIDE, "and", video_part(frames, 2)), template=template)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "and"}, {"type": "video"}]}]
    text = tokenizer.apply_chat_template(messages, chat_template=template, add_generation_prompt=True, tokenize=False)
    text = text.replace("<|vision_start|><|video_pad|><|vision_end|>", reference_video(folder, name, frames, 2)[1])
    assert prompt.tokens == tokenizer.encode(text.replace("<|image_pad|>", "<|image_pad|>" * 15))


@pytest.mark.parametrize("cut", ["tensors", "config", "both"])
@torch.no_grad()
def test_qwen3_5_without_its_tower_is_served_as_text(tiny, editable, cut):
    folder = editable("qwen3.5-vl")
    if cut != "config":
        edit_tensors(folder, lambda tensors: [tensors.pop(name) for name in list(tensors) if "visual" in name])
    if cut != "tensors":
        edit_json(folder / "config.json", drop=["vision_config"])
    assert open_model(str(folder)).vision is None
    wanted = torch.cat([vision_reference(tiny("qwen3.5-vl"))(torch.tensor([each])).logits[0] for each in PROMPTS])
    assert_near(logits_of([load(folder)]), wanted)


def test_an_override_leaves_qwen3_5s_tower_out_of_the_plan(tiny):
    plan = plan_on(tiny("qwen3.5-vl"), "1xascend-910b", hf_overrides='{"vision_config": null}')
    assert plan.fits and [stage.name for stage in plan.stages] == ["language"]


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3-vl", "deepstack_visual_indexes", [1, 0]),
        ("qwen3-vl", "deepstack_visual_indexes", [3]),
        ("qwen3.5-vl", "deepstack_visual_indexes", [1]),
        ("qwen3-vl", "num_position_embeddings", 24),
        ("qwen2.5-vl", "window_size", 14),
    ],
)
def test_an_impossible_tower_is_refused_by_name(editable, name, key, value):
    file = editable(name) / "config.json"
    edit_json(file, vision_config=json.loads(file.read_text())["vision_config"] | {key: value})
    with pytest.raises(PolystageError, match=rf"vision_config\.{key} is"):
        open_model(str(file.parent))


def test_a_video_token_that_the_tokenizer_lacks_is_refused(editable):
    edit_json((folder := editable("qwen3-vl")) / "config.json", video_token_id=7)
    with pytest.raises(PolystageError, match="video_token_id is 7"):
        prompt_for(folder, chat("Hello"))


def test_the_real_qwen3_vl_32b_is_planned_from_its_config():
    plan = plan_on(folder := real_config("Qwen3-VL-32B-Instruct"), "4xascend-910b")
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.from_pretrained(folder))
    tower, decoder = (sum(rank.weights for rank in stage.ranks) / stage.replicas for stage in plan.stages)
    assert plan.fits and plan.main.limits.max_model_len == 262_144 and plan.stages[0].limits.max_model_len == 16_384
    assert tower == pytest.approx(2 * model.model.visual.num_parameters(), rel=0.01)
    assert tower + decoder == pytest.approx(2 * model.num_parameters(), rel=0.001)
