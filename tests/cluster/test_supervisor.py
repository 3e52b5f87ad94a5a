"""Several ingresses and a supervisor that dies, over ranks that fail on request, on a clock that skips every wait."""

import asyncio
import random
import time

import pytest

from polystage.cluster.client.journal import TokenEntry
from polystage.cluster.core.errors import Overloaded
from polystage.cluster.core.request_context import request_context
from polystage.cluster.frontend.cluster_view import ClusterView
from polystage.engine.request import Request
from tests.support.fake_ray import POISON, FakeRay, eventually, generate, under_way
from tests.support.plans import plan_on

ANSWER = list(range(50))


@pytest.fixture
def drill(tiny):
    """Runs ``script(cluster, first, second)`` once two ingresses serve the model."""

    def run(script, cards=1, **options):
        sizes = {"data_parallel_size": 1, "max_num_seqs": 4, "warm_spares": False}
        plan = plan_on(tiny("llama"), None, simulate=f"{cards}xascend-910b", dtype="float32", **sizes | options)
        cluster = FakeRay(cards)
        cluster.run_with_two_ingresses(plan, script)

    return run


def pipeline(ingress):
    return ingress.all[0].pipeline


async def view(ingress):
    return ClusterView(*await ingress.deployment.gather()).as_json({})


def test_each_ingress_gets_its_own_tokens_and_both_give_the_same_account(drill):
    async def script(cluster, *ingresses):
        entries = await asyncio.gather(*(generate(pipeline(ingresses[n % 2]), 10 + n) for n in range(5)))
        assert [each.request.answer for each in entries] == [ANSWER[: 10 + n] for n in range(5)]
        first, second = [await view(each) for each in ingresses]
        assert first == second and len(first["ingresses"]) == 2
        assert first["models"][0]["stages"][0]["finished"] == 5 + 1  # with the first request

    drill(script)


def test_a_dead_ingress_costs_no_rank_and_no_other_stream_and_leaves_its_counts(drill):
    async def script(cluster, first, second):
        assert (first.runs_jobs, second.runs_jobs) == (True, False)
        await generate(pipeline(first), 5)
        await view(second)
        lost = await under_way(cluster.within("first", generate(pipeline(first), 250)), cluster)
        kept = await under_way(generate(pipeline(second)), cluster, 2)
        first.deployment.stages.clear()
        pipeline(first).main.replicas.clear()  # a process that is killed says no goodbye
        cluster.kill("first")
        assert (await kept).request.answer == ANSWER and kept.result().pause < 0.2 and lost.cancelled()
        await eventually(lambda: second.runs_jobs, within=3)
        assert cluster.ranks[0].running
        await eventually(lambda: not cluster.ranks[0].running, within=10)
        assert len(cluster.starts) == 1 and (await view(second))["models"][0]["stages"][0]["finished"] == 3
        await asyncio.sleep(400)
        assert (await view(second))["models"][0]["stages"][0]["finished"] == 3

    drill(script)


def test_an_ingress_that_was_only_stalled_replays_what_the_rank_dropped(drill):
    async def script(cluster, first, second):
        stream = await under_way(generate(pipeline(first)), cluster)
        cluster.ranks[0]._sessions.close(next(iter(cluster.ranks[0].running)).partition("/")[0])
        assert (await stream).request.answer == ANSWER and len(cluster.starts) == 1

    drill(script)


def test_the_limit_on_open_requests_is_shared_among_the_ingresses(drill):
    async def script(cluster, first, second):
        def admitted(ingress, resuming=False):
            count = 0
            with pytest.raises(Overloaded, match="limit of 10 "):
                while True:
                    with request_context() as context:
                        context.resuming = resuming
                        ingress.admit("text", None)
                        held.append(context.quotas.pop_all())
                    count += 1
            return count

        held = []
        assert (admitted(first), admitted(second)) == (5, 5)
        cluster.kill("first")
        assert (admitted(second), admitted(second, resuming=True)) == (0, 5)
        for each in held:
            each.close()
        await eventually(lambda: second.runs_jobs)
        assert admitted(second) == 10

    drill(script, max_queued_requests=6)


@pytest.mark.parametrize("spares", [False, True])
def test_requests_are_served_while_the_supervisor_is_away_and_it_finds_its_ranks_again(drill, spares):
    async def script(cluster, first, second):
        await asyncio.sleep(5)
        before, stream = list(cluster.processes), await under_way(generate(pipeline(first)), cluster)
        cluster.kill_supervisor()
        assert (await generate(pipeline(second))).request.answer == (await stream).request.answer == ANSWER
        await cluster.start_supervisor()
        await asyncio.sleep(30)
        assert cluster.processes == before and all(each.alive for each in before) and len(before) == 2 * (1 + spares)
        assert stream.result().pause < 0.2 and (await view(first))["models"][0]["state"] == "ready"

        # It looks after them too.
        stream, cluster.ranks[1].alive = await under_way(generate(pipeline(first)), cluster), False
        assert (await stream).request.answer == ANSWER and len(cluster.starts) == 4

    drill(script, cards=2, tensor_parallel_size=2, warm_spares=spares)


def test_a_rank_that_dies_while_the_supervisor_is_away(drill):
    async def script(cluster, first, second):
        stream = await under_way(generate(pipeline(first)), cluster)
        cluster.kill_supervisor()
        cluster.ranks[0].alive = False
        await asyncio.sleep(7)
        assert stream.done() == (len(cluster.ranks) == 1)  # another replica takes over without it
        await cluster.start_supervisor()
        assert (await stream).request.answer == ANSWER
        await eventually(lambda: len(cluster.ranks) == len(cluster.cards))

    drill(script)
    drill(script, cards=2, data_parallel_size=2)


