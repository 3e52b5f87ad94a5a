"""Routing between prefill and decode replicas, with the real planner and supervisor, on a clock that skips waits."""

import asyncio
import functools
import itertools
import random

import pytest

from polystage.actors.protocol.messages import Failed, Loaded
from polystage.actors.supervisor.actor import Change
from polystage.cluster.core.request_context import request_context
from polystage.cluster.frontend.cluster_view import ClusterView
from polystage.cluster.launch import planning
from polystage.engine.request import Request
from polystage.models.registry import open_model
from polystage.placement import replan, update
from polystage.placement.deployment import resolve
from polystage.placement.options import Options
from tests.support import fake_ray
from tests.support.disaggregation import deployment_file
from tests.support.fake_ray import POISON, FakeRay, eventually, generate, ready
from tests.support.fake_transfers import PREFILL_POISON, SILENCE, TransferringRank

ANSWER = list(range(10))
ONE, TWO = {"replicas": 1, "max_num_seqs": 4}, {"replicas": 2, "max_num_seqs": 4}
opened = functools.cache(open_model)  # so that each is profiled once


def prompt(length, seed=0):
    return random.Random(seed).choices(range(250), k=length)


class Server:
    def __init__(self, cluster, specs):
        self.cluster, self.specs, self.ingress = cluster, specs, None

    def ranks(self, role):
        return [each for each in self.cluster.ranks if each.role == role]

    def requests(self, role):
        """All that its ranks have ever been sent."""
        ranks = (each for each in self.cluster.processes if each.assignment and each.role == role)
        return [each for rank in ranks for each in rank.received if isinstance(each, Request)]

    async def ask(self, tokens, **fields):
        with request_context():
            pipeline = self.ingress.admit("text", None).pipeline
            await pipeline.wait_ready([])
            return await generate(pipeline, len(ANSWER), tokens, **fields)

    async def in_mid_transfer(self, tokens):
        """A task for this request, and the prefill rank that has begun on it."""
        before = {key for each in self.ranks("prefill") for key in each.sent}
        task = asyncio.ensure_future(self.ask(tokens))
        return task, await eventually(lambda: next((r for r in self.ranks("prefill") if r.sent.keys() - before), None))

    async def view(self):
        return ClusterView(*await self.ingress.deployment.gather())


@pytest.fixture
def drill(tiny, tmp_path, monkeypatch):
    """Runs ``script(server)``, and then checks that no request is left anywhere."""
    monkeypatch.setattr(fake_ray, "_Rank", TransferringRank)
    for module in (planning, replan, update):
        monkeypatch.setattr(module, "open_model", opened)

    def run(script, prefill=ONE, decode=ONE, cards=4, loading=lambda rank: None, model="llama", **settings):
        flags = Options().with_flags(simulate=f"{cards}xascend-910b", warm_spares=False)

        def specs(model=model, prefill=prefill, **changes):
            own = {"served_model_name": "m", "dtype": "float32", "max_model_len": 2048} | settings | changes
            folder = tiny(model, max_position_embeddings=2048)
            return resolve(str(deployment_file(tmp_path, folder, prefill, decode, **own)), flags)

        async def launched():
            with planning.planned(specs(), None) as made:
                await server.cluster.launch(*made.plans)
            (server.ingress,) = await ready(await server.cluster.ingress())
            await script(server)
            await asyncio.sleep(1)
            assert not any(each.held or each.running for each in server.cluster.ranks)
            assert not any(server.ingress.deployment.report().in_flight.values())

        server = Server(FakeRay(cards), specs)
        server.cluster.loading = loading
        server.cluster.run(launched())

    return run


def test_only_a_prompt_with_enough_that_is_new_to_its_decode_engine_is_copied(drill):
    async def script(server):
        async def copied(tokens, **fields):
            before, entry = len(server.requests("prefill")), await server.ask(tokens, **fields)
            assert entry.request.answer == ANSWER
            return len(server.requests("prefill")) > before

        assert not await copied(prompt(255))
        assert await copied(first := prompt(600, 1))
        assert not await copied(first + prompt(200, 2))
        assert await copied(first + prompt(300, 3))
        assert await copied(first, salt="another user")
        assert not await copied(prompt(600, 4), prompt_top_logprobs=0)
        server.ranks("decode")[0].alive = False
        await eventually(lambda: server.ranks("decode"))
        assert await copied(first)

    drill(script)


