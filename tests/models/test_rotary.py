"""Rotary settings that the families' own tests do not reach, against transformers."""

import json

import pytest
import torch
import transformers
from transformers.modeling_rope_utils import yarn_apply_mscale
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLTextRotaryEmbedding

import polystage
from polystage.cluster.storage.provenance import fingerprint_of
from polystage.models.config import Config
from polystage.models.layers.rotary import Rotary, read_rotary
from polystage.models.registry import open_model
from polystage.models.weight_builder import ModelContext
from polystage.placement.update import version_of
from polystage.platforms.errors import PolystageError
from tests.support.engines import CPU, prompt
from tests.support.logits import expected_logits, logits_in_steps
from tests.support.plans import plan_on
from tests.support.thread_ranks import assert_near
from tests.support.tiny import edit_json

DYNAMIC = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}


@pytest.mark.parametrize("sections", [[24, 20, 20], [11, 11, 10], [2, 5, 1]])
def test_interleaved_axes(sections):
    size, rope = 2 * sum(sections), {"rope_type": "default", "rope_theta": 50.0, "mrope_section": sections}
    theirs = Qwen3VLTextRotaryEmbedding(transformers.Qwen3VLTextConfig(head_dim=size, rope_parameters=dict(rope)))
    spec = read_rotary(Config({"rope_parameters": rope}), size, 64, 1, axes=3, interleaved_axes=True)
    positions = torch.arange(15).view(3, 5)
    _, sin = theirs(torch.zeros(1), positions[:, None])
    torch.testing.assert_close(Rotary(spec, CPU)(positions).sin, sin[0, :, : size // 2])
    with pytest.raises(PolystageError, match="mrope_interleaved"):
        read_rotary(Config({"rope_parameters": rope | {"mrope_interleaved": True}}), size, 64, 1, axes=3)


@pytest.mark.parametrize("tuning", [{}, {"mscale": 1.0, "mscale_all_dim": 0.7}])
def test_yarns_gain_for_scores(tuning):
    rope = {"rope_type": "yarn", "factor": 40} | tuning
    assert read_rotary(Config({"rope_scaling": rope}), 64, 4096, 1e4).score_gain == pytest.approx(
        yarn_apply_mscale(rope, 1)
    )


@pytest.mark.parametrize(
    ("name", "changes", "trained"),
    [("llama-dynamic", {}, 256), ("llama-longrope", {}, 128), ("phi3", {}, 128), ("cohere", DYNAMIC, 256)],
)
def test_frequencies_follow_the_longest_sequence_that_is_allowed(tiny, editable, name, changes, trained):
    """Given a sequence whole, transformers uses that length's frequencies for all of its positions."""
    edit_json((folder := editable(name)) / "config.json", **changes)
    stage = open_model(str(folder)).language
    assert (stage.context, stage.default_context) == (2 * trained, trained)
    for length in (trained, 2 * trained):
        model, builder = stage.for_length(length).build(ModelContext(CPU, torch.float32))
        builder.load()
        stage.verify(model, builder)
        got = logits_in_steps((model, builder), [prompt(length)], [(100,), (1,), (length - 101,)])
        assert_near(got, expected_logits(folder, [prompt(length)]))


@pytest.mark.parametrize(("name", "trained"), [("llama-longrope", 128), ("llama-dynamic", 256)])
def test_a_plan_offers_the_long_context_and_says_what_it_changes(tiny, name, trained):
    short, long = (polystage.plan(tiny(name), max_model_len=each) for each in (None, 2 * trained))
    assert [each["stages"][0]["max_model_len"] for each in (short, long)] == [trained, 2 * trained]
    assert any(f"--max-model-len allows up to {2 * trained}" in note for note in short["notes"])
    assert any(f"--max-model-len {trained}" in note for note in long["notes"])


def test_no_stream_or_stored_work_is_continued_under_other_frequencies(tiny):
    model = open_model(str(folder := tiny("llama")), overrides=json.dumps(DYNAMIC))
    trained = model.language.short_context
    plans = [
        plan_on(folder, "1xascend-910b", hf_overrides=json.dumps(DYNAMIC), max_model_len=each)
        for each in (trained // 2, trained, 2 * trained)
    ]
    for short, whole, long in (
        [version_of(each, model).keys for each in plans],
        [fingerprint_of(model, each.options) for each in plans],
    ):
        assert short == whole != long
