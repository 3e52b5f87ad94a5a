"""Our calls to torch_npu against the real wheels. Every test on a rank from ``fused.ranks`` is held to them as well."""

import ast

import pytest

from polystage.platforms.ascend import releases
from tests.support import fused, torch_npu_wheels
from tests.support.fused import ASCEND

_MISSING = "needs torch_npu's wheels: run python -m tests.support.torch_npu_wheels"
pytestmark = [fused.can_simulate, pytest.mark.skipif(not torch_npu_wheels.downloaded(), reason=_MISSING)]


@pytest.fixture(scope="module")
def npu():
    with fused.ranks() as rank:
        yield rank(ASCEND)


def test_each_supported_release_takes_every_call_of_the_self_check(npu):
    reached = set()
    for release in releases.TORCH_NPU:
        notes, called = npu(f"""
            node.fused_calls.clear()
            with cann.installed({release}):
                config = CheckConfig(device, bfloat16, bfloat16, card.block_size, EVERY_FORM)
                notes = verified_kernels(fast, config)[1]
                from tests.support.dispatch import among_sixteen
                assert among_sixteen(fast, device) < 4e-3  # the check of MC2 needs peers
            notes, list(node.fused_calls)
        """)
        assert not [note for note in notes if "failed" in note or "differs" in note], release
        reached |= set(called)
    assert reached == set(npu("[name for name in vars(ops) if name.lstrip('_').startswith('npu_')]"))


@pytest.mark.parametrize("release", [releases.OLDEST, releases.NEWEST])
def test_the_simulators_torch_npu_module_invents_no_name(npu, release):
    tree = ast.parse(torch_npu_wheels.Wheel(release).read("npu/__init__.py"))
    real = {each.id for each in ast.walk(tree) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    real |= {each.name for each in ast.walk(tree) if isinstance(each, ast.alias | ast.FunctionDef | ast.ClassDef)}
    real |= {each.value for each in ast.walk(tree) if isinstance(each, ast.Constant)}  # those in __all__
    assert {name for name in npu("list(vars(vendor))") if not name.startswith("_")} <= real


@pytest.mark.parametrize(
    ("release", "call", "words"),
    [
        ((8, 3), "'npu_scatter_pa_kv_cache', [x] * 5, {'cache_mode': 'Norm'}, None", "cache_mode"),
        ((8, 3), "'npu_lightning_indexer', [x] * 3, {}, x", "no attribute 'npu_lightning_indexer'"),
        ((9, 1), "'npu_swiglu', [x, 'last'], {}, x", "Expected a value of type 'int'"),
        ((9, 1), "'npu_swiglu', [x], {}, x", "gives torch.float16 [2, 4], not torch.float16 [2, 8]"),
    ],
)
def test_a_call_that_a_release_would_not_take_is_caught(npu, release, call, words):
    refusal = npu.refusal(f"""
        from tests.support.torch_npu_wheels import Wheel
        x = ones(2, 8)
        Wheel({release}).check({call})
    """)
    assert refusal.kind == "AssertionError" and words in refusal.text