def test_a_copy_has_what_decides_its_cache_and_its_turn_and_counts_once(drill):
    async def script(server):
        await server.ask(prompt(300), priority=3, salt="s", transcript="kept", top_logprobs=2)
        (copy,), original = server.requests("prefill"), server.requests("decode")[-1]
        assert (copy.prompt, copy.priority, copy.salt, copy.transcript) == (prompt(300), 3, "s", "")
        assert (copy.kv_transfer.key, copy.kv_transfer.source) == (original.kv_transfer.key, None)
        assert (original.transcript, original.top_logprobs) == ("kept", 2)
        view = await server.view()
        stages = view.as_json({})["models"][0]["stages"]
        assert [(each["role"], each["finished"]) for each in stages] == [("prefill", 1), ("decode", 1 + 1)]
        assert "secret" not in str(view.as_json({}))
        samples = [(each.name, *each.labels.values()) for family in view.readings() for each in family.samples]
        assert len(samples) == len(set(samples)) and ("polystage_kv_transfers_total", "m") in samples

    drill(script)


def test_prefill_engines_are_chosen_by_queued_tokens_and_cached_prefixes(drill):
    async def script(server):
        def engine(tokens):
            return next(r for r in server.ranks("prefill") for each in r.received if vars(each).get("prompt") == tokens)

        long, short = prompt(1500), [prompt(300, seed) for seed in (1, 2, 3)]
        await asyncio.gather(*map(server.ask, [long, *short]))
        assert {engine(each) for each in short} == set(server.ranks("prefill")) - {engine(long)}
        for earlier in (long, short[0], short[1]):
            await server.ask(longer := earlier + prompt(300, 4))
            assert engine(longer) is engine(earlier)

    drill(script, prefill=TWO)


def test_every_attention_group_of_a_prefill_replica_gets_prompts(drill):
    async def script(server):
        await server.cluster.supervisor.apply.remote(Change("groups", server.specs("mixtral", groups)))
        await eventually(lambda: server.ingress.deployment.state.update[:2] == ("groups", "done"))
        entries = await asyncio.gather(*(server.ask(prompt(300, seed)) for seed in range(4)))
        assert [len(each.sent) for each in server.ranks("prefill")] == [2, 2]
        assert max(each.pause for each in entries) < 2

    groups = ONE | {"data_parallel_size": 2, "enable_expert_parallel": True}
    drill(script)


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_a_prompt_whose_prefill_rank_fails_goes_to_another_or_to_its_decode_engine(drill, fault):
    async def script(server):
        task, rank = await server.in_mid_transfer(prompt(1000))
        rank.alive, rank.frozen = fault != "killed", fault == "frozen"
        entry = await task
        assert entry.request.answer == ANSWER and entry.pause < SILENCE / 3
        if fault == "frozen":  # otherwise the decode engine has noticed first
            assert [list(each.sent.values()) for each in server.ranks("prefill") if each is not rank] == [[999]]
        rank.alive = False

    drill(script, prefill=TWO)


def test_without_a_prefill_replica_the_model_is_ready_and_decodes_for_itself(drill):
    async def script(server):
        server.cluster.loading = lambda rank: Failed("no luck", raised=True)
        task, rank = await server.in_mid_transfer(prompt(1000))
        rank.frozen = True
        assert (entry := await task).request.answer == ANSWER and entry.pause < SILENCE / 3
        rank.alive = False
        await eventually(lambda: any(each.state == "failed" for each in server.ingress.statuses[0].model.replicas))
        assert server.ingress.statuses[0].state == "ready"
        assert (entry := await server.ask(prompt(1000, 1))).request.answer == ANSWER and entry.pause < 0.5

    drill(script)


