"""Prefill on one vendor's cards and decode on another's, with real Ray, real ranks and real sockets."""

import json

import pytest

from tests.support.batches import line, rows, tokens_of
from tests.support.disaggregation import deployment_file, in_mid_transfer, processes, transfers, wait_until_idle
from tests.support.engines import prompt
from tests.support.faults import order, with_faults
from tests.support.processes import Served, polystage, until
from tests.support.streams import Stream, events_of
from tests.support.tiny import greedy, reference
from tests.support.tiny_vision import chat, picture, reference_answer, reference_inputs

pytestmark = pytest.mark.drill
LENGTH, COUNT, MIDDLE = 420, 8, 260
PREFILL = {"device": "ascend", "tensor_parallel_size": 2, "max_num_batched_tokens": 128, "max_num_seqs": 4}
DECODE = {"device": "kunlun", "max_num_seqs": 4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("disaggregation")


@pytest.fixture(scope="module")
def checkpoint(tiny):
    return tiny("ernie-moe", max_position_embeddings=512)


@pytest.fixture(scope="module")
def server(checkpoint, folder):
    path = deployment_file(folder, checkpoint, PREFILL, DECODE, dtype="float32", hang_timeout=120, warm_spares=False)
    flags = "--simulate", "2xascend-910b+1xkunlun-p800", "--enforce-eager"
    with Served(path, *flags, env=with_faults(folder)) as server:
        yield server.ready()


@pytest.fixture
def case(server, checkpoint, request):
    """A request that no other test has made, and transformers' answer. Afterwards nothing may be left of it."""
    tokens = prompt(LENGTH, sum(request.node.name.encode()))
    yield {"prompt": tokens, "max_tokens": COUNT, "temperature": 0}, greedy(reference(checkpoint), tokens, COUNT)
    wait_until_idle(server)


def test_the_cache_moves_between_vendors_and_is_then_reused(server, case):
    (request, expected), before = case, transfers(server)
    assert [[rank["card"] for rank in server.ranks(name)] for name in ("prefill", "language")] == [
        ["ascend-910b"] * 2,
        ["kunlun-p800"],
    ]
    first = Stream(server, **request)
    assert first.result()[0] == expected and first.usage["prompt_tokens_details"]["cached_tokens"] == 0
    assert transfers(server).since(before) == (1, 0, LENGTH - 1)
    assert server.metric("polystage_stage_finished_total", stage="prefill") == 1
    again = Stream(server, **request)
    assert again.result()[0] == expected and again.usage["prompt_tokens_details"]["cached_tokens"] > LENGTH - 128
    assert transfers(server).since(before).count == 1


def test_seeds_choices_logprobs_and_grammars_are_as_without_a_transfer(server, case):
    def choices(**fields):
        reply = server.http.post("/v1/completions", json=case[0] | {"return_token_ids": True} | fields)
        assert reply.status_code == 200, reply.text
        return reply.json()["choices"]

    sampled, before = {"temperature": 1, "seed": 7, "n": 2, "logprobs": 2}, transfers(server)
    local = choices(**sampled, prompt_logprobs=0, cache_salt="local")
    assert transfers(server) == before and len(local[0]["prompt_logprobs"]) == LENGTH
    moved = choices(**sampled, cache_salt="moved")
    assert transfers(server).since(before) == (1, 0, LENGTH - 1)
    for ours, theirs in zip(moved, local, strict=True):
        assert ours["token_ids"] == theirs["token_ids"]
        assert ours["logprobs"]["token_logprobs"] == pytest.approx(theirs["logprobs"]["token_logprobs"], abs=1e-3)
    (constrained,) = choices(structured_outputs={"json": {"type": "boolean"}}, cache_salt="constrained")
    assert json.loads(constrained["text"]) in (True, False) and transfers(server).since(before).count == 2


def test_a_stream_is_resumed_from_its_decode_engine(server, case):
    body, before = case[0] | {"stream": True, "ignore_eos": True, "return_token_ids": True}, transfers(server)

    def events(**headers):
        lines = server.http.post("/v1/completions", json=body, headers=headers).text.split("\n")
        return [(json.loads(data)["choices"][0]["token_ids"], last) for data, last in events_of(lines) if last]

    (seen, last), *_ = events()
    assert seen + [token for tokens, _ in events(**{"Last-Event-ID": last}) for token in tokens] == case[1]
    assert transfers(server).since(before) == (1, 0, LENGTH - 1)


def test_a_cut_transfer_is_finished_by_the_decode_engine(server, folder, case):
    (request, expected), before = case, transfers(server)
    ranks = processes(server, "prefill") + processes(server, "language")
    order(folder, cut=MIDDLE)
    assert Stream(server, **request).result()[0] == expected
    count, failures, tokens = transfers(server).since(before)
    assert (count, failures) == (1, 1) and tokens < LENGTH - 1
    assert processes(server, "prefill") + processes(server, "language") == ranks


def test_a_client_that_leaves_in_mid_transfer_leaves_nothing(server, folder, case):
    before = transfers(server)
    order(folder, gate=MIDDLE)
    with server.http.stream("POST", "/v1/completions", json=case[0] | {"stream": True}):
        until(lambda: transfers(server).since(before).tokens, "a part of the cache to arrive")
    until(lambda: not any(map(server.load().get, ("in_flight", "blocks_used"))), "the decode engine to let go")
    order(folder)


@pytest.mark.parametrize("stage", ["prefill", "language"])
def test_a_rank_that_is_killed_in_mid_transfer_costs_only_a_pause(server, folder, case, stage):
    request, expected = case
    other = processes(server, others := "language" if stage == "prefill" else "prefill")
    with in_mid_transfer(server, folder, MIDDLE, **request) as stream:
        processes(server, stage)[-1].kill()
        before = transfers(server)
    assert stream.result()[0] == expected and server.health() == {"status": "ready"}
    assert processes(server, others) == other
    if stage == "language":  # its successor is sent the whole cache, which prefill has had no reason to drop
        assert transfers(server).since(before).tokens == LENGTH - 1
        assert stream.usage["prompt_tokens_details"]["cached_tokens"] >= 128


def test_a_batch_with_pictures_goes_through_prefill_on_the_cpu(tiny, tmp_path):
    folder, questions = tiny("glm"), [(picture(300, 300, seed), "What is it?") for seed in range(2)]
    settings = {"dtype": "float32", "max_num_seqs": 1, "min_prefill_tokens": 32, "warm_spares": False}
    path = deployment_file(tmp_path, folder, {"max_num_batched_tokens": 13}, {}, device="cpu", **settings)
    fields = {"max_tokens": COUNT, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    lines = [line(str(n), "/v1/chat/completions", messages=chat(*each), **fields) for n, each in enumerate(questions)]
    source, output, log = (tmp_path / name for name in ("in.jsonl", "out.jsonl", "log"))
    source.write_text("\n".join(lines))
    done = polystage("batch", path, "-i", source, "-o", output, "--log-file", log, "--state-dir", tmp_path / "state")
    assert done.returncode == 0, done.stderr
    found = rows(output.read_text())
    for number, each in enumerate(questions):
        assert tokens_of(found[str(number)]) == reference_answer(folder, reference_inputs(folder, *each), COUNT)[1]
    assert log.read_text().count("stage=prefill outcome=stop") == 2
