"""The real platform code and the real engine on simulated cards, and everything those cards refuse."""

import itertools

import pytest
import torch
from torch.utils import backend_registration

from polystage.engine.request import Request, SamplingParams
from polystage.platforms.cards import GIB, Device
from polystage.platforms.cpu.platform import CPU
from polystage.platforms.errors import PolystageError
from polystage.platforms.registry import catalogue
from polystage.platforms.simulator import check, simulate
from tests.support.drama import write_drama
from tests.support.engines import answers, load_once, make_engine, prompt
from tests.support.simulated import Rank, SnippetError
from tests.support.tiny import greedy, reference

_NEEDED = "_setup_privateuseone_for_python_backend"
pytestmark = pytest.mark.skipif(not hasattr(backend_registration, _NEEDED), reason="this torch cannot simulate")

ASCEND, KUNLUN, T4, H100, SMALL = "ascend-910b", "kunlun-p800", "nvidia-t4", "nvidia-h100", "ascend-310p"
VENDORS = [ASCEND, KUNLUN, T4]
# Each has its node's ids, its own, and the mask as Ray left it.
RANKS = {
    ASCEND: (ASCEND, "4567", "5", {"ASCEND_RT_VISIBLE_DEVICES": "6,7,4,5"}),
    KUNLUN: (KUNLUN, "0123", "1", {}),
    T4: (T4, "4567", "5", {}),
    H100: (H100, ["GPU-aa", "GPU-bb"], "GPU-bb", {"CUDA_VISIBLE_DEVICES": "GPU-bb"}),
    SMALL: (SMALL, "0123", "2", {"ASCEND_RT_VISIBLE_DEVICES": "2"}),
    **{f"{name} peer": (name, "01", "0", {}) for name in VENDORS},
}


@pytest.fixture(scope="module")
def on():
    started = {}

    def rank(name):
        if name not in started:
            *where, environment = RANKS[name]
            started[name] = Rank(*where, **environment)
        return started[name]

    yield rank
    for each in started.values():
        each.close()


@pytest.mark.parametrize(
    ("name", "device", "ids"),
    [
        (ASCEND, "npu:1", list("4567")),
        (KUNLUN, "cuda:1", list("0123")),
        (T4, "cuda:1", list("4567")),
        (H100, "cuda:0", ["GPU-bb"]),
        (SMALL, "npu:0", ["2"]),
    ],
)
def test_a_rank_finds_its_node_and_uses_exactly_its_card(on, name, device, ids):
    found = on(name)("""
        before = {each.id: each.capacity for each in registry.discover()}
        free, x = platform.free_memory(device), torch.empty(1 << 30, dtype=torch.uint8, device=device.type)
        after = registry.discover()
        dict(
            device=[str(device), str(x.device), x.is_cuda],
            cards=[each.card.name for each in after],
            taken={each.id: before[each.id] - each.capacity for each in after},
            fall=free - platform.free_memory(device),
            mismatches=[line for each in registry.platforms() for line in each.mismatches()],
        )
    """)
    assert found == {
        "device": [device, device, "cuda" in device],
        "cards": [name] * len(ids),
        "taken": {each: GIB * (each == RANKS[name][2]) for each in ids},
        "fall": GIB,
        "mismatches": [],
    }


@pytest.mark.parametrize(
    ("name", "dtype", "text"),
    [
        (T4, "bfloat16", "not implemented for 'BFloat16'"),
        (SMALL, "bfloat16", "EZ1001: self not implemented for DT_BFLOAT16"),
        *((ASCEND, dtype, "EZ1001") for dtype in ("float8_e4m3fn", "float64", "complex64")),
        *((KUNLUN, dtype, "not implemented for") for dtype in ("float8_e5m2", "float64", "complex64")),
    ],
)
def test_a_missing_dtype_is_refused_however_it_arrives(on, name, dtype, text):
    for source in (
        "torch.empty(2, dtype=torch.{}, device=device)",
        "torch.ones(2).to(torch.{}).to(device)",
        "with torch.inference_mode(): torch.ones(2, device=device).to(torch.{})",
    ):
        refusal = on(name).refusal(source.format(dtype))
        assert text in refusal.text and refusal.severity == "none" and "--dtype" in refusal.remedy


def test_float8_is_stored_on_nvidia_multiplied_on_an_h100_and_never_copied_to_ascend(on):
    eight = "x = torch.ones(16, 16).to(torch.float8_e4m3fn)\n"
    assert on(T4)(eight + "x.to(device).double().sum().item()") == 256
    product = eight + "x, one = x.to(device), torch.ones((), device=device)\n"
    product += "torch._scaled_mm(x, x.T, one, one, out_dtype=torch.float32)[0, 0].item()"
    assert on(H100)(product) == 16
    assert "compute capability" in on(T4).refusal(product).text
    assert "DT_FLOAT8" in on(ASCEND).refusal(eight + "torch.empty(16, 16, device=device).copy_(x)").text


