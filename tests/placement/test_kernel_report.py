"""What a plan says of the operations that are not fused, and of graphs."""

import json

import pytest

from polystage.placement.deployment import resolve
from polystage.placement.options import Options
from polystage.platforms.kernels import Kernels
from polystage.platforms.reference.matrix import Matrix
from polystage.platforms.reference.paged_attention import PagedKVCache
from polystage.platforms.registry import get_platform
from tests.support.plans import LLAMA_8B, command, config_only, hosts, plan_on

SMALL = {"max_model_len": 64, "max_num_seqs": 2}
FLAGS = ("--max-model-len", 64, "--max-num-seqs", 2)


class FusedButForWindowedPrompts(PagedKVCache):
    def attend(self, queries, *rest):
        if self.spec.window and len(queries) > SMALL["max_num_seqs"]:
            return super().attend(queries, *rest)
        return queries.flatten(1) * 2


class FusedExperts(Matrix):
    def experts(self, down, x, ids, weights):
        return x * 2


def norm(x, *_):
    return x * 2


@pytest.fixture
def card_with(monkeypatch):
    def give(**kernels):
        monkeypatch.setattr(get_platform("ascend"), "kernels", lambda card: Kernels(**kernels))
        return "1xascend-910b"

    return give


def test_a_card_without_fused_kernels_has_every_operation_listed(tiny):
    arguments = tiny("gpt-oss"), "--fleet", "1xascend-310p", "--quantization", "int8", *FLAGS
    (stage,) = json.loads(command(*arguments, "--json")[1])["stages"]
    assert set(stage["unfused"]) == {
        *("RMSNorm", "rotary embedding", "expert routing", "sampling", "int8 matmuls", "int8 experts"),
        *("attention with sinks", "sliding-window attention with sinks"),
    }
    text = command(*arguments)[1]
    assert f"not fused on ascend-310p, and run in plain torch: {', '.join(stage['unfused'])}." in text
    assert not stage["graphs"] and "without graphs: polystage has none for ascend-310p." in text


def test_unquantised_experts_are_not_named_for_a_type_that_the_card_lacks(tiny):
    assert "experts" in plan_on(tiny("gpt-oss"), "1xascend-310p", **SMALL).main.unfused


def test_the_list_follows_the_branches_that_the_kernels_take(tiny, card_with):
    fused = {"matrix": FusedExperts, "rms_norm": norm, "add_rms_norm": norm, "rotate": norm}
    fleet = card_with(pages=FusedButForWindowedPrompts, capture=print, **fused)
    (stage,) = plan_on(tiny("gpt-oss"), fleet, **SMALL).as_json()["stages"]
    assert stage["unfused"] == ["sliding-window attention with sinks in prefill", "expert routing", "sampling"]
    assert stage["graphs"]


@pytest.mark.parametrize(
    ("model", "why"), [("llama", "attention is not fused"), ("qwen3.5", "polystage has none for this kind of model")]
)
def test_it_says_why_there_are_no_graphs(tiny, card_with, model, why):
    plan = plan_on(tiny(model), card_with(capture=print), **SMALL)
    assert f"Decode steps run eagerly, without graphs: {why}." in plan.notes
    assert "SwiGLU" in plan.main.unfused and not any("matmuls" in each for each in plan.main.unfused)


def test_the_cpu_has_no_such_list(tiny):
    assert "unfused" not in plan_on(tiny("llama"), hosts(2)).as_json()["stages"][0]


def test_piecewise_graphs_need_no_fused_attention(tiny):
    stage = plan_on(tiny("gemma2"), "1xkunlun-p800", **SMALL).main
    assert "attention with a soft-cap" in stage.unfused and stage.why_eager is None


def test_enforce_eager_plans_no_graphs_and_is_kept_in_a_deployment_file(tmp_path):
    arguments = config_only(tmp_path, LLAMA_8B), "--fleet", "1xascend-910b", "--json", *FLAGS
    file = tmp_path / "deployment.yaml"
    graphed, eager = (json.loads(command(*arguments, *more)[1]) for more in ((), ("--enforce-eager", "-o", file)))
    assert [each["stages"][0]["graphs"] for each in (graphed, eager)] == [True, False]
    assert eager["stages"][0]["ranks"][0]["activations"] < graphed["stages"][0]["ranks"][0]["activations"]
    assert "Decode steps run eagerly, without graphs: as asked." in eager["notes"]
    assert resolve(str(file), Options())[0].options.enforce_eager


@pytest.mark.parametrize(
    ("dtype", "card", "words"),
    [
        (None, "ascend-910b", "bfloat16: the config names no dtype"),
        (None, "ascend-310p", "float32: the config names no dtype"),
        ("float32", "ascend-910b", "bfloat16: it has the range of the checkpoint's float32"),
    ],
)
def test_a_dtype_that_the_config_does_not_name_is_not_called_the_checkpoints(tmp_path, dtype, card, words):
    folder = config_only(tmp_path, LLAMA_8B | {"torch_dtype": dtype, "num_hidden_layers": 1})
    assert any(words in note for note in plan_on(folder, f"1x{card}", **SMALL).notes)
