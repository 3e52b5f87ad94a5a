"""Groups of ranks that span the nodes of a real Ray cluster."""

import subprocess
import sys

import psutil
import pytest

from tests.support.processes import Cluster, Served, clean_environment, polystage
from tests.support.real import TOKENS, expected_answers
from tests.support.tiny import GRANITE

pytestmark = pytest.mark.drill


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as made:
        made.add_node("head", num_cpus=1)
        made.add_node("worker", num_cpus=1, resources={"NPU": 2}, env={"ASCEND_RT_VISIBLE_DEVICES": "6,7"})
        yield made


def test_the_real_granite_across_two_nodes(cluster):
    flags = [
        "--address",
        cluster.address,
        "-tp",
        2,
        "--enable-expert-parallel",
        "--max-model-len",
        256,
        "--no-warm-spares",
    ]
    prompts, expected = expected_answers(GRANITE)
    with Served(GRANITE, *flags, env=cluster.env) as server:
        ranks = server.ready().ranks()
        assert [rank["node"] for rank in ranks] == ["head", "worker"]
        for rank in ranks:
            process = psutil.Process(rank["pid"])
            assert process in cluster.nodes[rank["node"]].members()
            assert rank["weights"] == pytest.approx(1_334_628_352, rel=0.01)
            # It holds its half of the weights once, beside torch and Ray.
            assert process.memory_info().rss < rank["weights"] + rank["activations"] + rank["reserve"]
        assert server.complete(prompts[0], TOKENS) == expected[0]
        assert server.interrupt() == 0


def test_cards_come_from_ray_by_id_and_a_shortfall_gives_the_counts(cluster):
    script = """
import asyncio, sys, types, ray
from polystage.actors.ray_env import nodes
from polystage.actors.supervisor import reservation
from polystage.actors.ray_env import runtime
from polystage.platforms.errors import PolystageError

async def main():
    worker = next(node for node in nodes.alive() if node.name == "worker")
    cards = [types.SimpleNamespace(id=each, capacity=1) for each in "67"]
    def ranks(ids):
        where = {"node": "worker", "node_cards": cards, "selector": worker.selector}
        return [types.SimpleNamespace(device=each, **where) for each in ids]
    (spot,) = await reservation.reserve("one", "language", ranks("7"), "NPU", set(), set())
    print(await ray.remote(reservation.given_card).options(**reservation.in_bundle(*spot[:2], "NPU")).remote("NPU"))
    reservation.TIMEOUT = 2
    try:
        await reservation.reserve("two", "language", ranks("67"), "NPU", set(), set())
    except PolystageError as error:
        print(error)
    ray.util.remove_placement_group(spot.placement)

with runtime.connected(sys.argv[1]):
    asyncio.run(main())
"""
    command = [sys.executable, "-c", script, cluster.address]
    result = subprocess.run(command, capture_output=True, text=True, env=clean_environment(cluster.env))
    assert result.stdout.startswith("7\nStage language needs 2 NPU on worker, which has 1 available."), result.stderr


def test_the_doctor_visits_every_node(cluster, tmp_path):
    result = polystage("doctor", "--address", cluster.address, env=cluster.env, cwd=tmp_path)
    report = (tmp_path / "polystage-doctor.md").read_text()
    assert result.returncode == 0 and result.stdout == report, result.stdout + result.stderr
    assert report.count("Kernel matrix on the CPU: ok") == 2 and "## Node worker" in report
    assert "The same ray on every node: ok" in report and "Collectives among 2 cpu ranks: ok" in report
    assert cluster.env["RAY_AUTH_TOKEN"] not in report


def test_a_launcher_that_is_not_on_the_head_asks_its_first_answer_from_there(cluster):
    script = """
import http.server, sys, threading, psutil, ray
from polystage.actors.ray_env import nodes
from polystage.actors.ray_env import runtime
from polystage.cluster.launch.serve_instance import Deployed, Endpoint

class Proxy(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        (caller,) = (each.pid for each in psutil.net_connections() if each.laddr == self.client_address)
        self.wfile.write(f'HTTP/1.0 200 OK\\r\\n\\r\\n[{caller}, "{self.headers["Authorization"]}"]'.encode())

proxy = http.server.HTTPServer(("127.0.0.1", 0), Proxy)
threading.Thread(target=proxy.serve_forever, daemon=True).start()
with runtime.connected(sys.argv[1]):
    (other,) = (each for each in nodes.alive() if each.id != ray.get_runtime_context().get_node_id())
    caller, key = Deployed(other, Endpoint("0.0.0.0", proxy.server_port)).get("/v1/cluster", "key")
    print(other.id[:16] in " ".join(psutil.Process(caller).parent().cmdline()), key)
"""
    command = [sys.executable, "-c", script, cluster.address]
    result = subprocess.run(command, capture_output=True, text=True, env=clean_environment(cluster.env))
    assert result.stdout == "True Bearer key\n", result.stderr