@pytest.mark.parametrize("name", VENDORS)
@pytest.mark.parametrize("inference", [False, True])
def test_device_mix_ups_are_refused(on, name, inference):
    start = f"""with torch.inference_mode({inference}):
        host, x, other = torch.ones(2), torch.ones(2, device=device), torch.ones(2, device=device.type + ":0")
        """
    for source in (
        "x + host",
        "host.add_(x)",
        "torch.tensor(1.0).add_(x.sum())",
        "torch.cat([x, host])",
        "torch.nn.functional.linear(x, host[None])",
        "host[x.long()]",
        "x.index_select(0, host.long())",
        "x[x.long()] = host",
        "x * other",
    ):
        assert "Expected all tensors to be on the same device" in on(name).refusal(start + source).text, source
    assert on(name).refusal(start + "x.numpy()").kind == "TypeError"
    allowed = "y = (x[host.long()] * torch.tensor(2.0) + other.to(device) + host.type_as(x))[[1, 0]]; y[0] = 7\n"
    assert on(name)(start + allowed + "y.tolist()") == [7, 4]


@pytest.mark.parametrize(("name", "text"), [(SMALL, "107001"), (H100, "invalid device ordinal")])
def test_a_card_outside_the_mask_is_refused(on, name, text):
    for source in ("vendor.set_device(1)", "torch.ones(2).to(device.type + ':1')"):
        refusal = on(name).refusal(source)
        assert text in refusal.text and refusal.severity == "process" and "VISIBLE_DEVICES" in refusal.remedy
    assert on(name).refusal("platform.activate('3')").kind == "PolystageError"


def test_an_ascend_mask_that_does_not_ascend_hides_every_card(on):
    counts = on(ASCEND)("""
        from unittest import mock
        from polystage.platforms.simulator.node import SimulatedNode
        counts = []
        for mask in ("0,1", "1,0", "1,1"):
            with mock.patch.dict(os.environ, ASCEND_RT_VISIBLE_DEVICES=mask):
                counts.append(len(SimulatedNode(platform, [Device(card, each, 1) for each in "01"]).visible()))
        counts
    """)
    assert counts == [2, 0, 0]


def test_cuda_is_refused_on_ascend_and_its_capability_on_kunlun(on):
    assert on(ASCEND)("torch.cuda.is_available(), torch.npu.get_device_capability()") == [False, None]
    for source in ("torch.cuda.get_device_capability()", "torch.cuda.mem_get_info()", "torch.ones(1).cuda()"):
        assert "not compiled with CUDA" in on(ASCEND).refusal(source).text
    assert on(KUNLUN)("torch.cuda.is_available(), registry.get_platform('nvidia').discover()") == [True, []]
    for query in ("get_device_capability()", "get_device_properties(0)", "is_bf16_supported()"):
        assert "took this card for NVIDIA's" in on(KUNLUN).refusal(f"torch.cuda.{query}").remedy
    assert on(T4)("torch.cuda.get_device_capability(), str(torch.ones(1).cuda().device)") == [[7, 5], "cuda:1"]


def test_activation_keeps_float32_whole(on):
    assert on(H100)("torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32") == [False, False]
    assert on(ASCEND)("torch.npu.matmul.allow_hf32, torch.npu.conv.allow_hf32") == [False, False]


@pytest.mark.parametrize(("name", "text"), [(ASCEND, "NPU"), (KUNLUN, "CUDA"), (H100, "CUDA")])
def test_a_card_fills_up_without_filling_the_host(on, name, text):
    fill = "cache = torch.empty(platform.free_memory(device) - 4096, dtype=torch.uint8, device=device)\n"
    grown, last = on(name)(
        "import psutil; before = psutil.Process().memory_info().rss\n"
        + fill
        + "cache[-2:] = 3; views = cache.split(1 << 30); fits = torch.ones(1000, device=device)\n"
        + "psutil.Process().memory_info().rss - before, views[-1][-2:].tolist()"
    )
    assert grown < 64 << 20 and last == [3, 3]
    for source in (
        "torch.ones(1 << 40, device=device)",
        fill + "torch.ones(2000).to(device)",
        fill + "torch.ones(600, device=device) + 1",
    ):
        refusal = on(name).refusal(source)
        assert (refusal.kind, refusal.severity) == ("OutOfMemoryError", "memory")
        assert refusal.text.startswith(f"{text} out of memory. Tried to allocate")
    assert on(name)("card.memory - platform.free_memory(device)") == 0


