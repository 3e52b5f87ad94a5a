"""KV transfers among a simulated 910B, a simulated P800 and the CPU, each with its own layouts."""

import contextlib

import pytest

from polystage.actors.protocol import wire
from polystage.actors.worker.kv_connector.consumer import Consumer
from polystage.actors.worker.kv_connector.producer import Producer
from polystage.engine.request import Request
from tests.support import fused
from tests.support.engines import prompt, small_limits, small_windows
from tests.support.kv_transfer import alone, joined, legs, replica

pytestmark = fused.can_simulate
REQUEST = Request("a", prompt(140), 2, top_logprobs=1)
_START = """
from polystage.actors.protocol import wire
from polystage.engine.model_runner import ModelRunner
from polystage.models.registry import open_model
from polystage.models.weight_builder import ModelContext
from tests.support.kv_transfer import Consumer, Engine, Producer, poison

model, builder = open_model({folder!r}).stages["language"].build(ModelContext(device, float16, fast))
for parameter in builder.parameters:
    parameter.load()
limits = wire.decode({limits!r})
poison(runner := ModelRunner(model, builder, limits))
engine = Engine({kind}, [runner], limits)
wire.encode(engine.endpoint).hex()
"""
_RUN = """
engine.inbox.put(wire.decode({request!r}))
engine.run(lambda: engine.finished("a"))
engine.close()
wire.encode(engine.outputs["a"]).hex()
"""
_LATENTS = """
import numpy as np
from polystage.platforms.reference.latent_attention import LatentCacheSpec
from polystage.platforms.reference.paged_attention import AttentionMetadata

torch.manual_seed(0)
layout, slots = AttentionMetadata(np.array([0]), np.array([5]), np.array([[1]])), ints(*range(128, 133), dtype=int64)
keys, latents = torch.randn(5, 128).bfloat16(), torch.randn(5, 576).bfloat16()
first, second = (fast.latents(LatentCacheSpec(2, 512, 64, 128), 2, 128, bfloat16, device) for _ in range(2))
index, rows = fast.latents.index(layout, 128, device), latents.to(device).split([512, 64], 1)
first.select(ones(5, 2, 128, dtype=bfloat16), ones(5, 2, dtype=bfloat16), keys.to(device), index, 4)
first.attend(ones(5, 2, 512, dtype=bfloat16), ones(5, 2, 64, dtype=bfloat16), *rows, index, 0.1)
second.scatter(slots, parts := first.gather(slots))
assert torch.equal(parts[0].cpu()[:, 0], latents)
torch.testing.assert_close(parts[1].cpu()[:, 0], keys, rtol=0, atol=0.04)
assert torch.equal(*(each.index_keys[128:133].cpu() for each in (first, second)))
assert all(torch.equal(one.cpu(), other.cpu()) for one, other in zip(parts, second.gather(slots)))

str(first.index_keys.dtype)
"""
_PAGES_AND_MEMORIES = """
from tests.support.kv_layouts import check_memories, check_pages

check_pages(fast, device, bfloat16, "auto", size=128, block_size=128)
for dtype, sizes in ((bfloat16, (16, 32)), (bfloat16, (128, 128)), (float32, (128, 128))):
    check_memories(fast, device, dtype, *sizes)
"""


@pytest.fixture(scope="module")
def on():
    with fused.ranks() as rank:
        yield rank


def start(rank, kind, folder, limits):
    source = _START.format(folder=str(folder), limits=wire.encode(limits), kind=kind.__name__)
    return wire.decode(bytes.fromhex(rank(source, keep=True)))


@pytest.mark.parametrize(
    ("name", "limits", "sender", "receiver"),
    [
        ("gemma3", small_windows(11, spare=2), fused.ASCEND, fused.KUNLUN),
        ("gemma3", small_windows(11, spare=2), "cpu", fused.ASCEND),
        ("ernie-moe", {}, fused.KUNLUN, fused.ASCEND),
        ("deepseek-v3", {}, fused.ASCEND, fused.KUNLUN),
        ("qwen3.5", {}, fused.KUNLUN, "cpu"),
        ("qwen3", {"kv_cache_dtype": "int8"}, fused.ASCEND, "cpu"),
        ("qwen3", {"kv_cache_dtype": "fp8"}, "cpu", fused.ASCEND),
    ],
)
def test_a_prompt_from_one_vendor_is_answered_by_another(tiny, on, name, limits, sender, receiver):
    folder, sizes = tiny(name), limits | {"max_model_len": 256}
    on_cards, outputs = small_limits(**sizes | {"block_size": 128, "blocks": 4, "steps_in_flight": 2}), {}
    with contextlib.ExitStack() as stack:
        hosts, endpoints = {}, []
        for kind, side in ((Producer, sender), (Consumer, receiver)):
            if side == "cpu":
                [hosts[side]] = stack.enter_context(replica(kind, folder, **sizes))
            endpoints.append(hosts[side].endpoint if side in hosts else start(on(side), kind, folder, on_cards))
        for side, leg in zip((sender, receiver), legs(REQUEST, endpoints[0]), strict=True):
            hosts[side].inbox.put(leg) if side in hosts else on(side).send(_RUN.format(request=wire.encode(leg)))
        for side in (sender, receiver):
            if side in hosts:
                hosts[side].answer("a")
            outputs["a"] = hosts[side].outputs["a"] if side in hosts else wire.decode(bytes.fromhex(on(side).receive()))
    tokens, [logprobs] = alone(folder, REQUEST, **sizes)
    assert outputs["a"][0].transferred == 139
    assert joined(outputs, [REQUEST], "tokens") == tokens
    assert joined(outputs, [REQUEST], "logprobs") == [[pytest.approx(row, abs=0.03) for row in logprobs]]


@pytest.mark.parametrize(("card", "keys"), [(fused.ASCEND, "torch.bfloat16"), (fused.KUNLUN, "torch.int8")])
def test_full_size_latents_leave_in_the_references_layout(on, card, keys):
    assert on(card)(_LATENTS) == keys


@pytest.mark.parametrize("card", [fused.ASCEND, fused.KUNLUN])
def test_so_do_pages_and_memories_of_the_sizes_that_the_vendors_operators_take(on, card):
    on(card)(_PAGES_AND_MEMORIES)
