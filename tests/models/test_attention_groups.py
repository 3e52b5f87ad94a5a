"""Each kind of layer of experts, spread over two attention groups of two ranks, against transformers."""

import pytest
import torch

from polystage.models.registry import FAMILIES, open_model
from polystage.models.weight_builder import ModelContext
from tests.support.engines import CPU, kernels_of, prompt
from tests.support.logits import expected_logits, logits_in_steps
from tests.support.thread_ranks import assert_near, in_thread, results, thread_meshes

PROMPTS = [prompt(21), prompt(21, 1)]
STEPS = [(19,), (2,)]  # by all-to-all, and then by all-gather


def logits_of_groups(folder, weights="expanded"):
    stage = open_model(str(folder)).main
    loaded = [
        stage.build(ModelContext(CPU, torch.float32, kernels_of("cpu"), each, weights)) for each in thread_meshes(2, 2)
    ]
    for _, builder in loaded:
        builder.load()

    def run(model, builder):
        stage.verify(model, builder)
        return logits_in_steps((model, builder), [PROMPTS[builder.ctx.mesh.data.rank]], STEPS)

    return torch.cat(results([in_thread(run, *each) for each in loaded])[::2])


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3.5-moe", "deepseek-v4"])
def test_biases_a_gated_shared_expert_and_hash_routing(tiny, name):
    assert_near(logits_of_groups(tiny(name)), expected_logits(tiny(name), PROMPTS))


def test_the_transformers_backend(tiny, monkeypatch):
    monkeypatch.delitem(FAMILIES, "mixtral")
    assert_near(logits_of_groups(tiny("mixtral")), expected_logits(tiny("mixtral"), PROMPTS))
