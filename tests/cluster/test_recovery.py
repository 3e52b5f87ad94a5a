"""Real kills, stops and errors under a server of two tensor-parallel ranks. The client should see only a pause."""

import contextlib
import json
import re
import socket

import psutil
import pytest

from tests.support.engines import prompt
from tests.support.faults import held_at_gate, order, with_faults
from tests.support.processes import Served, alive, until
from tests.support.streams import Stream

pytestmark = pytest.mark.drill
POISON = 262
PREFILL, DECODE = 70, 110  # positions that only the first request reaches, within its prompt and within its answer
SAMPLED = {"temperature": 1.0, "seed": 7, "frequency_penalty": 0.5, "repetition_penalty": 1.2}


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def served(tiny, faults):
    flags = ["-tp", 2, "--max-num-batched-tokens", 32, "--max-num-seqs", 4, "--max-queued-requests", 2]
    flags += ["--hang-timeout", 10, "--no-enable-prefix-caching"]
    with Served(tiny("llama"), *flags, env=with_faults(faults)) as server:
        yield server.ready()


def test_nothing_of_a_group_of_ranks_listens_beyond_loopback(served):
    assert {host for host, _ in served.listening()} == {"127.0.0.1"}


@pytest.fixture(scope="module")
def traffic(served):
    """Some requests, and what they give when nothing goes wrong."""
    first = {"prompt": prompt(90), "max_tokens": 60, **SAMPLED}
    _, text, *_ = Stream(served, **first).result()
    # A stop string that begins before the kill and ends after it.
    stop = next(text[at : at + 12] for at in range(12, 30) if text.find(text[at : at + 12]) == at)
    requests = [first | {"stop": stop}, {"prompt": prompt(5, 1), "max_tokens": 50, "temperature": 0}]
    requests.append({"prompt": prompt(30, 2), "max_tokens": 30, "temperature": 0.7, "seed": 1})
    expected = [Stream(served, **each).result() for each in requests]
    assert expected[0][2] == "stop" and 90 + len(expected[0][0]) > DECODE + 1
    assert sum(each[0].count(POISON) for each in expected) < 5
    return requests, expected


@pytest.fixture
def calm(served, faults):
    """The restarts so far, with every rank up and no fault ordered."""
    order(faults)
    return served.settle()[0]


@contextlib.contextmanager
def interrupted(served, faults, traffic, position, **options):
    """Gives the streams once a rank is held at ``position``. Afterwards they must end as if nothing had happened."""
    requests, expected = traffic
    name = order(faults, gate=position)
    streams = [Stream(served, **each, **options) for each in requests]
    held_at_gate(faults, name)
    yield streams
    assert [each.result() for each in streams] == expected


def rank(served, number):
    return psutil.Process(served.ranks()[number]["pid"])


@pytest.mark.parametrize(("victim", "position"), [(0, PREFILL), (1, DECODE)])
def test_a_killed_rank(served, faults, traffic, calm, victim, position):
    with interrupted(served, faults, traffic, position):
        old = [rank(served, 0), rank(served, 1)]
        old[victim].kill()
    assert served.settle() == [calm + 1] * 2
    until(lambda: not alive(old), "the whole group to go")
    served.expect(f"rank {victim}, failed on node local, its CPU.\nIts process died.")
    assert "raylet" not in served.output


def test_a_stopped_rank_while_streams_are_kept_alive_and_a_new_request_waits(served, faults, traffic, calm):
    with interrupted(served, faults, traffic, DECODE) as streams:
        stopped = rank(served, 0)
        stopped.suspend()
        order(faults, die_loading="once")  # and the first restart dies too
        until(lambda: served.health()["status"] == "restarting", "the hang to be noticed")
        assert Stream(served, **traffic[0][1]).result() == traffic[1][1]
    assert streams[0].keep_alives > 1 and served.settle() == [calm + 2] * 2
    until(lambda: not alive([stopped]), "the stopped process to be killed")


