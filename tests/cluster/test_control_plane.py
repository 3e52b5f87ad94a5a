"""Real kills of an ingress, the proxy and the supervisor, and real changes of configuration, under open streams."""

import contextlib
import stat

import httpx
import psutil
import pytest
import yaml

from polystage.platforms.folders import cache_folder
from tests.support.engines import prompt
from tests.support.faults import held_at_gate, order, with_faults
from tests.support.processes import Served, alive, polystage, until
from tests.support.streams import Stream
from tests.support.tiny import greedy, reference

pytestmark = pytest.mark.drill
REQUEST = {"model": "first", "prompt": prompt(10), "max_tokens": 40, "temperature": 0}
KEY = "a-clients-key"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("control")


@pytest.fixture(scope="module")
def deployment(tiny, folder):
    """Writes the file, with the first model's settings and any more models."""

    def write(*more, **settings):
        first = {"model": str(tiny("llama")), "served_model_name": "first", "max_model_len": 128} | settings
        (folder / "models.yaml").write_text(yaml.safe_dump({"version": 1, "models": [first, *more]}))
        return folder / "models.yaml"

    return write


@pytest.fixture(scope="module")
def served(deployment, folder):
    flags = ["--api-server-count", 2, "--no-warm-spares", "--hang-timeout", 300, "--api-key", KEY]
    # With threads of its own, a rank that is held at a gate keeps no other from the cores.
    with Served(deployment(), *flags, "--threads-per-rank", 1, env=with_faults(folder, load_gate=True)) as server:
        server.expect("loading weights ...\n")  # a load that outlasts Serve's start is shown
        order(folder)
        yield server.ready(KEY)


@pytest.fixture(scope="module")
def expected(tiny):
    return greedy(reference(tiny("llama")), REQUEST["prompt"], 40)


@contextlib.contextmanager
def held_streams(served, folder, expected, count=8):
    """Streams that have begun, on both ingresses. They go on when the block ends, and must then be whole."""
    gate = order(folder, gate=30)
    streams = [Stream(served, **REQUEST, resume=True) for _ in range(count)]
    held_at_gate(folder, gate)
    until(lambda: all(each.status for each in streams) and any(each.tokens for each in streams), "the streams to begin")
    yield streams
    order(folder)
    assert [each.result()[0] for each in streams] == [expected] * count


def cluster(served):
    return served.http.get("/v1/cluster").json()


def pids(served, model="first"):
    return [rank["pid"] for rank in served.ranks(model=model)]


def apply(served, *arguments):
    return polystage("apply", *arguments, "--server", served.url)


def test_counts_are_the_same_whichever_ingress_gives_them(served, expected):
    assert len(cluster(served)["ingresses"]) == 2
    before = served.metric("vllm:generation_tokens_total")
    assert [each.result()[0] for each in [Stream(served, **REQUEST) for _ in range(12)]] == [expected] * 12
    assert {served.metric("vllm:generation_tokens_total") - before for _ in range(12)} == {12 * 40}


def test_a_killed_ingress_costs_no_rank_no_count_and_only_its_own_connections(served, folder, expected):
    ranks, counted = pids(served), served.metric("vllm:request_success_total")
    with held_streams(served, folder, expected, 24) as streams:
        victim, survivor = (each["pid"] for each in cluster(served)["ingresses"])
        psutil.Process(victim).kill()
        assert served.health() == {"status": "ready"}
    resumed = sum(bool(each.resumptions) for each in streams)
    assert 0 < resumed < 24 and pids(served) == ranks
    # One that the rank had finished by the time it was resumed is counted by neither.
    assert 24 - resumed <= served.metric("vllm:request_success_total") - counted <= 24
    until(lambda: [each["pid"] for each in cluster(served)["ingresses"]][:-1] == [survivor], "a replacement")


def test_a_killed_supervisor_costs_nothing_and_its_successor_looks_after_the_ranks(served, folder, expected):
    ranks = pids(served)
    with held_streams(served, folder, expected) as streams:
        (supervisor,) = served.processes("Supervisor")
        supervisor.kill()
        assert served.health() == {"status": "ready"} and pids(served) == ranks
        psutil.Process(ranks[0]).kill()
    assert not any(each.resumptions for each in streams) and served.ranks()[0]["restarts"] == 1


def test_streams_that_a_killed_proxy_cuts_are_continued(served, folder, expected):
    ranks = pids(served)
    with held_streams(served, folder, expected) as streams:
        (proxy,) = served.processes("ProxyActor")
        proxy.kill()
    assert all(each.resumptions for each in streams) and pids(served) == ranks


def test_only_the_user_who_started_a_server_can_change_it(served, deployment, tmp_path):
    (record,) = (each for each in (cache_folder() / "servers").glob("*.json") if served.url in each.read_text())
    assert stat.S_IMODE(record.stat().st_mode) == 0o600 and KEY not in record.read_text()
    client = {"XDG_CACHE_HOME": str(tmp_path), "POLYSTAGE_API_KEY": KEY}
    result = polystage("apply", deployment(), "--server", served.url, env=client)
    assert result.returncode == 1 and "No server is running" in result.stderr


def test_a_bad_change_is_refused_and_an_added_model_disturbs_nobody(served, deployment, folder, expected, tiny):
    ranks, second = pids(served), {"model": str(tiny("qwen2")), "served_model_name": "second"}
    with held_streams(served, folder, expected) as streams:
        refused = apply(served, deployment(second | {"max_model_len": 100_000}))
        assert refused.returncode == 1 and "--max-model-len 256" in refused.stderr, refused.stderr
        assert len(refused.stderr.splitlines()) <= 5 and refused.stdout == ""
        added = apply(served, deployment(second))
        assert (added.returncode, added.stdout) == (0, "first is unchanged.\nsecond is added.\n"), added.stderr
        assert served.complete(prompt(10), 5, model="second") == greedy(reference(tiny("qwen2")), prompt(10), 5)
    assert pids(served) == ranks and not any(each.resumptions for each in streams)


def test_a_changed_model_hands_its_streams_to_new_ranks_and_a_removed_one_goes(served, deployment, folder, expected):
    old = [psutil.Process(pid) for model in cluster(served)["models"] for pid in pids(served, model["model"])]
    with held_streams(served, folder, expected) as streams:
        changed = apply(served, deployment(max_model_len=64))
        assert changed.returncode == 0 and "first has its ranks replaced" in changed.stdout, changed.stderr
        until(lambda: all(each.finish for each in streams), "the streams to end, though their first rank never does")
    assert [(each.id, each.max_model_len) for each in served.client.models.list()] == [("first", 64)]
    assert not any(each.resumptions for each in streams)
    until(lambda: not alive(old), "the old ranks to go")


def test_a_version_that_cannot_load_is_rolled_back_and_status_says_why(served, deployment, folder, expected):
    ranks = pids(served)
    order(folder, load_error="the disk is on fire")
    failed = apply(served, deployment(max_model_len=96))
    order(folder)
    assert failed.returncode == 1 and "the disk is on fire" in failed.stderr, failed.stderr
    shown = polystage("status", served.url, "--api-key", KEY).stdout
    assert "Latest update: rolled back. first did not start" in shown, shown
    assert pids(served) == ranks and Stream(served, **REQUEST).result()[0] == expected


def test_ctrl_c_leaves_no_process(served):
    assert served.interrupt() == 0 and alive(served.members()) == []
    with pytest.raises(httpx.TransportError):
        served.health()
