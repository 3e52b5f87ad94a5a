"""A plan counts its drafter's weights and cache, and opens the same drafter on every node."""

import pytest
import torch

from polystage.actors.protocol import wire
from polystage.engine.kv_cache import KVCache
from polystage.models.registry import open_model
from polystage.models.weight_builder import ModelContext
from polystage.placement.kernel_trace import Shard, check_config
from polystage.placement.memory_estimate import Footprint, MemoryEstimate
from polystage.placement.update import version_of
from polystage.platforms.collectives import Mesh
from polystage.platforms.cpu.platform import CPU
from polystage.platforms.parallel_config import ParallelConfig
from tests.support import engines
from tests.support.drafters import write_draft_model
from tests.support.plans import LLAMA_8B, config_only, hosts, plan_on, real_config
from tests.support.tiny import edit_tensors


def added(folder, drafter, ranks):
    """What a drafter adds to the ranks of the first pipeline stage: bytes of weights, and of each token's cache."""
    weights = blocks = 0
    for sign, each in ((1, drafter), (-1, None)):
        stage = open_model(str(folder), drafter=each).language
        estimate = MemoryEstimate(stage, CPU, "bfloat16", "packed", ParallelConfig(ranks, expert_parallel=True))
        weights += sign * ranks * estimate.ends().weights
        blocks += sign * estimate.layers()[0].block
    return weights, blocks // CPU.block_size


def test_deepseeks_mtp_layer_is_a_byte_for_each_parameter_that_it_does_not_share():
    weights, _ = added(real_config("DeepSeek-V3"), ("mtp", None, None), 1)
    assert weights == pytest.approx(11.5e9, rel=0.03)  # DeepSeek's own count, without the embedding and the head


def test_ernies_mtp_layer_is_dense_and_split_among_the_ranks():
    hidden, keys = 2560, 4 * 128
    parameters = hidden * (2 * hidden + 2 * keys) + 3 * hidden * 12_288 + 2 * hidden * hidden
    weights, token = added(real_config("ERNIE-4.5-21B-A3B-Paddle"), ("mtp", None, None), 2)
    assert weights == pytest.approx(2 * parameters, rel=1e-3) and token == 2 * 2 * keys // 2


def test_an_eagle3_head_whose_tensors_are_unknown_is_planned_with_its_own_embedding(tmp_path):
    (head := tmp_path / "head").mkdir()
    config_only(head, LLAMA_8B | {"num_hidden_layers": 1, "draft_vocab_size": 32_000})
    layer = 2 * 4096 * (4096 + 2 * 1024) + 4096 * 4096 + 3 * 4096 * 14_336
    weights, _ = added(config_only(tmp_path, LLAMA_8B), ("auto", str(head), None), 1)
    assert weights == pytest.approx(2 * (layer + 4096 * (3 * 4096 + 32_000 + 128_256)), rel=1e-3)


def test_a_draft_model_is_on_the_first_pipeline_stage_and_keeps_its_whole_context(tiny):
    config = {"model": str(tiny("mistral")), "num_speculative_tokens": 2}
    plan = plan_on(tiny("llama"), hosts(2), speculative_config=config, pipeline_parallel_size=2)
    stage, planned = open_model(*wire.decode(wire.encode(plan.origin))).language, plan.main
    assert stage.drafter.origin == ("draft_model", config["model"], None) and not planned.limits.windows
    for rank in planned.ranks:
        mesh = Mesh(layers=range(*rank.layers), first=rank.layers[0] == 0)
        model, builder = stage.build(ModelContext(torch.device("meta"), torch.float32, engines.kernels_of("cpu"), mesh))
        assert bool(model.drafter) == mesh.first
        assert (rank.weights, rank.cache) == (
            builder.nbytes,
            KVCache(builder.states, builder.ctx, planned.limits).nbytes,
        )
    estimate = MemoryEstimate(stage, CPU, "float32", "expanded")
    assert [window for window, _ in Footprint.total(estimate.layers()).paged] == [0]


def test_the_self_check_has_a_drafters_kernels(tiny):
    config = {"model": str(tiny("gemma2")), "num_speculative_tokens": 2}
    plan = plan_on(tiny("llama"), "1xascend-910b", speculative_config=config, max_model_len=64)
    shard, device = Shard.of(plan.main, 0), torch.device("cpu")
    drafted, plain = (
        check_config(open_model(*origin).language, shard, device) for origin in (plan.origin, plan.origin[:4])
    )
    assert "softcap" in drafted.forms - plain.forms
    widths = [{each.columns for call in config.calls for each in call.matrices} for config in (drafted, plain)]
    assert widths[0] - widths[1] == {4 * 32}  # of its attention's output


def test_new_draft_weights_restart_the_ranks_and_are_still_the_same_model(tiny, tmp_path):
    draft = write_draft_model(tmp_path, tiny("llama"))
    plan = plan_on(tiny("llama"), hosts(1), speculative_config={"model": str(draft), "num_speculative_tokens": 2})
    before = version_of(plan, open_model(*plan.origin))
    edit_tensors(draft, lambda tensors: tensors["model.norm.weight"].neg_())
    after = version_of(plan, open_model(*plan.origin))
    assert before.ranks != after.ranks
    assert before.files == after.files == version_of(plan, open_model(str(tiny("llama")))).files