def test_a_step_that_never_ends_in_a_process_that_still_answers(served, faults, traffic, calm):
    with interrupted(served, faults, traffic, DECODE):
        pass
    assert served.settle() == [calm + 1] * 2
    served.expect("A step has not finished")


def test_an_error_is_shown_once_with_its_log(served, faults, traffic, calm):
    order(faults, error="the device fell off the bus")
    assert Stream(served, prompt=prompt(9), max_tokens=40).result()[-1] == 40  # with no seed of its own
    log = served.expect(r"RuntimeError: the device fell off the bus\n.*\nThe traceback is in (\S+)")[1]
    assert served.output.count("fell off the bus") == 1 and "Traceback" not in served.output
    with open(log) as file:  # noqa: PTH123
        assert "in faulty" in file.read()


def test_a_request_that_kills_its_worker_fails_alone(served, faults, traffic, calm):
    with interrupted(served, faults, traffic, PREFILL):
        guilty = Stream(served, prompt=[POISON] * 10, max_tokens=5)
        until(lambda: guilty.status, "the request to be accepted")
        order(faults, poison=POISON)
        guilty.join(300)
    assert guilty.error["code"] == "request_kills_worker" and guilty.tokens == []
    assert calm + 3 <= served.settle()[0] <= calm + 4


def test_overload_gets_a_429_while_health_answers(served, faults, traffic, calm):
    with interrupted(served, faults, traffic, PREFILL):
        more = [Stream(served, **traffic[0][1]) for _ in range(7)]
        until(lambda: all(each.status for each in more), "every request to be answered")
        assert served.health() == {"status": "ready"}
        assert {each.status for each in more} == {200, 429}
        refused = served.http.post("/v1/completions", json={"prompt": "a"})
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        order(faults)
    assert all(each.result() == traffic[1][1] for each in more if each.status == 200)


def test_a_reader_that_never_reads_holds_nobody_up(served, traffic, calm):
    body = json.dumps({"prompt": "a", "max_tokens": 250, "ignore_eos": True, "stream": True})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        connection.connect(("127.0.0.1", served.http.base_url.port))
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        assert connection.recv(12) == b"HTTP/1.1 200"
        assert Stream(served, **traffic[0][0]).result() == traffic[1][0]
        until(lambda: served.load()["running"] == served.load()["blocks_used"] == 0, "its work to finish unread")


def test_running_out_of_memory_restarts_the_group_with_smaller_steps(served, faults, traffic, calm):
    order(faults, most_rows=20)
    assert Stream(served, **traffic[0][0]).result() == traffic[1][0]
    assert served.settle() == [calm + 1] * 2


def test_a_restarted_ingress_takes_the_ranks_as_they_are(served, faults, traffic, calm):
    ranks = served.ranks()
    with interrupted(served, faults, traffic, DECODE, resume=True) as streams:
        until(lambda: streams[0].tokens, "a stream to have begun")
        (ingress,) = served.processes("ServeReplica")
        ingress.kill()
        order(faults)
    assert streams[0].resumptions and [each["pid"] for each in served.ranks()] == [each["pid"] for each in ranks]


def test_a_crash_loop_shows_its_first_cause_and_a_stream_outlasts_it(served, faults, traffic, calm):
    with interrupted(served, faults, traffic, DECODE):
        first = rank(served, 1)
        first.suspend()  # so that it cannot finish the streams once the gate has gone
        order(faults, load_error="a later cause")
        first.kill()
        until(lambda: served.health()["status"] == "restarting", "the death to be noticed")
        until(lambda: served.health()["status"] == "failed", "six failures", timeout=400)
        detail = served.health()["detail"]
        assert re.search(r"times in a row.*\nThe first time:\n.*rank 1.*\nIts process died[\s\S]*a later cause", detail)
        reply = served.http.post("/v1/completions", json={"prompt": "a"})
        assert reply.status_code == 503 and "The first time" in served.plan()["problems"][0]
        order(faults)
    assert served.health() == {"status": "ready"}


def test_a_killed_launcher_leaves_no_process(served):
    everything = served.members()
    served.process.kill()
    until(lambda: not alive(everything), "every process to go", timeout=30)
