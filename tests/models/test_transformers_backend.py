"""Architectures that run through transformers' classes: those that work, and each way that one is refused."""

import pytest
import torch
import transformers

import polystage
from polystage.engine.request import Request
from polystage.models.families.transformers_backend.stage import TransformersStage
from polystage.models.registry import FAMILIES, open_model
from polystage.models.weight_builder import ModelContext
from polystage.platforms.collectives import Mesh
from polystage.platforms.errors import PolystageError
from tests.support.engines import BACK_ENDS, CPU, answers, drain, load, load_once, make_engine, prompt
from tests.support.families import planned_weights
from tests.support.logits import check_scores, expected_logits, logits_in_steps
from tests.support.plans import config_only
from tests.support.thread_ranks import PROMPTS, STEPS, assert_near, engine_on_ranks, load_ranks, logits_of
from tests.support.tiny import SIZES, edit_json, edit_tensors, greedy, randomise, reference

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
@pytest.mark.parametrize("name", ["olmo3", "gpt2", "gpt-neox", "cohere", "opt", "phi3", "vaultgemma"])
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
    assert model.eager(torch.tensor([1, 2])).shape == (2, 263)


def test_a_plan_counts_what_loads(tiny):
    plan = polystage.plan(tiny("olmo3"), fleet="2xascend-910b")
    (stage,) = plan["stages"]
    assert plan["fits"] and (stage["data_parallel"], stage["tensor_parallel"]) == (2, 1)
    assert stage["ranks"][0]["weights"] == 2 * reference(tiny("olmo3")).num_parameters()
    assert stage["ranks"][0]["cache"] == stage["cache_tokens"] * 3 * 2 * 2 * 32 * 2
    assert any("transformers' own code" in note for note in plan["notes"])


@pytest.fixture
def no_families(monkeypatch):
    for kind in list(FAMILIES):
        monkeypatch.delitem(FAMILIES, kind)


# A reduction for the embedding, then one for each layer's experts, and for what transformers' plan pairs.
@pytest.mark.parametrize(
    ("name", "options", "ranks", "whole_experts", "reductions"),
    [
        ("mixtral", {}, 2, True, 7),  # renamed tensors
        ("mixtral", {"hidden_act": "gelu"}, 2, False, 7),  # no kernel has this activation
        ("gpt-oss", {}, 2, False, 4),  # sinks, windows, and experts that are transposed and biased
        ("glm4-moe", {}, 2, True, 6),  # shared experts, and norms that the plan leaves out
        ("qwen2", {}, 2, False, 7),  # biased projections
        ("minimax-m2", {}, 4, True, 4),  # norms across heads, and more ranks than KV heads
        ("gpt2", {}, 3, False, 2),  # no plan, and uneven shares
    ],
    ids=str,
)
def test_ranks_split_any_model(tiny, no_families, name, options, ranks, whole_experts, reductions):
    loaded = load_ranks(folder := tiny(name, **options), "cpu", "expanded", ranks, whole_experts)
    assert_near(logits_of(loaded), expected_logits(folder, PROMPTS))
    assert loaded[0][1].ctx.mesh.tensor.reductions == len(STEPS) * reductions
    assert loaded[-1][1].nbytes < 1.2 / ranks * load(folder)[1].nbytes


