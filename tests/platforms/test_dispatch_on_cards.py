"""Dispatch among three processes: on simulated 910Cs, and on their host over gloo and shared memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from polystage.platforms.ascend import releases
from polystage.platforms.ascend.mc2 import dispatch_config
from polystage.platforms.dispatch import ExpertsShape, Method
from tests.support import fused
from tests.support.simulated import Rank

MC2 = {"npu_moe_distribute_dispatch_v2": 1, "npu_moe_distribute_combine_v2": 1}
DEEPSEEK = ExpertsShape(32, 8, 8, 7168, torch.bfloat16)
_START = """
import math, torch.distributed as dist
from dataclasses import replace
from unittest import mock
from polystage.platforms.dispatch import ExpertsShape
from polystage.platforms.reference.matrix import Matrix
from polystage.platforms.selfcheck import CheckConfig, dispatch, verified_dispatch
from polystage.platforms.simulator import cann
from tests.support import torch_npu_wheels
from tests.support.dispatch import Layer, join, on_a_card

if torch_npu_wheels.downloaded():
    torch_npu_wheels.check_every_call()
mesh, layer = join(platform, {store!r}, device.index, 3), Layer(hidden=1024, dtype=torch.float16)
rank, ops = mesh.data.rank, sys.modules["torch_npu"]

def checked():
    own = ExpertsShape(3, len(mesh.experts.share(7)), 3, 1024, torch.float16)
    config = CheckConfig(device, torch.float16, torch.float16, 128)
    with mock.patch.object(dispatch, "experts_shape", return_value=own):
        return verified_dispatch(platform.kernels(card), mesh, config, dist.new_group)

def fused_calls():
    return {{name: count for name, count in node.fused_calls.items() if "distribute" in name}}