def test_a_request_whose_decode_rank_dies_is_copied_again_with_its_answer_so_far(drill):
    async def script(server):
        task, _ = await server.in_mid_transfer(prompt(1000))
        next(each for each in server.ranks("decode") if each.held).alive = False
        decoding = await eventually(
            lambda: [r for r in server.ranks("decode") if any(len(each.answer) > 3 for each in r.running.values())]
        )
        decoding[0].alive = False
        assert (await task).request.answer == ANSWER
        copies = server.requests("prefill")
        assert [bool(each.answer) for each in copies] == [False, False, True]
        assert len({each.kv_transfer.key for each in copies}) == 3

    drill(script, decode=TWO)


def test_a_client_that_leaves_frees_both_engines(drill):
    async def script(server):
        task, rank = await server.in_mid_transfer(prompt(2000))
        task.cancel()
        await asyncio.sleep(0.5)
        assert not rank.held and max(rank.sent.values()) < 1000

    drill(script)


def test_a_request_that_crashes_only_prefill_ranks_is_answered_and_one_that_crashes_all_fails_alone(drill):
    async def script(server):
        assert (await server.ask([PREFILL_POISON, *prompt(500)])).request.answer == ANSWER
        assert len(server.requests("prefill")) <= 2
        await eventually(lambda: all(each.state == "ready" for each in server.ingress.statuses[0].model.replicas))
        guilty, *others = await asyncio.gather(*(server.ask([first, *prompt(500, 1)]) for first in (POISON, 1, 2)))
        assert guilty.error.code == "request_kills_worker" and [each.request.answer for each in others] == [ANSWER] * 2
        assert sum(POISON in each.prompt for each in server.requests("prefill")) <= 2

    drill(script, prefill=TWO)


def test_replicas_that_loaded_different_files_are_not_paired(drill):
    async def script(server):
        assert (await server.ask(prompt(500))).request.answer == ANSWER and not server.requests("prefill")

    drill(script, loading=lambda rank: Loaded([], f"the copy that {rank.role} found"))


def test_an_update_pairs_only_replicas_of_one_version_and_loses_no_request(drill):
    async def script(server):
        async def client():
            done = False
            while not done:
                done = server.ingress.deployment.state.update[:2] == ("int8", "done")
                assert (await server.ask(prompt(500, next(seeds)))).request.answer == ANSWER

        seeds = itertools.count()
        clients = asyncio.gather(client(), client(), client())
        await asyncio.sleep(1)
        await server.cluster.supervisor.apply.remote(Change("int8", server.specs(quantization="int8")))
        await clients
        ranks = {each.name: each for each in server.cluster.processes if each.assignment}
        pairs = {
            (ranks[each.kv_transfer.source.address].assignment.stage.weights, rank.assignment.stage.weights)
            for rank in ranks.values()
            for each in rank.received
            if isinstance(each, Request) and each.kv_transfer and rank.role == "decode"
        }
        assert pairs == {("expanded", "expanded"), ("int8", "int8")}

    drill(script, prefill=TWO, decode=TWO, cards=4)


def test_a_prefill_stage_scales_by_itself(drill):
    async def script(server):
        assert len(server.ranks("prefill")) == 1
        for wave in range(4):
            await asyncio.gather(*(server.ask(prompt(2000, 3 * wave + seed)) for seed in range(3)))
        assert all(each.sent for each in server.ranks("prefill"))
        assert [len(server.ranks(role)) for role in ("prefill", "decode")] == [2, 1]
        await eventually(lambda: len(server.ranks("prefill")) == 1)

    drill(script, prefill=TWO | {"min_replicas": 1}, scale_down_delay=10)


def test_a_decode_engine_is_not_taken_to_have_a_snapshot_of_recurrent_state_that_it_was_sent(drill):
    async def script(server):
        await server.ask(first := prompt(600))
        await server.ask(first + prompt(50, 1))
        assert len(server.requests("prefill")) == 2

    drill(script, model="qwen3.5")


def test_the_last_card_goes_to_decode_when_both_roles_have_lost_theirs(drill):
    async def script(server):
        for role in ("prefill", "decode"):
            server.ranks(role)[0].fail(Failed("ECC", severity="hardware"))
        await eventually(lambda: len(server.cluster.starts) == 3)
        assert [each.role for each in server.cluster.ranks] == ["decode"]
        assert (await server.ask(prompt(500))).request.answer == ANSWER

    drill(script, cards=3)