@pytest.mark.parametrize("name", [ASCEND, T4])
def test_torch_modules_run_on_a_card(on, name):
    assert on(name)("""
        from torch import nn
        with torch.no_grad():
            net = nn.Sequential(nn.Conv1d(2, 4, 3), nn.LayerNorm(8), nn.TransformerEncoderLayer(8, 2, 16)).eval()
            x = torch.randn(2, 10)
            expected = net(x)
            y = net.to(device).half()(torch.tensor(x.tolist(), device=device).half()).unsqueeze_(0)
        y.shape == (1, 4, 8) and y.device == device and torch.allclose(y[0].cpu().float(), expected, atol=0.05)
    """)


@pytest.mark.parametrize("name", [ASCEND, KUNLUN])
def test_what_libraries_do_besides_operators_works(on, name):
    assert on(name)("""
        import torch._dynamo
        x = torch.zeros(2, device=device)
        x.data = x.new_tensor([1, 2, 3])
        x.device == device, x.tolist(), f"{x[1]:.2f}"
    """) == [True, [1, 2, 3], "2.00"]


@pytest.mark.parametrize("inference", [False, True])
def test_every_kind_of_wait_for_the_card_is_counted(on, inference):
    waiting = ["x.cpu()", "x.tolist()", "x[0].item()", "bool(x[0])", "x.nonzero()", "x[x > 0]", "torch.where(x > 0)"]
    waiting += ["torch.ones(2).copy_(x)", "x.repeat_interleave(x.long())", "x.equal(x)", "vendor.synchronize()"]
    others = ["x + 1", "x[x.long()]", "x.repeat_interleave(2)", "torch.ones(2).to(device)", "x.to(device).half()"]
    counts = on(T4)(f"""
        counts = []
        with torch.inference_mode({inference}):
            x = torch.ones(2, device=device)
            for source in {waiting + others}:
                before = node.host_reads
                eval(source)
                counts.append(node.host_reads - before)
        counts
    """)
    assert counts == [1] * len(waiting) + [0] * len(others)


_ENGINE = """
from polystage.engine.request import Request, SamplingParams
from polystage.models.registry import open_model
from polystage.models.weight_builder import ModelContext
from tests.support.engines import answers, make_engine

stage = open_model({folder!r}).stages["language"]
model, builder = stage.build(ModelContext(device, getattr(torch, {dtype}), platform.kernels(card)))
for parameter in builder.parameters:
    parameter.load()
engine = make_engine((model, builder), steps_in_flight=2, max_num_batched_tokens=24)
"""


@pytest.mark.parametrize(("name", "model"), [*itertools.product(VENDORS, ["qwen3", "qwen3-moe"]), (KUNLUN, "qwen3.5")])
def test_the_engine_gives_the_tokens_of_transformers(on, tiny, name, model):
    sampling = SamplingParams(0.9, top_k=20, top_p=0.9, repetition_penalty=1.3, frequency_penalty=0.4, seed=5)
    requests = [Request("a", prompt(30), 8), Request("b", prompt(5, 1), 8), Request("c", prompt(9, 2), 8, sampling)]
    expected = [greedy(reference(tiny(model)), each.prompt, 8) for each in requests[:2]]
    # Transformers draws differently, so the sampled request is compared with the engine on the host.
    expected += answers(make_engine(load_once(tiny(model), "reference")), requests[2])
    start = _ENGINE.format(folder=str(tiny(model)), dtype="'float32'")
    assert on(name)(f"{start}answers(engine, *{requests})") == expected


@pytest.mark.parametrize("name", VENDORS)
def test_a_decode_step_waits_for_the_card_once(on, tiny, name):
    start = _ENGINE.format(folder=str(tiny("granite")), dtype="card.dtypes[0]")
    steps = """
engine.add(Request("a", [1, 2, 3], 9))
engine.add(Request("b", [4, 5], 9, SamplingParams(0.9, top_k=20, top_p=0.9, min_p=0.01)))
reads = []
for _ in range(4):
    before = node.host_reads
    assert [len(output.tokens) for output in engine.step()] == [1, 1]
    reads.append(node.host_reads - before)
reads
"""
    assert on(name)(start + steps) == [1] * 4


