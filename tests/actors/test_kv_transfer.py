"""A prompt that one engine computes and another answers, whatever each one's layout."""

from dataclasses import replace

import pytest
import torch

from polystage.actors.worker.kv_connector.consumer import Consumer
from polystage.actors.worker.kv_connector.producer import Producer
from polystage.engine.kv_shard import KVShard
from polystage.engine.kv_transfer import Extent, Location
from polystage.engine.model_runner import ModelRunner
from polystage.engine.request import Embedding, Request, SamplingParams
from tests.support.drafters import write_draft_model, write_eagle3, write_target, write_with_mtp
from tests.support.engines import answers, load_once, make_engine, prompt, small_limits, small_windows
from tests.support.kv_transfer import alone, disaggregated, joined, pair, poison, replica
from tests.support.speculation import FORCED, build, open_drafted, recorded_drafts

REQUESTS = [Request(str(n), prompt(length, n), 5, top_logprobs=2) for n, length in enumerate((150, 65, 2))]
CACHES = {
    "llama": {},
    "ernie-moe": {},
    "deepseek-v3.2": {},
    "deepseek-v4": small_windows(7, 8, 40, spare=12),
    "gemma3": small_windows(11, spare=8),
    "qwen3.5": {"snapshots": 6},
    "olmo3": small_windows(11, spare=8),
}


def check_whole(prefill, decode, requests):
    assert [decode.outputs[each.id][0].transferred for each in requests] == [len(each.prompt) - 1 for each in requests]
    assert (decode.counts.transfers, decode.counts.failures) == (len(requests), 0)
    prefill.wait_empty()
    decode.wait_empty()


@pytest.mark.parametrize(
    ("name", "stored"), [*((name, "auto") for name in CACHES), ("gemma3", "fp8"), ("llama", "int8")]
)
def test_the_bits_are_those_of_one_engine_across_block_sizes_and_pipeline_cuts(tiny, name, stored):
    limits = CACHES[name] | {"kv_cache_dtype": stored}
    tokens, logprobs = alone(tiny(name), *REQUESTS, **limits)
    if name == "olmo3":  # transformers' own layers give a row bits that depend on its batch
        logprobs = [[pytest.approx(row, abs=1e-4) for row in rows] for rows in logprobs]
    sides = {"bounds": (0, 1, 3), "max_num_batched_tokens": 41}, {"bounds": (0, 2, 3), "block_size": 64}
    with pair(tiny(name), *sides, **limits) as (prefill, decode):
        assert disaggregated(prefill, decode, *REQUESTS) == tokens
        assert joined(decode.outputs, REQUESTS, "logprobs") == logprobs
        check_whole(prefill, decode, REQUESTS)


@pytest.mark.parametrize(
    ("name", "senders", "receivers"),
    [
        ("qwen2-wide", 2, 3),  # three KV heads, unevenly
        ("llama", 4, 1),  # each of two KV heads on two ranks
        ("qwen3.5", 1, 4),
        ("qwen3.5", 4, 2),
        ("deepseek-v3.2", 2, 4),
        ("deepseek-v4", 3, 2),
        ("olmo3", 2, 1),
    ],
)
def test_heads_find_their_ranks(tiny, name, senders, receivers):
    limits, request = CACHES.get(name, {}), replace(REQUESTS[1], max_tokens=3)
    tokens, [logprobs] = alone(tiny(name), request, **limits)
    with pair(tiny(name), {"tensor": senders, "block_size": 64}, {"tensor": receivers}, **limits) as (prefill, decode):
        assert disaggregated(prefill, decode, request) == tokens
        assert joined(decode.outputs, [request], "logprobs") == [[pytest.approx(row, abs=1e-3) for row in logprobs]]
        check_whole(prefill, decode, [request])


def test_any_attention_group_sends_to_any_while_the_others_idle(tiny):
    folder, requests = tiny("ernie-moe"), REQUESTS[:2]
    tokens, _ = alone(folder, *requests)
    with replica(Producer, folder, data=2) as prefills, replica(Consumer, folder, data=2, steps_in_flight=2) as decodes:
        for request, expected, prefill, decode in zip(requests, tokens, prefills, reversed(decodes), strict=True):
            assert disaggregated(prefill, decode, request) == [expected]
            check_whole(prefill, decode, [request])


