"""Architectures that run through transformers' classes: those that work, and each way that one is refused."""

import pytest
import torch
import transformers

import polystage
from polystage.engine.request import Request
from polystage.models.registry import FAMILIES, open_model
from polystage.platforms.errors import PolystageError
from tests.support.engines import BACK_ENDS, answers, load, load_once, make_engine, prompt
from tests.support.logits import expected_logits, logits_in_steps
from tests.support.tiny import edit_json, edit_tensors, greedy, reference

GPT2 = "openai-community/gpt2"
OWN_CODE = """
from pathlib import Path

import transformers

Path({witness!r}).touch()


class OwnConfig(transformers.LlamaConfig):
    model_type = "own"


class OwnForCausalLM(transformers.LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.embed_tokens.register_forward_hook(lambda _, __, x: x + {leak} * (x.cumsum(1) - x))
"""


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("name", ["olmo3", "gpt2", "gpt-neox", "cohere", "opt", "phi3"])
def test_logits_in_packed_steps_are_those_of_transformers(tiny, name, back_end):
    prompts = [prompt(50), prompt(23, 1)]
    got = logits_in_steps(load_once(tiny(name), back_end), prompts, [(30, 5), (1, 17), (18, 0), (1, 1)])
    torch.testing.assert_close(got, expected_logits(tiny(name), prompts), atol=1e-4, rtol=1e-4)


def test_the_real_gpt2_gives_the_tokens_of_transformers():
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(GPT2), reference(GPT2)
    prompts = [tokenizer.encode(text) for text in ("The capital of France is", "In a shocking finding, scientists")]
    engine = make_engine(load(GPT2), max_num_batched_tokens=4)
    requests = [Request(str(number), each, 12) for number, each in enumerate(prompts)]
    assert answers(engine, *requests) == [greedy(model, each, 12) for each in prompts]


def test_the_text_model_is_taken_out_of_a_multimodal_checkpoint(tiny, monkeypatch):
    monkeypatch.delitem(FAMILIES, "gemma3")
    got = logits_in_steps(load(folder := tiny("gemma3-nested")), [prompt(30)], [(20,), (10,)])
    torch.testing.assert_close(got, expected_logits(folder, [prompt(30)]), atol=1e-4, rtol=1e-4)


def test_the_check_passes_in_bfloat16(tiny):
    model, _ = load(tiny("olmo3"), "reference", torch.bfloat16)
    assert model.eager_logits(torch.tensor([1, 2])).shape == (2, 263)


def test_a_plan_counts_what_loads_and_keeps_to_one_device(tiny):
    plan = polystage.plan(tiny("olmo3"), fleet="2xascend-910b")
    (stage,) = plan["stages"]
    assert plan["fits"] and (stage["data_parallel"], stage["tensor_parallel"]) == (2, 1)
    assert stage["ranks"][0]["weights"] == 2 * reference(tiny("olmo3")).num_parameters()
    assert stage["ranks"][0]["cache"] == stage["cache_tokens"] * 3 * 2 * 2 * 32 * 2
    assert any("transformers' own code" in note for note in plan["notes"])
    (problem,) = polystage.plan(tiny("olmo3"), fleet="2xascend-910b", tensor_parallel_size=2)["problems"]
    assert "one device for each replica. Use --data-parallel-size" in problem


def test_the_context_ends_where_rotary_frequencies_would_change(tiny):
    assert polystage.plan(tiny("phi3"))["stages"][0]["max_model_len"] == 128


@pytest.mark.parametrize(
    ("name", "words"), [("vaultgemma", "its attention needs softcap"), ("mixtral", "Mixtral|lacks")]
)
def test_what_cannot_work_is_refused_before_it_loads(tiny, name, words):
    with pytest.raises(PolystageError, match=words):
        open_model(str(tiny(name))).main.check()


def test_a_missing_tensor_is_named(editable):
    edit_tensors(folder := editable("olmo3"), lambda tensors: tensors.pop("model.norm.weight"))
    assert "lacks the tensor model.norm.weight" in polystage.plan(folder)["problems"][0]


def with_own_code(folder, leak):
    """A model whose embeddings take in that share of the rows before them."""
    (folder / "own.py").write_text(OWN_CODE.format(witness=str(folder / "ran"), leak=leak))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    edit_json(folder / "config.json", model_type="own", architectures=["OwnForCausalLM"], auto_map=classes)
    return folder


@pytest.fixture(autouse=True)
def code_is_kept_apart(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))


def test_a_models_own_code_runs_only_if_it_is_trusted(tiny, editable):
    folder = with_own_code(editable(), leak=0)
    assert "--trust-remote-code" in polystage.plan(folder)["problems"][0] and not (folder / "ran").exists()
    assert polystage.plan(folder, trust_remote_code=True)["fits"] and (folder / "ran").exists()
    engine = make_engine(load(folder, trusted=True))
    assert answers(engine, Request("a", prompt(9), 9)) == [greedy(reference(tiny("llama")), prompt(9), 9)]


def test_a_model_that_mixes_rows_outside_attention_fails_the_check_at_load(editable):
    with pytest.raises(PolystageError, match=r"OwnForCausalLM .* differ from its own eager ones by"):
        load(with_own_code(editable(), leak=0.01), trusted=True)