def test_a_frame_of_drama_waits_for_the_card_once(on, tmp_path):
    reads = on(ASCEND)(f"""
        from polystage.engine.request import Request, SamplingParams
        from polystage.models.families.drama.token_layout import SAMPLING
        from polystage.models.weight_builder import ModelContext
        from tests.support.drama import token_stage
        from tests.support.engines import make_engine

        stage = token_stage({str(write_drama(tmp_path))!r})
        model, builder = stage.build(ModelContext(device, torch.bfloat16, platform.kernels(card), weights="packed"))
        builder.load()
        engine, reads = make_engine((model, builder)), []
        engine.add(Request("a", [1] * 12, 9, SamplingParams(**SAMPLING), phases=stage.rows.phases))
        engine.add(Request("b", [4, 5], 9))
        for _ in range(2):
            before = node.host_reads
            assert [len(output.codes[0]) for output in engine.step()] == [10, 10]
            reads.append(node.host_reads - before)
        reads
    """)
    assert reads == [1, 1]


@pytest.mark.parametrize("name", [*VENDORS, SMALL])
def test_the_self_check_passes_in_every_dtype_of_the_card(on, name):
    faults = on(name)("""
        from polystage.platforms.selfcheck import PROBES, CheckConfig, compare
        dtypes = [getattr(torch, each) for each in card.dtypes]
        benches = [CheckConfig(device, each, each, card.block_size) for each in dtypes]
        [compare(probe, platform.kernels(card), bench) for probe in PROBES for bench in benches]
    """)
    assert set(faults) == {None}


@pytest.mark.parametrize(("name", "lacking"), [(ASCEND, "uint8"), (KUNLUN, "int8"), (T4, "int16")])
def test_collectives_join_two_cards(on, tmp_path, name, lacking):
    ranks = [on(name), on(f"{name} peer")]

    def together(source, keep=False):
        for number, rank in enumerate(ranks):
            rank.send(source.replace("RANK", str(number)), keep)
        return [rank.receive() for rank in ranks]

    joined = f"""
        import datetime, torch.distributed as dist
        store, timeout = dist.FileStore({str(tmp_path / "store")!r}, 2), datetime.timedelta(seconds=60)
        dist.init_process_group(platform.backend, store=store, rank=RANK, world_size=2, timeout=timeout)
        inner, first, hosts = dist.new_group([0, 1]), dist.new_group([0]), dist.new_group(backend="gloo")
        dist.get_backend(inner) == platform.backend
    """
    assert together(joined, keep=True) == [True, True]
    results = together("""
        results = []
        for group, waiting in ((None, False), (inner, True)):
            with torch.inference_mode(waiting):
                summed, sent, own = (torch.full((1,), RANK + 1.0, device=device).half() for _ in range(3))
                parts = torch.empty(2, 1, dtype=torch.float16, device=device)
                works = [
                    dist.all_reduce(summed, group=group, async_op=waiting),
                    dist.broadcast(sent, 1, group=group, async_op=waiting),
                    dist.all_gather(list(parts), own, group=group, async_op=waiting),
                ]
                assert not waiting or all(work.wait() and work.is_completed() for work in works)
                results.append(torch.cat([summed, sent, *parts]).tolist())
        dist.barrier()
        host = torch.ones(1)
        dist.all_reduce(host, group=hosts)
        results + host.tolist()
    """)
    assert results == [[[3, 2, 1, 2], [3, 2, 1, 2], 2]] * 2
    for source in (
        "dist.all_reduce(torch.ones(1))",
        "dist.broadcast(torch.ones(1), 0, group=inner)",
        "dist.all_gather([torch.ones(1)] * 2, torch.ones(1, device=device))",
        "dist.all_reduce(torch.ones(1, device=device), group=hosts)",
    ):
        assert "No backend type associated with device type" in ranks[0].refusal(source).text
    refusal = ranks[0].refusal(f"dist.all_reduce(torch.ones(1, dtype=torch.{lacking}, device=device))")
    assert "data type" in refusal.text and "--dtype" in refusal.remedy


def test_a_process_is_simulated_once(on):
    with pytest.raises(SnippetError, match="Simulate in a new one"):
        on(T4)("simulate([Device(card, '0', 1)])")


@pytest.mark.parametrize("cards", [[], [CPU], [catalogue()[ASCEND], catalogue()[T4]]])
def test_a_node_has_one_vendor(cards):
    with pytest.raises(PolystageError, match="one of ascend, kunlun, nvidia"):
        check([Device(card, str(number), 1) for number, card in enumerate(cards)])


def test_an_old_torch_is_refused(monkeypatch):
    monkeypatch.delattr(backend_registration, _NEEDED)
    with pytest.raises(PolystageError) as caught:
        simulate([Device(catalogue()[T4], "0", 1)])
    assert f"cannot run on torch {torch.__version__}" in str(caught.value)
