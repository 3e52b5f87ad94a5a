"""``--simulate`` through the command line: real Ray placement and real vendor code, over stand-in cards."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.engines import prompt
from tests.support.processes import Served, alive, polystage
from tests.support.tiny import greedy, reference

FLEET = """
version: 1
nodes:
  - {name: near, card: ascend-910b, cards: [4, 5, 6, 7]}
  - {name: far, card: ascend-910b, cards: [2, 3]}
"""


@pytest.mark.drill
def test_replicas_on_two_nodes_use_exactly_the_planned_cards(tiny, tmp_path):
    (tmp_path / "fleet.yaml").write_text(FLEET)
    flags = [
        "--simulate",
        tmp_path / "fleet.yaml",
        "--dtype",
        "float32",
        "-tp",
        2,
        "--replicas",
        3,
        "--enable-expert-parallel",
    ]
    with Served(tiny("granite"), *flags, "--max-num-seqs", 4, "--no-warm-spares") as server:
        server.ready()
        plan, ranks = server.plan(), server.ranks()
        assert "simulated" in server.output and plan["simulated"] and "simulated" in plan["notes"][0]
        assert [(rank["node"], rank["device"], rank["replica"]) for rank in ranks] == [
            *(("near", f"ascend:{card}", (card - 4) // 2) for card in range(4, 8)),
            *(("far", f"ascend:{card}", 2) for card in (2, 3)),
        ]
        assert len({psutil.Process(rank["pid"]).ppid() for rank in ranks}) == 2

        prompts, model = [prompt(140, seed) for seed in range(6)], reference(tiny("granite"))
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(lambda each: server.complete(each, 6), prompts)) == [
                greedy(model, each, 6) for each in prompts
            ]
        # Each prompt goes back to the replica that has its prefix: one of Ascend's blocks.
        usages = [
            server.http.post("/v1/completions", json={"prompt": each, "max_tokens": 1}).json()["usage"]
            for each in prompts
        ]
        assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [128] * 6
        assert server.interrupt() == 0 and alive(server.members()) == []


def test_a_refusal_comes_before_ray_starts(tiny):
    result = polystage("serve", tiny("llama"), "--simulate", "1xnvidia-t4", "-tp", 2, "--port", 0)
    assert result.returncode == 1 and "starting Ray" not in result.stderr
    assert "needs 2 cards of one kind; available: 1 nvidia-t4" in result.stderr
    assert "--tensor-parallel-size 1" in result.stderr and "--simulate 2xnvidia-t4" in result.stderr
