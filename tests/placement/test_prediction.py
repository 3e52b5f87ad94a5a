"""The step-time model, against figures worked out from the published sizes, and the steady state against a count."""

import math
import random
from dataclasses import replace

import pytest

from benchmarks.published import DEEPSEEK_V3, groups, laid_out, opened
from polystage.placement.load import Load
from polystage.placement.prediction import Engines, predict, predict_decode
from polystage.placement.step_time import Step
from polystage.platforms import host_speed
from polystage.platforms.parallel_config import ParallelConfig
from polystage.platforms.registry import catalogue
from tests.support.plans import LLAMA_8B

H100, A2, A3 = (catalogue()[name] for name in ("nvidia-h100", "ascend-910b", "ascend-910c"))
LLAMA_LAYERS = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14_336)  # weights
LLAMA_HEAD = 128_256 * 4096
EXPERT = 3 * 7168 * 2048
ONE = ParallelConfig()


@pytest.fixture(scope="module")
def llama():
    return opened(LLAMA_8B)


@pytest.fixture(scope="module")
def deepseek():
    return opened(DEEPSEEK_V3)


def engines(stage, card=H100, parallel=ONE, weights="expanded", **changes):
    return replace(laid_out(None, stage, card, weights, parallel, 2048), **changes)


def limited_by(timer, **figures):
    """The same on a card that has only these limits, and so slow that latencies do not count."""
    fast = dict.fromkeys(("memory_gb_s", "tflops_32", "tflops_16", "tflops_8", "link_gb_s", "network_gb_s"), 1e12)
    whole = dict.fromkeys(("memory_efficiency", "matmul_efficiency", "attention_efficiency"), 1)
    return replace(timer, speed=replace(timer.speed, **fast | whole | figures))


def bytes_read(timer, step):
    return limited_by(timer, memory_gb_s=1e-9).seconds(step)


def flops(timer, step):
    return limited_by(timer, tflops_16=1e-12, tflops_8=1e-12).seconds(step)


@pytest.mark.parametrize("tensor", [1, 4])
def test_a_decode_step_reads_a_ranks_weights_once_and_each_sequences_cache(llama, tensor):
    timer = engines(llama, parallel=ParallelConfig(tensor)).timer
    expected = 2 * (LLAMA_LAYERS + LLAMA_HEAD) + 3 * 20_000 * 32 * 2 * 1024 * 2
    assert bytes_read(timer, Step(3, 20_000)) == pytest.approx(expected / tensor, rel=0.01)


def test_a_prompt_multiplies_by_every_weight_and_attends_causally(llama):
    expected = 8192 * 2 * LLAMA_LAYERS + 2 * LLAMA_HEAD + 32 * 4 * 4096 * 8192**2 / 2
    assert flops(engines(llama).timer, Step(prefill=8192, prompt=8192)) == pytest.approx(expected, rel=1e-6)


def test_a_model_that_the_transformers_backend_cannot_cut_is_counted_whole():
    timer = engines(opened({"model_type": "gpt2", "torch_dtype": "bfloat16"})).timer
    assert bytes_read(timer, Step(1, 1)) == pytest.approx(2 * 768 * (12 * 12 * 768 + 50_257), rel=0.01)


def test_a_window_bounds_what_is_read():
    timer = engines(opened(LLAMA_8B | {"model_type": "mistral", "sliding_window": 1000})).timer
    added = bytes_read(timer, Step(1, 50_000)) - bytes_read(timer, Step(1, 400))
    assert added == pytest.approx(600 * 32 * 2 * 1024 * 2, rel=1e-3)


def test_tensor_ranks_send_two_ring_all_reduces_a_layer_and_their_logits(llama):
    timer = limited_by(engines(llama, parallel=ParallelConfig(4)).timer, link_gb_s=1e-9 / 0.7)
    assert timer.seconds(Step(10, 1)) == pytest.approx(10 * 3 / 4 * (32 * 2 * 2 * 8192 + 2 * 128_256), rel=1e-6)


def test_deepseek_computes_with_its_37_billion_active_weights_and_caches_latents(deepseek):
    timer = engines(deepseek).timer
    assert flops(timer, Step(1, 1)) == pytest.approx(2 * (37.55e9 - 129_280 * 7168), rel=0.002)
    assert timer.work.cache_bytes == 61 * 576 * 2


