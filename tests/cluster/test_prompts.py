"""From messages with pictures to tokens, in this process: the prompt, the tower and one rank, against transformers."""

import sys
from unittest import mock

import pytest
import torch
import transformers
from transformers.video_utils import VideoMetadata

from polystage.cluster.core.errors import RequestError
from polystage.engine.request import Request
from polystage.models.registry import open_model
from polystage.models.text import Text
from tests.support.engines import drain, load_once, make_engine
from tests.support.prompts import embeddings_of, prompt_for
from tests.support.tiny_vision import (
    FIRST,
    chat,
    picture,
    reference_answer,
    reference_inputs,
    video_part,
)

WIDE, TALL = picture(150, 90), picture(60, 200, 1)
MESSAGES = {"text": ["Hello"], "one": [WIDE, "What is it?"], "several": ["Is", WIDE, "like", TALL, WIDE, "?"]}


def answer(folder, prompt, engine=None):
    """Its tokens, and how many of the prompt's were cached. Steps of 7 rows cut through every picture."""
    embeddings = embeddings_of(folder, prompt)
    engine = engine or make_engine(load_once(folder), max_model_len=512, max_num_batched_tokens=7)
    outputs = drain(engine, Request("a", prompt.tokens, 12, embeddings=embeddings, positions=prompt.positions))["a"]
    return [token for output in outputs for token in output.tokens], outputs[0].cached


@pytest.mark.parametrize("parts", MESSAGES.values(), ids=MESSAGES)
@pytest.mark.parametrize("name", ["glm", "idefics"])
def test_the_prompt_and_the_answer_are_transformers(tiny, name, parts):
    prompt = prompt_for(tiny(name), chat(*parts))
    expected = reference_answer(tiny(name), reference_inputs(tiny(name), *parts), 12)
    assert (prompt.tokens, answer(tiny(name), prompt)[0]) == expected


@pytest.mark.parametrize("name", ["glm", "idefics"])
def test_the_prefix_cache_keys_on_what_a_picture_shows(tiny, name):
    engine = make_engine(load_once(tiny(name)), max_model_len=512)
    first, other = (prompt_for(tiny(name), chat("x" * 40, picture(150, 90, seed), "y" * 40)) for seed in (0, 5))
    tokens, _ = answer(tiny(name), first, engine)
    assert first.tokens == other.tokens
    assert answer(tiny(name), other, engine) == (answer(tiny(name), other)[0], 32)
    assert answer(tiny(name), first, engine) == (tokens, (len(first.tokens) - 1) // 32 * 32)


def test_low_detail_and_processor_settings_make_a_picture_smaller(tiny):
    folder, low = tiny("idefics"), chat(WIDE)
    low[0]["content"][0]["image_url"]["detail"] = "low"
    expected = reference_inputs(folder, WIDE, do_image_splitting=False)["input_ids"][0].tolist()
    assert prompt_for(folder, low).tokens == expected != prompt_for(folder, chat(WIDE)).tokens
    assert prompt_for(folder, chat(WIDE), mm_processor_kwargs={"do_image_splitting": False}).tokens == expected
    with pytest.raises(RequestError, match="mm_processor_kwargs: crop is true"):
        prompt_for(folder, chat(WIDE), mm_processor_kwargs={"crop": True})


@pytest.mark.parametrize(("name", "typed"), [("glm", "<|begin_of_video|><|video|><|image|>"), ("idefics", "<image>")])
def test_placeholders_in_a_users_text_stay_text(tiny, name, typed):
    plain, prompt = (prompt_for(tiny(name), chat(text, WIDE, text)) for text in ("", typed))
    assert [token for token in prompt.tokens if token >= FIRST] == [token for token in plain.tokens if token >= FIRST]
    assert Text(open_model(str(tiny(name))).source).decode([t for t in prompt.tokens if t < 256]).count(typed) == 2


def test_pictures_beyond_the_context_and_parts_that_a_model_lacks(tiny):
    with pytest.raises(
        RequestError, match=r"is 200 tokens, but the pictures up to messages\[0\].content\[1\] take 224"
    ):
        prompt_for(tiny("idefics"), chat(WIDE, WIDE, WIDE), context=200)
    with pytest.raises(RequestError, match="does not take video parts"):
        prompt_for(tiny("idefics"), chat({"type": "video_url", "video_url": {"url": ""}}))
    with pytest.raises(RequestError, match="does not take image parts, since it is served as a text model"):
        prompt_for(tiny("llama"), chat(WIDE))


def test_a_video_gives_transformers_tokens(tiny):
    folder, frames = tiny("glm"), [picture(112, 56, seed) for seed in range(12)]
    prompt = prompt_for(folder, chat(video_part(frames, 12), "What happens?"))

    # One second is three moments of two frames. Transformers' video processor needs torchvision, so each frame goes
    # through its picture processor, which makes the same patches with that frame twice.
    patches = transformers.Glm46VImageProcessorPil()(frames[::2], do_resize=False, return_tensors="pt")["pixel_values"]
    pairs = patches.view(3, 2, 32, 3, 2, 196)[..., 0, :].permute(0, 2, 3, 1, 4).reshape(96, -1)
    moments = "".join(f"<|begin_of_image|>{'<|image|>' * 8}<|end_of_image|>{at} seconds" for at in (0.0, 0.3, 0.7))
    text = f"<|user|><|begin_of_video|>{moments}<|end_of_video|>What happens?<|end|><|assistant|>"
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")["input_ids"]
    inputs = {"input_ids": ids, "mm_token_type_ids": 2 * (ids == FIRST + 4).int(), "pixel_values_videos": pairs}
    inputs["video_grid_thw"] = torch.tensor([[3, 4, 8]])
    assert (prompt.tokens, answer(folder, prompt)[0]) == reference_answer(folder, inputs, 12)


@pytest.mark.parametrize(("frames", "rate"), [(5, 2), (48, 24), (100, 25), (260, 25), (1000, 25), (90_000, 25)])
def test_frames_are_sampled_as_transformers_does(tiny, frames, rate):
    # Its module imports torchvision, which choosing frames does not use.
    with mock.patch.dict(sys.modules, {"torchvision.transforms.v2": mock.Mock()}):
        from transformers.models.glm46v.video_processing_glm46v import Glm46VVideoProcessor

    clip = type("Clip", (), {"frames": frames, "rate": rate, "temporal_patch_size": 2})
    theirs = Glm46VVideoProcessor.sample_frames(clip, VideoMetadata(frames, rate, duration=frames / rate))
    assert open_model(str(tiny("glm"))).vision.sample(clip) == sorted(set(theirs.tolist()))
