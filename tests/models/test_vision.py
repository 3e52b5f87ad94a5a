"""The towers and the sizing of pictures, against transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from polystage.models.config import Config
from polystage.models.registry import open_model
from polystage.platforms.errors import PolystageError
from tests.support.engines import BACK_ENDS, load
from tests.support.prompts import check_logprobs, prompt_for
from tests.support.thread_ranks import engine_on_ranks
from tests.support.tiny import edit_json, edit_tensors
from tests.support.tiny_vision import GLM_ROPE, chat, picture, reference_inputs, vision_reference

SHAPES = [(150, 90), (30, 400), (9, 13), (64, 64), (700, 500)]


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("name", ["glm", "idefics", "qwen2.5-vl", "qwen3-vl"])
@torch.no_grad()
def test_a_tower_gives_transformers_vectors_for_pictures_in_one_batch(tiny, name, back_end):
    images = [picture(*shape, seed) for seed, shape in enumerate(SHAPES)]
    vision, (tower, _) = open_model(str(tiny(name))).vision, load(tiny(name), back_end, stage="vision")
    ours = torch.cat(tower([view.pixels for each in images for view in vision.picture(each).views]))
    inputs = reference_inputs(tiny(name), *images)
    given = inputs["pixel_values"], inputs.get("image_grid_thw")
    theirs = vision_reference(tiny(name)).model.get_image_features(*given)
    features = [torch.cat(list(each)) for each in (theirs.pooler_output, *theirs.get("deepstack_features", ()))]
    torch.testing.assert_close(ours, torch.cat(features, 1), atol=2e-4, rtol=1e-4)


@settings(max_examples=60)
@given(st.integers(3, 600), st.integers(3, 600), st.integers(20_000, 100_000))
def test_glm_sizes_pictures_as_transformers_does(tiny, width, height, most):
    size, image = {"shortest_edge": 12_544, "longest_edge": most}, picture(width, height)
    vision = open_model(str(tiny("glm"))).vision.with_settings(Config({"size": size}))
    (view,) = vision.picture(image).views
    _, rows, columns = transformers.Glm46VImageProcessorPil(size=size)([image])["image_grid_thw"][0] // 2
    assert view.tokens <= vision.most_tokens
    assert (view.rows, view.columns) == (rows, columns) or rows * columns > vision.most_tokens


@settings(max_examples=40)
@given(st.integers(3, 400), st.integers(3, 400), st.integers(40, 300), st.booleans())
def test_tiles_are_transformers(tiny, width, height, longest, splits):
    given, image = {"size": {"longest_edge": longest}, "do_image_splitting": splits}, picture(width, height)
    views = open_model(str(tiny("idefics"))).vision.with_settings(Config(given)).picture(image).views
    processor = transformers.Idefics3ImageProcessorPil(max_image_size={"longest_edge": 64}, **given)
    theirs = processor([image], do_rescale=False, do_normalize=False)["pixel_values"][0]
    assert np.array_equal(np.concatenate([view.pixels for view in views]).transpose(0, 3, 1, 2), theirs)


def test_glm_with_experts_gives_transformers_logprobs_on_every_kind_of_rank(tiny):
    folder, parts = tiny("glm-moe"), ["Is", picture(150, 90), "like", picture(60, 200, 1), "?"]
    layout = {"tensor": 2, "bounds": (0, 2, 3), "whole_experts": True, "max_num_batched_tokens": 11}
    with engine_on_ranks(open_model(str(folder)).main, **layout) as engine:
        check_logprobs(folder, engine, prompt_for(folder, chat(*parts)), reference_inputs(folder, *parts))


def with_rope(folder, **keys):
    text = json.loads((folder / "config.json").read_text())["text_config"]
    del text["rope_parameters"]
    edit_json(folder / "config.json", text_config=text | keys)
    return open_model(str(folder)).main.spec.rotary


@pytest.mark.parametrize("kind", [{"rope_type": "default"}, {"type": "mrope"}, {}])
def test_mrope_section_under_the_older_spelling(tiny, editable, kind):
    older = {"rope_scaling": {"mrope_section": [2, 3, 3], **kind}, "rope_theta": 500, "partial_rotary_factor": 0.5}
    rotary = with_rope(editable("glm"), **older)
    assert rotary == open_model(str(tiny("glm"))).main.spec.rotary and rotary.sections == (2, 3, 3)


@pytest.mark.parametrize("section", [None, [], [2, 3, 4], [4, 4], [0, 4, 4], [2.0, 3, 3], "2,3,3"], ids=str)
@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_scaling"])
def test_a_wrong_mrope_section_is_refused_by_name(editable, spelling, section):
    with pytest.raises(PolystageError, match=rf"text_config\.{spelling}\.mrope_section is .* add up to 8"):
        with_rope(editable("glm"), **{spelling: GLM_ROPE | {"mrope_section": section}})


def test_two_spellings_must_agree(editable):
    with pytest.raises(PolystageError, match=r"mrope_section .* the other spelling"):
        with_rope(editable("glm"), rope_parameters=GLM_ROPE, rope_scaling={"mrope_section": [4, 2, 2]})


@pytest.mark.parametrize(
    ("stage", "name"), [("vision", "model.visual.merger.proj.weight"), ("language", "lm_head.weight")]
)
def test_each_stage_checks_its_own_tensors(editable, stage, name):
    folder = editable("glm")
    edit_tensors(folder, lambda tensors: tensors.update({f"{name}2": tensors[name].clone()}))
    stages = open_model(str(folder)).stages
    with pytest.raises(PolystageError, match=f"unexpected tensor {name}2"):
        stages.pop(stage).check()
    stages.popitem()[1].check()


def test_a_processor_that_disagrees_with_the_tower_is_refused(editable):
    edit_json((folder := editable("glm")) / "preprocessor_config.json", merge_size=3)
    with pytest.raises(PolystageError, match=r"preprocessor_config\.json: merge_size is 3"):
        open_model(str(folder))