@pytest.mark.parametrize(("ranks", "rows"), [(1, 16), (1, 100), (8, 2), (16, 4)])
def test_a_rank_reads_the_distinct_experts_that_random_rows_choose(deepseek, ranks, rows):
    draws, held = random.Random(0), 256 // ranks

    def busiest():
        chosen = {each for _ in range(rows * ranks) for each in draws.sample(range(256), 8)}
        return max(sum(each // held == rank for each in chosen) for rank in range(ranks))

    expected = sum(busiest() for _ in range(100)) / 100
    timer = engines(deepseek, parallel=groups(ranks)).timer
    dense = 2 * (37.55e9 - 129_280 * 7168 - 58 * 8 * EXPERT)
    assert (bytes_read(timer, Step(rows, 1)) - dense) / (58 * 2 * EXPERT) == pytest.approx(expected, rel=0.12)


def test_rows_cross_the_network_as_the_cards_way_of_dispatch_sends_them(deepseek):
    def sent(card):
        timer = engines(deepseek, card, groups(32)).timer
        return limited_by(timer, network_gb_s=1e-9 / 0.7).seconds(Step(prefill=1000, prompt=1000)) / (58 * 2 * 7168 * 2)

    # Each of a node's 8 cards fetches its share of the other three nodes' rows.
    assert sent(A2) == pytest.approx(24 * 1000 / 8, rel=1e-6)
    # A row goes to each of the other node's 16 ranks that has any of its 8 experts.
    assert sent(A3) == pytest.approx(1000 * 16 * (1 - math.comb(248, 8) / math.comb(256, 8)), rel=0.02)


def test_eight_bit_kernels_are_faster_than_expanded_weights_and_unfused_ones_slower(deepseek):
    timers = [engines(deepseek, A2, ParallelConfig(8), weights).timer for weights in ("w8a8", "expanded", "packed")]
    for step in (Step(8, 1000), Step(prefill=2048, prompt=2048)):
        fused, expanded, unfused = (each.seconds(step) for each in timers)
        assert fused < 0.9 * expanded and expanded < unfused


def test_without_graphs_a_decode_step_waits_for_the_host(llama):
    timer = engines(llama, A2, ParallelConfig(8)).timer
    assert replace(timer, enforce_eager=True).seconds(Step(1, 100)) > 1.1 * timer.seconds(Step(1, 100))


class LinearTimer:
    """A step takes a second, and a tenth more for each row."""

    parallel = ONE

    def seconds(self, step, in_flight=1):
        return 1 + step.rows / 10


@pytest.mark.parametrize(("clients", "prompt", "output"), [(1, 250, 20), (8, 60, 40), (8, 250, 100), (20, 300, 10)])
def test_the_steady_state_is_that_of_stepping_through_the_requests(clients, prompt, output):
    now, ended, running = 0.0, [], []
    for step in range(4000):
        if len(running) < clients and step % max(1, output // clients) == 0:
            running.append({"sent": now, "left": prompt, "tokens": 0})
        rows = sum(not each["left"] for each in running)
        for each in running:
            taken = min(each["left"], 100 - rows)
            each["left"], rows = each["left"] - taken, rows + taken
        now += 1 + rows / 10
        for each in [each for each in running if not each["left"]]:
            each["tokens"] += 1
            each.setdefault("first", now)
            if each["tokens"] == output:
                ended.append((each["first"] - each["sent"], (now - each["first"]) / (output - 1)))
                running.remove(each)
                running.append({"sent": now, "left": prompt, "tokens": 0})
    ttft, tpot = (sum(each) / len(each) for each in zip(*ended[len(ended) // 2 :], strict=True))
    found = predict(Engines(LinearTimer(), 1, clients, 100), Load(clients, prompt, output))
    assert (found.ttft, found.tpot) == pytest.approx((ttft, tpot), rel=0.03)


def test_requests_beyond_an_engines_room_only_wait(llama):
    full, over = (predict(engines(llama, most_running=32), Load(count, 500, 100)) for count in (32, 96))
    assert over.queued and not full.queued and over.tpot == full.tpot
    assert over.tokens_per_second == pytest.approx(full.tokens_per_second)
    assert over.ttft == pytest.approx(full.ttft + 64 * 100 / full.tokens_per_second)


def test_drafts_are_used_only_while_they_pay(deepseek):
    decode = engines(deepseek, A3, groups(32), "w8a8")
    plain, load = predict(decode, Load(64, 100, 1000)), Load(64, 100, 1000)
    sure, never = (predict(replace(decode, drafts=2), replace(load, draft_acceptance=each)) for each in (1, 0))
    assert (never.drafts, never.tpot) == (0, plain.tpot)
    assert sure.drafts == 2 and plain.tpot / 3 < sure.tpot < plain.tpot / 1.5


def test_a_prefill_stage_frees_decoding_from_prompts_and_a_slow_network_delays_the_first_token(llama):
    one, load = engines(llama), Load(16, 8000, 500)
    together, apart = predict(one, load), predict(one, load, prefill=one)
    assert 0.8 * predict_decode(one, load).tpot < apart.tpot < predict_decode(one, load).tpot < together.tpot / 1.3
    slow = replace(one, timer=replace(one.timer, speed=replace(H100.speed, network_gb_s=0.1)))
    assert predict(one, replace(load, concurrency=1), prefill=slow).ttft == pytest.approx(8000 * 131_072 / 1e8)


def test_the_hosts_speed_is_measured_once_and_a_damaged_file_is_replaced(tmp_path, monkeypatch):
    speeds = iter([host_speed.HostSpeed(10.0, 0.1), host_speed.HostSpeed(20.0, 0.2)])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(host_speed, "measure_host", speeds.__next__)
    in_new_process = host_speed.host_speed.__wrapped__
    assert in_new_process() == in_new_process() == (10, 0.1)
    (tmp_path / "polystage/host-speed.json").write_text("[1")
    assert in_new_process() == in_new_process() == (20, 0.2)
