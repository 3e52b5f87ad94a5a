"""Replicas of several engines: the supervisor and the ingresses on a fake Ray, and then a real server."""

import asyncio
import shlex

import psutil
import pytest
import yaml

from polystage.actors.protocol.state import driver_ranks
from polystage.actors.supervisor import node_monitor
from polystage.actors.supervisor.actor import Change
from polystage.cluster.cli.main import _carried_over
from polystage.cluster.cli.status import show_status
from polystage.cluster.client.journal import TokenEntry
from polystage.cluster.frontend.cluster_view import ClusterView
from polystage.engine.request import Request
from polystage.placement.deployment import resolve
from polystage.placement.options import Options
from polystage.platforms.errors import PolystageError
from tests.support.engines import prompt
from tests.support.fake_ray import POISON, FakeRay, eventually, generate, under_way
from tests.support.faults import held_at_gate, order, with_faults
from tests.support.plans import command, plan_on, real_config
from tests.support.processes import Served, until
from tests.support.streams import Stream
from tests.support.tiny import greedy, reference

ANSWER = list(range(50))
LAYOUT = {"data_parallel_size": 3, "tensor_parallel_size": 2, "enable_expert_parallel": True, "max_num_seqs": 2}


@pytest.fixture
def drill(tiny):
    """Runs ``script(cluster, first, second)`` once two ingresses serve the model."""

    def run(script, cards=6, **options):
        flags = LAYOUT | {"dtype": "float32", "warm_spares": False} | options
        plan, cluster = plan_on(tiny("ernie-moe"), None, simulate=f"{cards}xascend-910b", **flags), FakeRay(cards)
        cluster.run_with_two_ingresses(plan, script)

    return run


def pipeline(ingress):
    return ingress.all[0].pipeline


def drivers(cluster):
    found = (each for each in cluster.ranks if each.assignment.rank in driver_ranks(each.assignment.stage))
    return sorted(found, key=lambda each: each.assignment.rank)


async def streams(cluster, *ingresses, **fields):
    return [await under_way(generate(pipeline(each), **fields), cluster, n + 1) for n, each in enumerate(ingresses)]


def test_requests_are_spread_over_the_engines_and_all_are_counted(drill, capsys):
    async def script(cluster, first, second):
        assert all(each.status.warmed_up for each in drivers(cluster))
        running = await streams(cluster, *[first] * 5, transcript="key")
        assert sorted(len(each.running) for each in drivers(cluster)) == [1, 2, 2]
        await asyncio.sleep(2.1)  # an ingress hears every engine's load once in each poll
        running.append(await under_way(generate(pipeline(second)), cluster, 6))
        assert [len(each.running) for each in drivers(cluster)] == [2, 2, 2]
        view = ClusterView(*await second.deployment.gather())
        (replica,) = view.as_json({})["models"][0]["stages"][0]["replicas"]
        assert (replica["running"], replica["in_flight"]) == (6, 6)
        show_status(view.as_json({}))
        assert "3 attention groups of replica 0: 2, 2, 2." in capsys.readouterr().out
        assert [each.samples[0].value for each in view.readings() if each.name == "vllm:num_requests_running"] == [6]
        assert len((await pipeline(second).main.transcripts(["key"]))[0]) == 3
        assert [(await each).request.answer for each in running] == [ANSWER] * 6

    drill(script, max_num_seqs=4)


def test_a_prompt_goes_back_to_the_engine_that_has_its_prefix(drill):
    async def script(cluster, first, _):
        async def engine_of(seed, ending):
            work = await under_way(generate(pipeline(first), 9, prompt(64, seed) + ending), cluster)
            (engine,) = (number for number, each in enumerate(drivers(cluster)) if each.running)
            await work
            return engine

        places = [await engine_of(seed, []) for seed in range(3)]
        assert sorted(places) == [0, 1, 2]
        assert [await engine_of(seed, [7]) for seed in (2, 2, 0, 1)] == [places[seed] for seed in (2, 2, 0, 1)]

    drill(script)


