"""Recovery where there is somewhere else to go: another replica, another card, another node."""

import signal

import psutil
import pytest

from tests.support.engines import prompt
from tests.support.faults import held_at_gate, order, with_faults
from tests.support.namespaces import two_hosts
from tests.support.processes import BIN, Cluster, Served, Tree, alive, clean_environment, polystage, until
from tests.support.streams import Stream
from tests.support.tiny import expected_text, greedy, reference

pytestmark = pytest.mark.drill
REQUEST = {"prompt": prompt(40), "max_tokens": 40, "temperature": 0}


@pytest.fixture(scope="module")
def expected(tiny):
    return greedy(reference(tiny("llama")), REQUEST["prompt"], 40)


def test_two_replicas_on_three_cards(tiny, tmp_path, expected):
    flags = ["--simulate", "3xascend-910b", "-dp", 2, "--dtype", "float32", "--max-num-seqs", 2, "--no-warm-spares"]
    with Served(tiny("llama"), *flags, env=with_faults(tmp_path, die_loading="once")) as server:
        # A rank that is killed in the first load is started again.
        assert sorted(server.ready().settle()) == [0, 1]

        # Running out of memory costs a lone rank nothing but a smaller step.
        pids = [rank["pid"] for rank in server.ranks()]
        order(tmp_path, most_rows=7)
        assert Stream(server, **REQUEST).result()[0] == expected
        assert [rank["pid"] for rank in server.ranks()] == pids

        # The other replica takes over from one whose card reports a hardware error, and that one moves.
        order(tmp_path, error="HBM MULTI BIT ECC ERROR")
        assert Stream(server, **REQUEST).result()[0] == expected
        assert server.health() == {"status": "ready"}
        assert sorted(each["state"] for each in server.plan()["stages"][0]["replicas"]) == ["ready", "restarting"]
        faulty = server.expect(r"simulated card (\d) \(ascend-910b\)\.\nRuntimeError: HBM")[1]
        server.settle()
        assert {rank["device"] for rank in server.ranks()} == {f"ascend:{card}" for card in "012" if card != faulty}
        assert len({rank["pid"] for rank in server.ranks()} & set(pids)) == 1

        # SIGTERM lets the stream finish, and takes no more.
        name = order(tmp_path, gate=50)
        stream = Stream(server, **REQUEST)
        held_at_gate(tmp_path, name)
        server.members()
        server.process.send_signal(signal.SIGTERM)
        until(lambda: server.health()["status"] == "draining", "the drain to begin")
        assert server.http.post("/v1/completions", json=REQUEST).status_code == 503
        order(tmp_path)
        assert stream.result()[0] == expected
        assert server.process.wait(120) == 0 and alive(server.members()) == []


def test_losing_nodes_and_then_the_launcher(tiny, tmp_path, expected):
    faults = with_faults(tmp_path)
    with Cluster() as cluster:
        cluster.add_node("head", num_cpus=0)
        first = cluster.add_node("first", faults, num_cpus=1)
        flags = ["--address", cluster.address, "--no-warm-spares"]
        with Served(tiny("llama"), *flags, env=cluster.env) as server:
            assert server.ready().ranks()[0]["node"] == "first"
            name = order(tmp_path, gate=60)
            stream = Stream(server, **REQUEST)
            held_at_gate(tmp_path, name)
            first.kill()

            until(lambda: server.health()["status"] == "unplaced", "the node to be missed")
            assert "offers a CPU" in server.health()["detail"] and not server.plan()["fits"]
            refused = server.http.post("/v1/completions", json=REQUEST)
            assert (refused.status_code, refused.headers["Retry-After"]) == (503, "5")

            cluster.add_node("second", num_cpus=1)
            assert stream.result()[0] == expected
            (rank,) = server.ranks()
            assert rank["node"] == "second" and server.plan()["fits"]

            process = psutil.Process(rank["pid"])
            server.process.kill()
            until(lambda: not alive([process]), "the rank to go with its launcher")
        with Served(tiny("llama"), *flags, env=cluster.env) as again:
            assert again.ready().complete(REQUEST["prompt"], 40) == expected


def test_ranks_in_separate_network_namespaces(tiny, editable, tmp_path):
    missing, faults = editable("llama"), with_faults(tmp_path)
    hide = ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', missing]
    with two_hosts() as (near, far), Cluster() as cluster:
        cluster.add_node("near", faults, near.within, near.ip, num_cpus=1)
        cluster.add_node("far", faults, [*far.within, *hide], far.ip, num_cpus=1)
        flags = ["hi", "--address", cluster.address, "-tp", 2, "--temperature", 0, "--max-tokens", 40]

        # The launch names the node that lacks the model.
        result = polystage("run", missing, *flags, env=cluster.env, within=near.within)
        assert result.returncode == 1 and "Traceback (most" not in result.stderr
        assert result.stderr.count("Stage language, rank 1, failed on node far") == 1
        assert f"{missing} has no config.json" in result.stderr

        # The link between the two ranks goes down mid-answer, and both move to the node that is left.
        name = order(tmp_path, gate=25)
        command = [*near.within, BIN / "polystage", "run", tiny("granite"), *flags, "-o", tmp_path / "answer"]
        with Tree(command, clean_environment(cluster.env)) as run:
            held_at_gate(tmp_path, name)
            far.link("down")
            order(tmp_path)
            assert run.process.wait(400) == 0, run.output
            assert "is serving again" in run.output
        assert (tmp_path / "answer").read_bytes().decode() == expected_text(tiny("granite"), "hi", 40) + "\n"