def test_an_image_its_positions_and_sampling_settings_carry_over(tiny):
    folder, values = tiny("qwen3.5-vl"), torch.randn(40, 64, generator=torch.Generator().manual_seed(0))
    places = [[n, n, n] for n in range(10)] + [[10, 10 + n // 8, 10 + n % 8] for n in range(40)]
    places += [[n, n, n] for n in range(18, 38)]
    sampling = SamplingParams(temperature=1, repetition_penalty=1.3, frequency_penalty=0.5, seed=7)
    request = Request("a", prompt(70), 9, sampling, [], [5, 6], [Embedding(10, values, b"a")], places, top_logprobs=1)
    tokens, logprobs = alone(folder, request)
    with pair(folder, max_num_batched_tokens=30, steps_in_flight=2) as (prefill, decode):
        assert disaggregated(prefill, decode, request) == tokens
        assert joined(decode.outputs, [request], "logprobs") == logprobs
        assert decode.outputs["a"][0].transferred == 71


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3.5"])
def test_each_side_uses_its_own_prefix_cache(tiny, name):
    first = Request("first", prompt(129), 2)
    longer, again = Request("longer", first.prompt + prompt(60, 1), 3), replace(first, id="again")
    (one, two), _ = alone(tiny(name), first, longer)
    with pair(tiny(name), **CACHES[name]) as (prefill, decode):
        assert disaggregated(prefill, decode, first) + disaggregated(prefill, decode, longer) == [one, two]
        assert (decode.outputs["longer"][0].cached, decode.outputs["longer"][0].transferred) == (128, 60)
        # The prefill engine has all of this one, and runs no step. Recurrent state then leaves from a snapshot.
        with replica(Consumer, tiny(name), **CACHES[name]) as [fresh]:
            assert disaggregated(prefill, fresh, again) == [one]
            assert (fresh.outputs["again"][0].cached, fresh.outputs["again"][0].transferred) == (128, 128)
        # The decode engine has no snapshot at the prompt's last block, but everything else.
        assert disaggregated(prefill, decode, replace(longer, id="same")) == [two]
        assert (decode.counts.transfers, decode.counts.failures) == (3 if name == "qwen3.5" else 2, 0)


def test_a_window_that_arrives_from_within_a_block_has_zeros_before_it(tiny):
    limits = small_limits(block_size=64, **CACHES["gemma3"])
    poison(runner := ModelRunner(*load_once(tiny("gemma3")), limits))
    extent, location = Extent.of(0, 127, [11], (32, 64)), Location({0: [0, 1], 11: [3, 2]}, {0: 0, 11: 0}, 0)
    KVShard(runner, limits).pad(extent, location)
    keys, _ = runner.cache.states[0].gather(torch.arange(2 * 64, 4 * 64))
    assert extent.firsts[11] == 64 and keys[:64].isnan().all() and not keys[64:].any()


def test_prompt_logprobs_and_prompts_of_one_token_stay_on_the_decode_engine(tiny):
    requests = Request("a", prompt(40), 2, prompt_top_logprobs=1), Request("b", [3], 2)
    with pair(tiny("llama")) as (prefill, decode):
        assert disaggregated(prefill, decode, *requests) == alone(tiny("llama"), *requests)[0]
        assert len(decode.outputs["a"][0].prompt_logprobs) == 39
        assert decode.counts.transfers == 0


@pytest.mark.parametrize("method", ["mtp", "eagle3", "draft_model"])
def test_a_drafter_guesses_as_well_from_a_cache_that_was_sent(tmp_path, method):
    target = write_with_mtp(tmp_path / "target") if method == "mtp" else write_target(tmp_path / "target")
    writer = {"eagle3": write_eagle3, "draft_model": write_draft_model}.get(method)
    stage = open_drafted(target, method, writer and writer(tmp_path / "drafter", target))
    request, limits = Request("a", prompt(70), 12), FORCED | {"max_model_len": 256}
    engine = make_engine(build(stage), **limits)
    with recorded_drafts() as expected:
        tokens = answers(engine, request)
    with pair(stage, {"bounds": (0, 1, 3), "block_size": 64}, **limits) as (prefill, decode), recorded_drafts() as made:
        assert disaggregated(prefill, decode, request) == tokens
        check_whole(prefill, decode, [request])
    assert expected and all(torch.equal(one[-1], other[-1]) for one, other in zip(made, expected, strict=True))