@pytest.mark.parametrize("victim", [2, 5])
def test_every_engines_streams_outlast_the_death_of_any_rank(drill, victim):
    async def script(cluster, first, second):
        running = await streams(cluster, first, first, first, second)
        next(each for each in cluster.ranks if each.assignment.rank == victim).alive = False
        assert [(await each).request.answer for each in running] == [ANSWER] * 4
        assert cluster.deployment.replicas[0].restarts == 1

    drill(script)


def test_silent_ranks_share_their_checks_of_the_nodes(drill, monkeypatch):
    async def script(cluster, first, _):
        pings, ping = [], node_monitor.ping
        with monkeypatch.context() as patch:
            patch.setattr(node_monitor, "ping", lambda node: pings.append(node) or ping(node))
            for rank in cluster.ranks:
                rank.frozen = True
            await asyncio.sleep(10)
        assert 5 <= len(pings) <= 20
        cluster.node_answers, replica = False, cluster.deployment.replicas[0]
        await eventually(lambda: "has left the cluster" in (replica.detail or ""), within=6)

    drill(script, hang_timeout=20)


def test_only_a_request_that_had_every_engine_to_itself_is_blamed(drill):
    async def script(cluster, first, second):
        innocent = await streams(cluster, first, second, first, second)
        guilty = await asyncio.gather(*(generate(pipeline(each), prompt=[POISON]) for each in (first, second)))
        assert [each.error.code for each in guilty] == ["request_kills_worker"] * 2
        assert [(await each).request.answer for each in innocent] == [ANSWER] * 4

    drill(script)


def test_a_suspect_waits_until_the_other_engines_are_empty_too_and_then_frees_them(drill):
    async def script(cluster, first, second):
        long = await streams(cluster, first, first, first, tokens=200)
        suspect = TokenEntry(Request("suspect", [2], 5))
        for _ in range(2):
            suspect.interrupt(crashed=True, alone=False, opened_at=0)
        beside, step = [], drivers(cluster)[0]._sessions.deliver

        def deliver(outputs):
            if suspect.suspect and any(each.id == suspect.attempt_id for each in outputs):
                beside.append(sum(len(each._sessions._running) for each in drivers(cluster)[1:]))
            step(outputs)

        drivers(cluster)[0]._sessions.deliver = deliver
        with pipeline(second).main.submit(suspect):
            await eventually(lambda: suspect.finish, within=8)
        assert beside == [0] and [(await each).request.answer for each in long] == [list(range(200))] * 3

    drill(script)


def test_every_engines_steps_grow_back_after_running_out_of_memory(drill):
    async def script(cluster, first, _):
        cluster.most_rows = 32
        await eventually(lambda: [each.rows for each in drivers(cluster)] == [32] * 3)
        cluster.most_rows = 64
        await eventually(lambda: [each.rows for each in drivers(cluster)] == [64] * 3)
        assert cluster.deployment.replicas[0].restarts == 1

    drill(script, max_num_batched_tokens=64)


def test_a_stage_grows_only_once_every_engine_is_full(drill):
    async def script(cluster, first, _):
        running = await streams(cluster, *[first] * 6, tokens=200)
        await asyncio.sleep(5)
        assert len(cluster.ranks) == 3
        running.append(asyncio.ensure_future(generate(pipeline(first), 200)))
        await eventually(lambda: len(cluster.ranks) == 6, within=8)
        await asyncio.gather(*running)

    drill(script, tensor_parallel_size=1, replicas=2, min_replicas=1)


