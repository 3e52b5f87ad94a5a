"""Rebalancing between two simulated cards, whose graphs hold the addresses of weights in their vendors' layouts."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import fused, modelslim
from tests.support.quantized import write_twins
from tests.support.simulated import Rank

pytestmark = fused.can_simulate
_START = """
from dataclasses import replace
from polystage.engine.model_runner import ModelRunner
from polystage.engine.request import EngineConfig, Request
from polystage.engine.token_engine import TokenEngine
from polystage.models.registry import open_model
from polystage.models.weight_builder import ModelContext
from polystage.platforms.eplb_config import EplbConfig
from polystage.platforms.forward_rows import ForwardRows
from tests.support.dispatch import join
from tests.support.engines import answers, prompt
from tests.support.eplb import reading_inline

joined = join(platform, {store!r}, device.index, 2)

def serve(folder):
    mesh = replace(joined, eplb=EplbConfig(64, 12, 2), rows=ForwardRows())
    ctx = ModelContext(device, torch.float16, platform.kernels(card), mesh, "packed")
    model, builder = open_model(folder).stages["language"].build(ctx)
    builder.load()
    limits = EngineConfig(64, 4, 32, card.block_size, 8, steps_in_flight=2, prefix_caching=False)
    with reading_inline():
        runner = ModelRunner(model, builder, limits)
    assert runner.record() == [] and runner._graphs
    assert all(stack.matrix.native for each in builder.expert_maps for stack in each.stacks)
    drains, before_step = [], runner.balancer.before_step

    def watched(warm_up):
        node.mark()
        before_step(warm_up)
        drains.append(node.reached == node.queued)

    runner.balancer.before_step = watched
    engine = TokenEngine(runner, limits)
    for _ in range(2):
        tokens = answers(engine, *(Request(str(n), prompt(9, n + 3 * device.index), 15) for n in range(3)))
        report = runner.balancer.report()
        yield tokens, report.moves, sum(report.rows["0"]), sum(drains)
"""
SIZES = {"num_hidden_layers": 1, "mlp_only_layers": (), "head_dim": 64, "moe_intermediate_size": 64, "num_experts": 5}


@pytest.fixture(scope="module", params=[fused.ASCEND, fused.KUNLUN])
def both(request, tmp_path_factory):
    """Runs a snippet on both ranks, and gives their values."""
    with ThreadPoolExecutor(2) as pool:
        ranks = list(pool.map(lambda card: Rank(request.param, "01", card), "01"))
        try:
            run = lambda source, keep=False: list(pool.map(lambda each: each(source, keep), ranks))  # noqa: E731
            run(_START.format(store=str(tmp_path_factory.mktemp("ranks") / "store")), keep=True)
            yield run
        finally:
            for each in ranks:
                each.close()


@pytest.fixture(scope="module")
def quantized(tiny, tmp_path_factory):
    @functools.cache
    def write(scheme):
        plain, folder = tiny("qwen3-moe", **SIZES), tmp_path_factory.mktemp(scheme)
        if scheme == "gptq":
            return write_twins(plain, folder, scheme)[0]
        modelslim.write_export(plain, folder, {r"experts\.": modelslim.dynamic})
        return folder

    return write


@pytest.mark.parametrize("scheme", ["w8a8", "gptq"])
def test_replayed_steps_give_the_same_tokens_after_experts_have_moved(both, quantized, scheme):
    for (wanted, none, rows, drains), (tokens, moves, _, _) in both(f"list(serve({str(quantized(scheme))!r}))"):
        assert tokens == wanted and not none and moves
        # Twelve steps have been added up: each group's three prompts and eleven tokens of each, but no padding.
        assert rows == 2 * 3 * (9 + 11) * 2 and not drains


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_a_graph_sees_a_rewritten_slot_as_if_it_had_been_loaded_so(both, mode):
    """The first int4 weights have the zeros that Kunlun's operator assumes, and the new ones do not."""
    assert all(
        both(f"""
        from polystage.models.checkpoint.online_quantization import ROUNDED, quantize
        from polystage.platforms.reference.matrix import MatrixSpec

        torch.manual_seed(0)
        kernels, blocks = platform.kernels(card), [quantize({mode!r}, torch.randn(256, 256) / 16) for _ in range(3)]
        for each in blocks[:2] if {mode!r} == "int4" else ():
            each.zeros.fill_(128)

        def stack(*held):
            spec = MatrixSpec(256, 256, ROUNDED[{mode!r}], 2, routed=True, movable=True)
            matrix = kernels.matrix(spec, torch.float16, device)
            for slot, expert in enumerate(held):
                matrix.write(slot, 0, blocks[expert])
            return matrix

        with torch.inference_mode():
            given = [x.to(device) for x in (torch.randn(2, 256).half(), torch.arange(2)[:, None], torch.ones(2, 1))]
            matrix, out, same = stack(0, 1), torch.empty_like(given[0]), []
            replay = kernels.capture(lambda: out.copy_(matrix.experts(matrix, *given)))
            for expert in (2, 1):
                matrix.write(0, 0, blocks[expert])
                replay()
                loaded = stack(expert, 1)
                same.append(torch.equal(out.cpu(), loaded.experts(loaded, *given).cpu()))
        all(same)
        """)
    )


def test_a_row_that_has_overflowed_may_have_any_ids(both):
    for slots, counts in both("""
        from polystage.models.checkpoint.weights import Checkpoint
        from polystage.models.layers.expert_map import ExpertMap
        from polystage.models.weight_builder import WeightBuilder

        mesh = replace(joined, eplb=EplbConfig(), rows=ForwardRows())
        ctx = ModelContext(device, torch.float16, platform.kernels(card), mesh)
        slots = ExpertMap(WeightBuilder(Checkpoint(None, torch.float16), ctx), 4)
        slots.place(slots.placement[::-1].copy())
        slots.counts = torch.zeros(4, device=device)
        found = slots(torch.tensor([[-1, 1 << 20], [1, 2]], dtype=torch.int32).to(device))
        found.cpu().tolist(), slots.counts.cpu().tolist()
    """):
        assert set(slots[0]) <= {0, 1, 2, 3} and slots[1] == [2, 1] and counts[1:3] == [1, 1]


@pytest.mark.parametrize("fault", ["counts.scatter_add_(0, ids, amounts).cpu()", "counts.scatter_(0, ids, amounts)"])
def test_a_card_that_cannot_count_by_scattering_keeps_its_graphs(both, fault):
    """The first is right until it is captured, as is an operator that a vendor leaves to the host."""
    for (note,), kept in both(f"""
        from polystage.platforms.kernels import Kernels
        from polystage.platforms.selfcheck import CheckConfig, compare, verified_kernels

        fast = platform.kernels(card)
        given = Kernels(pages=fast.pages, capture=fast.capture, count=lambda counts, ids, amounts: {fault})
        config = CheckConfig(device, torch.float16, torch.float16, card.block_size, frozenset(["count"]))
        kernels, notes = verified_kernels(given, config)
        notes, kernels == replace(given, count=Kernels().count) and not compare("capture", kernels, config)
    """):
        assert "fast count kernel" in note and kept