def test_ranks_that_are_still_loading_are_found_again_too(drill):
    async def script(cluster, first, second):
        cluster.ranks[0].alive = False
        await eventually(lambda: len(cluster.starts) == 2)
        await asyncio.sleep(0.5)
        cluster.kill_supervisor()
        await cluster.start_supervisor()
        assert (await generate(pipeline(first))).request.answer == ANSWER and len(cluster.starts) == 2

    drill(script)


@pytest.mark.parametrize("seed", range(6))
def test_no_order_of_deaths_loses_a_token_or_leaks_a_rank(drill, seed):
    async def script(cluster, *ingresses):
        rng, entries, done = random.Random(seed), [], asyncio.Event()

        async def client(ingress):
            while not done.is_set():
                entries.append(await generate(pipeline(ingress)))

        clients = asyncio.gather(*map(client, ingresses * 2))
        for _ in range(25):
            await asyncio.sleep(rng.choice([0.01, 0.3, 1, 2.2, 6]))
            if rng.random() < 0.5:
                cluster.kill_supervisor()
                await asyncio.sleep(rng.choice([0, 1]))
                await cluster.start_supervisor()
            elif alive := [each for each in cluster.processes if each.alive]:
                setattr(rng.choice(alive), *rng.choice([("alive", False), ("frozen", True)]))
        await asyncio.sleep(200)
        done.set()
        await clients
        assert len(entries) > 100 and all(each.request.answer == ANSWER for each in entries)
        assert len([each for each in cluster.processes if each.alive]) == 8 and len(cluster.groups) == 2
        await cluster.supervisor.stop.remote()
        assert not any(each.alive for each in cluster.processes) and not cluster.groups

    drill(script, cards=4, tensor_parallel_size=2, data_parallel_size=2, warm_spares=True)


@pytest.mark.parametrize("victim", [0, 1])
def test_streams_leave_a_stopped_rank_long_before_it_is_given_up(drill, victim):
    async def script(cluster, first, second):
        stream = await under_way(generate(pipeline(first)), cluster)
        busy = next(each for each in cluster.ranks if each.running)
        group = [each for each in cluster.ranks if each.group is busy.group]
        group[victim].frozen = True
        assert (await stream).request.answer == ANSWER and stream.result().pause < 2

        group[victim].frozen = False
        await asyncio.sleep(30)
        assert len(cluster.starts) == 4 and not busy.running

    drill(script, cards=4, tensor_parallel_size=2, data_parallel_size=2)


def test_a_silent_node_is_noticed_in_under_ten_seconds_and_a_silent_rank_alone_is_not(drill):
    async def script(cluster, first, second):
        cluster.ranks[0].frozen = True
        await asyncio.sleep(12)
        assert first.statuses[0].state == "ready"
        cluster.ranks[0].frozen = False
        await asyncio.sleep(3)

        cluster.ranks[0].frozen, cluster.node_answers, began = True, False, time.monotonic()
        await eventually(lambda: first.statuses[0].state != "ready")
        assert time.monotonic() - began < 10 and "has left the cluster" in first.statuses[0].detail
        await eventually(lambda: first.statuses[0].state == "unplaced")
        cluster.node_answers = True
        await eventually(lambda: first.statuses[0].state == "ready", within=30)

    drill(script)


def test_requests_that_kill_their_worker_fail_alone_whichever_ingress_has_them(drill):
    async def script(cluster, first, second):
        innocent = [await under_way(generate(pipeline(each)), cluster, n + 1) for n, each in enumerate((first, second))]
        guilty = await asyncio.gather(*(generate(pipeline(first), prompt=[POISON]) for _ in range(2)))
        assert [each.error.code for each in guilty] == ["request_kills_worker"] * 2
        assert [(await each).request.answer for each in innocent] == [ANSWER] * 2
        await eventually(lambda: first.statuses[0].state == "ready", within=10)

    drill(script)


def test_another_ingresss_long_answers_do_not_hold_up_a_request_that_must_run_alone(drill):
    async def script(cluster, first, second):
        long = await under_way(generate(pipeline(first), 250), cluster)
        suspect = TokenEntry(Request("suspect", [1], 5))
        for _ in range(2):
            suspect.interrupt(crashed=True, alone=False, opened_at=0)
        with pipeline(second).main.submit(suspect):
            await eventually(lambda: suspect.finish, within=4)
        assert (await long).request.answer == list(range(250))

    drill(script)


def test_an_ingress_that_cannot_open_a_model_says_so_and_tries_again(drill):
    def refuse(pipeline):
        raise OSError("the volume is away")

    async def script(cluster, first, second):
        working, cluster.open_handler = cluster.open_handler, refuse
        third = await cluster.ingress("third")
        await third.opened()
        assert "volume is away" in third.open_failure and (third.statuses[0].state, first.statuses[0].state) == (
            "failed",
            "ready",
        )
        cluster.open_handler = working
        await eventually(lambda: third.statuses[0].state == "ready", within=40)

    drill(script)


def test_a_queue_at_any_ingress_adds_a_replica_and_none_goes_while_another_has_work_on_it(drill):
    async def script(cluster, first, second):
        assert len(cluster.ranks) == 1
        streams = [asyncio.ensure_future(generate(pipeline(each), 200)) for each in (first, second) * 5]
        await eventually(lambda: len(cluster.ranks) == 2, within=10)
        assert all(each.request.answer == list(range(200)) for each in await asyncio.gather(*streams))
        await eventually(lambda: len(cluster.ranks) == 1, within=10)
        assert (await view(first))["models"][0]["stages"][0]["resumed_requests"] == 0

    drill(script, cards=2, data_parallel_size=2, min_replicas=1, scale_down_delay=1)
