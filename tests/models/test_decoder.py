"""Every family's logits against transformers', for packed batches, chunked prefill and decode."""

import json

import pytest
import torch

from polystage.engine.request import Request
from tests.support.engines import BACK_ENDS, answers, load, make_engine
from tests.support.families import PROMPTS, STEPS, check_logits
from tests.support.logits import expected_logits, logits_in_steps
from tests.support.tiny import MODELS, edit_json, edit_tensors, greedy, reference


def check(folder, expected_from=None, back_end="cpu", dtype=torch.float32, tolerance=5e-5):
    actual = logits_in_steps(load(folder, back_end, dtype), PROMPTS, STEPS)
    expected = expected_logits(expected_from or folder, PROMPTS)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * float(expected.abs().max()))


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("name", MODELS)
def test_logits(tiny, name, back_end):
    check_logits(tiny(name), back_end)


@pytest.mark.parametrize("stored", [torch.float16, torch.float32])
def test_other_stored_types_in_several_shards(tiny, stored):
    folder = tiny("qwen3-moe", dtype=stored, shard="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    check(folder)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.08), (torch.float16, 0.01)])
def test_sixteen_bit_compute_stays_near_float32(tiny, dtype, tolerance):
    check(tiny("qwen3"), back_end="reference", dtype=dtype, tolerance=tolerance)


@pytest.mark.parametrize("name", ["llama", "llama-3", "llama-yarn", "qwen2", "qwen3-moe"])
def test_older_and_newer_spellings_agree(tiny, editable, name):
    original, folder = tiny(name, rope_theta=777.0), editable(name, rope_theta=777.0)
    config = json.loads((folder / "config.json").read_text())
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope.pop("rope_theta", None)
    kind = rope.pop("rope_type", "default")
    every = [
        "rope_parameters",
        "rope_scaling",
        "rope_theta",
        "dtype",
        "torch_dtype",
        "num_experts",
        "num_local_experts",
    ]
    older = {"rope_theta": 777.0, "rope_scaling": None if kind == "default" else rope | {"type": kind}}
    newer = {"rope_parameters": rope | {"rope_type": kind, "rope_theta": 777.0}, "dtype": "bfloat16"}
    if name == "qwen3-moe":
        older["num_experts"] = newer["num_local_experts"] = 7
    for spelling, dropped in ((newer, every), (older | {"torch_dtype": "bfloat16"}, [*every, "layer_types"])):
        edit_json(folder / "config.json", dropped, **spelling)
        check(folder, expected_from=original)


def test_a_scaling_added_by_hand_to_a_newer_config_applies(tiny, editable):
    folder = editable("llama")
    edit_json(folder / "config.json", rope_scaling=MODELS["llama-yarn"][1]["rope_scaling"])
    check(folder, expected_from=tiny("llama-yarn"))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("width", [32, 40, 64])  # the first and last each make one of the two square
def test_experts_stacked_in_two_tensors(tiny, editable, width, transposed):
    def stack(tensors):
        for layer in (0, 2):
            base = f"model.layers.{layer}.mlp.experts"
            gate, up, down = (
                torch.stack([tensors.pop(f"{base}.{expert}.{name}_proj.weight") for expert in range(7)])
                for name in ("gate", "up", "down")
            )
            both = {f"{base}.gate_up_proj": torch.cat([gate, up], 1), f"{base}.down_proj": down}
            tensors |= {name: each.mT if transposed else each for name, each in both.items()}

    folder = editable("qwen3-moe", moe_intermediate_size=width)
    edit_tensors(folder, stack)
    check_logits(folder, "cpu", reference=tiny("qwen3-moe", moe_intermediate_size=width))


def test_the_cpu_keeps_sixteen_bit_weights_as_they_are(tiny):
    folder = tiny("llama-biased-tied", hidden_size=256, intermediate_size=512)
    loaded = load(folder)
    assert loaded[1].nbytes < 1.02 * (folder / "model.safetensors").stat().st_size
    assert answers(make_engine(loaded), Request("a", PROMPTS[1], 8)) == [greedy(reference(folder), PROMPTS[1], 8)]