def test_values_may_be_narrower_than_keys(tmp_path):
    latent = {"q_lora_rank": 24, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
    config = transformers.DeepseekV2Config(**SIZES | {"num_key_value_heads": 4}, **latent, **experts)
    randomise(transformers.DeepseekV2ForCausalLM(config)).save_pretrained(tmp_path)
    assert isinstance(open_model(str(tmp_path)).main, TransformersStage)
    assert_near(logits_of(load_ranks(tmp_path, "reference", "expanded", 2)), expected_logits(tmp_path, PROMPTS))


@pytest.mark.parametrize(("name", "tensor", "bounds"), [("granite", 2, (0, 1, 3)), ("olmo3", 1, (0, 1, 2, 3))])
def test_a_pipeline_gives_transformers_logprobs(tiny, no_families, name, tensor, bounds):
    request = Request("a", prompt(40), 4, top_logprobs=3, prompt_top_logprobs=3)
    with engine_on_ranks(open_model(str(tiny(name))).main, tensor, bounds, max_num_batched_tokens=25) as engine:
        check_scores(tiny(name), request, drain(engine, request)["a"])


@pytest.mark.parametrize("part", range(3))
def test_each_part_of_a_pipeline_checks_its_own_layers(tiny, no_families, part):
    stage, mesh = open_model(str(tiny("mixtral"))).main, Mesh(layers=[part], first=part == 0, last=part == 2)
    model, builder = stage.build(ModelContext(CPU, torch.float32, mesh=mesh))
    builder.load()
    stage.verify(model, builder)
    model._body.layers[part].register_forward_hook(lambda _, __, x: x + 0.1 * x.roll(1, 1))
    with pytest.raises(PolystageError, match="differ from its own eager ones"):
        stage.verify(model, builder)


def test_rounding_that_would_change_a_rows_experts_passes_the_check(tiny, no_families):
    model, builder = load(tiny("mixtral"), "reference", torch.bfloat16)
    # A router that chooses otherwise whenever it is not run eagerly.
    model._body.layers[0].mlp.gate.register_forward_hook(
        lambda _, __, out: out if model._body.config._attn_implementation == "eager" else (*out[:2], 4 - out[2])
    )
    open_model(str(tiny("mixtral"))).main.verify(model, builder)


def test_a_plan_for_a_pipeline_counts_each_weight_once(tiny, no_families):
    (stage,) = polystage.plan(tiny("mixtral"), fleet="3xascend-910b", pipeline_parallel_size=3)["stages"]
    assert sum(rank["weights"] for rank in stage["ranks"]) == 2 * reference(tiny("mixtral")).num_parameters()


def test_a_real_model_with_experts_is_planned_on_several_cards(no_families):
    assert planned_weights("gpt-oss-120b", "2xnvidia-h100", tensor_parallel_size=2) == pytest.approx(65.2e9, rel=0.01)


def test_a_model_that_is_no_plain_stack_is_not_cut_into_a_pipeline(tiny):
    (problem,) = polystage.plan(tiny("gpt2"), fleet="2xascend-910b", pipeline_parallel_size=2)["problems"]
    assert "cannot be cut into pipeline stages. Use --tensor-parallel-size." in problem


def test_nor_is_one_whose_layers_share_more_than_their_output(tiny):
    stage, kept = open_model(str(tiny("olmo3"))).main, []
    first, _, last = stage.architecture.skeleton.model.layers
    first.mlp.register_forward_hook(lambda _, __, x: kept.append(x))
    last.mlp.register_forward_hook(lambda _, __, x: x + kept.pop())
    assert stage.layer_kinds == [0] and len(open_model(str(tiny("olmo3"))).main.layer_kinds) == 3


def test_the_context_ends_where_rotary_frequencies_would_change(tiny):
    assert polystage.plan(tiny("phi3"))["stages"][0]["max_model_len"] == 128


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "qwen2_vl"}, "runs its language model alone. The nearest type that is served is qwen2_5_vl"),
        (
            {"model_type": "qwen9_moe"},
            "does not know it. If a later release does, install that. The nearest .* qwen3_moe",
        ),
        ({"model_type": "lfm2", "full_attn_idxs": [1]}, "no code for its conv layers. Use a model of a type in"),
        ({"model_type": "stablelm"}, "its attention cannot be replaced"),
        ({"model_type": "jetmoe"}, "its shapes depend on its values"),
        ({"model_type": "qwen3", "architectures": ["Qwen3Model"]}, "does not generate text. Use a model of a type in"),
    ],
    ids=lambda each: each["model_type"] if isinstance(each, dict) else "",
)
def test_a_refusal_gives_its_cause_and_the_nearest_thing_that_works(tmp_path, config, words):
    with pytest.raises(PolystageError, match=words) as refusal:
        open_model(str(config_only(tmp_path, SIZES | config))).main.check()
    assert "Error" not in str(refusal.value)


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