kernels, notes = checked()
"""


@pytest.fixture(scope="module")
def everywhere(tmp_path_factory):
    """Runs a snippet on every rank, and gives their values."""
    with ThreadPoolExecutor(3) as pool:
        ranks = list(pool.map(lambda card: Rank("ascend-910c", "012", card), "012"))

    def run(source, keep=False):
        for each in ranks:
            each.send(source, keep)
        return [each.receive() for each in ranks]

    try:
        assert run(_START.format(store=str(tmp_path_factory.mktemp("ranks") / "store")) + "notes", True) == [[]] * 3
        yield run
    finally:
        for each in ranks:
            each.close()


@fused.can_simulate
@pytest.mark.parametrize(
    ("release", "matrix"), [*((each, "kernels.matrix") for each in releases.TORCH_NPU), (releases.NEWEST, "Matrix")]
)
def test_small_steps_take_mc2_and_read_nothing(everywhere, release, matrix):
    for (miss, reads), calls in everywhere(f"""
        node.fused_calls.clear()
        with cann.installed({release}):
            outcome = on_a_card(layer, replace(kernels, matrix={matrix}), mesh, node, device, [6, 0, 3])
        outcome, fused_calls()
    """):
        assert miss < 4e-3 and reads == 0 and calls == MC2


@fused.can_simulate
@pytest.mark.parametrize(
    ("layer", "counts", "reads"),
    [
        ("Layer(dtype=torch.float16)", [257, 1, 3], 2),
        ("Layer(hidden=1024, top_k=2, dtype=torch.float16)", [2, 1, 3], 0),
    ],
)
def test_large_steps_and_layers_of_another_shape_do_not(everywhere, layer, counts, reads):
    source = f"node.fused_calls.clear(); on_a_card({layer}, kernels, mesh, node, device, {counts}), fused_calls()"
    for (miss, waits), calls in everywhere(source):
        assert miss < 4e-3 and waits == reads and not calls


@fused.can_simulate
def test_a_graph_of_mc2_replays_beside_eager_groups_and_a_row_that_overflowed(everywhere):
    misses = everywhere("""
        with torch.inference_mode():
            dispatcher, given = layer.dispatcher(kernels, mesh, device), [each.to(device) for each in layer.rows(4, 9)]
            out = torch.empty_like(given[0])
            replay = kernels.capture(lambda: out.copy_(dispatcher(*given)))
            x, ids, weights = routed = layer.rows(2 if rank else 4, rank)
            x[0], ids[0], weights[0] = math.inf, 1 << 20, math.nan
            with mesh.rows.agreed([4]):
                if rank:
                    out = dispatcher(*(each.to(device) for each in routed))
                else:
                    for held, new in zip(given, routed):
                        held.copy_(new)
                    replay()
        layer.miss(out[1:], *(each[1:] for each in routed))
    """)
    assert all(each < 4e-3 for each in misses)


@fused.can_simulate
@pytest.mark.parametrize(
    ("fault", "words", "left"),
    [
        ("mock.patch.object(ops, 'npu_moe_distribute_combine_v2', wrong_on_one)", "A test of MC2", [True, False]),
        ("mock.patch.dict(os.environ, HCCL_BUFFSIZE=str(8 + rank))", "settings for MC2 differ", [True, False]),
        ("mock.patch.object(dist, 'all_to_all_single', side_effect=RuntimeError)", "all-to-all failed", [False, True]),
    ],
)
def test_all_ranks_fall_back_from_a_method_that_fails(everywhere, fault, words, left):
    for (note,), methods, (miss, _) in everywhere(f"""
        def wrong_on_one(*args, combine=ops.npu_moe_distribute_combine_v2, **options):
            return combine(*args, **options) * (1 + (rank == 1))
        with {fault}:
            sound, said = checked()
        outcome = on_a_card(layer, sound, mesh, node, device, [2, 1, 3])
        said, [sound.dispatch.all_to_all, bool(sound.dispatch.fused)], outcome
    """):
        assert words in note and methods == left and miss < 4e-3


@fused.can_simulate
@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("send(ids=ids * 0)", "must not choose an expert twice"),
        ("send(x_active_mask=torch.tensor([False, True]).to(device))", "active rows must come first"),
        ("send(x=x[: 1 + rank % 2], ids=ids[: 1 + rank % 2])", "must have the same BS"),
        ("with mock.patch.dict(os.environ, HCCL_BUFFSIZE='0'): send()", "HCCL_BUFFSIZE is too SMALL"),
        ("dist.all_reduce(x, group=handle)", "must carry nothing else"),
        ("kernels.capture(lambda: mesh.experts.all_to_all(x, [1, 1, 0], [1, 1, 0]))", "a capture would freeze"),
    ],
)
def test_the_simulator_refuses_what_hccl_forbids(everywhere, call, words):
    for refusal in everywhere(f"""
        name = kernels.dispatch.fused.connected(handle := dist.new_group(), None).communicator
        x, ids, _ = (each.to(device) for each in layer.rows(2, 0))
        def send(x=x, ids=ids, **options):
            ops.npu_moe_distribute_dispatch_v2(x, ids.int(), name, 3, rank, 9, **options)
        try:
            {call}
        except RuntimeError as error:
            refusal = str(error)
        refusal
    """):
        assert words in refusal


@fused.can_simulate
def test_a_models_own_shape_is_checked_and_its_graphs_record_mc2(everywhere, tiny):
    folder = tiny("mixtral", hidden_size=1024, head_dim=16, num_hidden_layers=1)
    for notes, calls in everywhere(f"""
        from polystage.engine.model_runner import ModelRunner
        from polystage.engine.request import EngineConfig
        from polystage.models.registry import open_model
        from polystage.models.weight_builder import ModelContext
        from polystage.placement.kernel_trace import FrameLimits, ParallelConfig, Shard, check_config

        stage, limits = open_model({str(folder)!r}).main, EngineConfig(128, 2, 8, 128, 4)
        parallel = ParallelConfig(data=3, expert_parallel=True)
        shard = Shard(card, "float16", "expanded", parallel, rank, None, limits, FrameLimits(0, 0, 0))
        sound, said = verified_dispatch(shard.kernels, mesh, check_config(stage, shard, device), dist.new_group)
        model, builder = stage.build(ModelContext(device, torch.float16, sound, mesh))
        builder.load()
        node.fused_calls.clear()
        said + ModelRunner(model, builder, limits).record(), fused_calls()
    """):
        assert not notes and calls.keys() == MC2.keys()


@fused.can_simulate
def test_gloo_and_shared_memory_give_the_same_bits_by_either_method(everywhere):
    for misses, same in everywhere("""
        from polystage.platforms.collectives import Mesh
        cpu, handle, wide = registry.get_platform("cpu"), dist.new_group(backend="gloo"), Layer()
        host, routed, got = cpu.kernels(cpu.discover()[0].card), wide.rows(1 + 4 * rank, rank), []
        for one_host in (False, True):
            across = Mesh(data=(group := cpu.group(handle, one_host)), experts=group)
            for most in (9, 100):
                with across.rows.agreed([most]):
                    got.append(wide.dispatcher(host, across)(*routed))
        [wide.miss(each, *routed) for each in got], all(each.equal(got[0]) for each in got)
    """):
        assert max(misses) < 1e-5 and same


@pytest.mark.parametrize(
    ("a3", "changes", "buffer", "most"),
    [
        (False, {}, None, 28),  # (200 / 2 - 2) MiB / (32 ranks * 8 experts * 14,336 bytes)
        (False, {}, "4096", 256),
        (True, {}, "1024", 136),  # 512 MiB / (256 * 14,848 + 9 * 14,336)
        (False, {"ranks": 8}, None, 0),
        (False, {"ranks": 48}, None, 0),
        (False, {"ranks": 16, "per_rank": 25}, None, 0),
        (False, {"hidden": 8192}, None, 0),
        (True, {"hidden": 512}, None, 0),
        (True, {"top_k": 17}, None, 0),
        (True, {"dtype": torch.float32}, None, 0),
    ],
)
def test_mc2_applies_where_huawei_says(monkeypatch, a3, changes, buffer, most):
    monkeypatch.setenv("HCCL_BUFFSIZE", buffer or "")
    config, shape = dispatch_config(a3), DEEPSEEK._replace(**changes)
    assert config.fused.most_rows(shape) == most
    assert config.method(2 * most + 1, 2, shape) is not Method.FUSED
    assert config.method(1, 2, shape) is (Method.FUSED if most else Method.ALL_GATHER)
    assert config.method(257, 2, shape) is (Method.ALL_TO_ALL if a3 else Method.ALL_GATHER)