def test_an_update_moves_every_engines_streams_to_another_layout(drill, tiny, tmp_path):
    async def script(cluster, first, second):
        running, old = await streams(cluster, first, first, second, tokens=200), cluster.ranks
        model = {"model": str(tiny("ernie-moe"))}
        (tmp_path / "new.yaml").write_text(yaml.safe_dump({"version": 2, "models": [model]}))
        flags = Options().with_flags(**LAYOUT | {"data_parallel_size": 2, "tensor_parallel_size": 1})
        specs = await cluster.supervisor.inherit.remote(resolve(str(tmp_path / "new.yaml"), flags))
        await cluster.supervisor.apply.remote(Change("second", specs))
        await eventually(lambda: not any(each.alive for each in old))
        assert sorted(len(each.running) for each in drivers(cluster)) == [1, 2]
        assert [(await each).request.answer for each in running] == [list(range(200))] * 3

    drill(script, cards=8)


# As in vllm-ascend's tutorials, for the first of two nodes.
TWO_NODES = """--host 0.0.0.0 --port 8000 --data-parallel-size 2 --api-server-count 2 --data-parallel-size-local 1
    --data-parallel-start-rank 0 --data-parallel-address 10.0.0.1 --data-parallel-rpc-port 13389 --seed 1024
    --served-model-name qwen3 --tensor-parallel-size 8 --enable-expert-parallel --max-num-seqs 16 --max-model-len 32768
    --max-num-batched-tokens 4096 --trust-remote-code --async-scheduling --gpu-memory-utilization 0.9
    --all2all-backend allgather_reducescatter --compilation-config '{"cudagraph_mode":"FULL_DECODE_ONLY"}'"""


def test_vllm_ascends_command_for_two_nodes_is_planned():
    _, *words = _carried_over(["plan", str(real_config("Qwen3-235B-A22B")), *shlex.split(TWO_NODES)])
    status, output = command(*words, "--fleet", "16xascend-910b", "--json")
    (stage,) = yaml.safe_load(output)["stages"]
    assert (status, stage["replicas"], stage["data_parallel"], stage["expert_parallel"]) == (0, 1, 2, 16)
    assert [len({rank["node"] for rank in stage["ranks"][at : at + 8]}) for at in (0, 8, 4)] == [1, 1, 2]


@pytest.mark.parametrize("typed", ["--headless", "--data-parallel-start-rank=1", "-dpn 3"])
def test_another_nodes_command_is_refused(typed):
    with pytest.raises(PolystageError, match="run only the first node's command"):
        _carried_over(["serve", "model", *typed.split()])


@pytest.mark.drill
def test_streams_outlast_a_killed_driver_and_a_killed_follower(tiny, tmp_path):
    flags = ["--simulate", "4xkunlun-p800", "--dtype", "float32", "-dp", 2, "-tp", 2, "--enable-expert-parallel"]
    flags += ["--max-num-seqs", 2, "--no-warm-spares", "--hang-timeout", 60]
    flags += ["--enable-eplb", "--eplb-config", '{"step_interval": 4, "num_redundant_experts": 4}']
    prompts, model = [prompt(length, length) for length in (40, 3, 9)], reference(tiny("deepseek-v3"))
    expected = [greedy(model, each, 10) for each in prompts]
    with Served(tiny("deepseek-v3"), *flags, env=with_faults(tmp_path)) as server:
        server.ready()
        assert server.stage()["graphs"] and not any("eagerly" in note for note in server.plan()["notes"])
        assert server.complete(prompts[0], 10) == expected[0]  # the other group is idle
        for restarts, victim in enumerate((2, 1), 1):
            gate = order(tmp_path, gate=44)
            pids = [rank["pid"] for rank in server.ranks()]
            running = [Stream(server, prompt=each, max_tokens=10, temperature=0) for each in prompts]
            held_at_gate(tmp_path, gate)
            until(lambda: running[0].tokens, "the first tokens")  # noqa: B023
            psutil.Process(pids[victim]).kill()
            assert [each.result()[0] for each in running] == expected
            assert server.settle() == [restarts] * 4
            server.expect(f"rank {victim}, failed on node")
        assert server.complete(prompts[0], 10) == expected[0]
        assert server.metric("polystage_expert_rows_total") > 0 and server.metric("polystage_eplb_moves_total") > 0
