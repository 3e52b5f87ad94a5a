"""Changing a running deployment, with the real planner and supervisor, on a clock that skips every wait."""

import asyncio
import contextlib
import time

import pytest
import yaml

from polystage.actors.protocol.messages import Failed
from polystage.actors.supervisor.actor import Change, Refusal
from polystage.cluster.core.errors import NotFound
from polystage.cluster.core.request_context import request_context
from polystage.cluster.launch.planning import planned
from polystage.placement.deployment import inherit, resolve
from polystage.placement.options import Options
from polystage.placement.plan import Plan
from polystage.platforms.cards import GIB
from polystage.platforms.errors import PolystageError
from polystage.platforms.registry import catalogue
from tests.support.fake_ray import LOAD_TIME, FakeRay, eventually, generate, ready, under_way

FLAGS = {"dtype": "float32", "max_num_seqs": 4, "warm_spares": False}


class Server:
    def __init__(self, cards, fleet, folder, tiny):
        self.cluster, self._path, self._tiny, self._count = FakeRay(cards), folder / "models.yaml", tiny, 0
        self._flags = Options().with_flags(simulate=str(fleet or f"{cards}xascend-910b"), **FLAGS)

    def specs(self, models, flags):
        """Each of ``models`` is a name and its settings."""
        plain = {"model": "llama", "data_parallel_size": 1, "max_model_len": 128}
        items = [plain | {"served_model_name": name} | own for name, own in models.items()]
        items = [each | {"model": str(self._tiny(each["model"]))} for each in items]
        self._path.write_text(yaml.safe_dump({"version": 1, "models": items}))
        return resolve(str(self._path), flags)

    async def launch(self, **models):
        with planned(self.specs(models, self._flags), None) as made:
            await self.cluster.launch(*made.plans)
        (self.ingress,) = await ready(await self.cluster.ingress())

    async def begin(self, **models):
        supervisor, self._count = self.cluster.supervisor, self._count + 1
        specs = await supervisor.inherit.remote(self.specs(models, Options()))
        return specs if isinstance(specs, Refusal) else await supervisor.apply.remote(Change(str(self._count), specs))

    async def ended(self):
        state = lambda: self.ingress.deployment.state  # noqa: E731
        await eventually(lambda: state().update.revision == str(self._count) and state().update.ended)
        return state().update

    async def apply(self, **models):
        summary = await self.begin(**models)
        assert not isinstance(summary, Refusal), summary
        update = await self.ended()
        assert update.state == "done", update
        return summary

    async def ask(self, name="a", tokens=50):
        with request_context():
            pipeline = self.ingress.admit("text", name).pipeline
            await pipeline.wait_ready([])
            return await generate(pipeline, tokens)

    @contextlib.asynccontextmanager
    async def traffic(self, name="a"):
        """Gives the entries of requests that keep coming. All must be whole."""
        entries, done = [], asyncio.Event()

        async def client():
            while not done.is_set():
                entries.append(await self.ask(name))

        clients = asyncio.gather(*(client() for _ in range(3)))
        await asyncio.sleep(1)
        yield entries
        done.set()
        await clients
        assert all(each.request.answer == list(range(50)) for each in entries)

    def contexts(self):
        return sorted(each.assignment.stage.limits.max_model_len for each in self.cluster.ranks)


@pytest.fixture
def drill(tiny, tmp_path):
    def run(script, cards, fleet=None, **models):
        server = Server(cards, fleet, tmp_path, tiny)

        async def launched():
            await server.launch(**models)
            await script(server, server.cluster)

        server.cluster.run(launched())

    return run


def longest_pause(entries):
    return max(each.pause for each in entries)


def test_a_bad_change_is_refused_in_a_few_lines_and_nothing_stops(drill):
    async def script(server, cluster):
        async with server.traffic() as entries:
            refusal = await server.begin(a={"max_model_len": 64}, b={"max_model_len": 100_000})
        assert refusal.message.startswith("b: ") and "--max-model-len 256" in refusal.message
        assert len(refusal.message.splitlines()) <= 4 and (await server.ended()).state == "refused"
        assert len(cluster.starts) == 1 and longest_pause(entries) < 0.2

    drill(script, 2, a={})


def test_models_come_and_go_beside_one_that_keeps_its_ranks(drill):
    async def script(server, cluster):
        (rank,) = cluster.ranks
        async with server.traffic() as entries:
            assert await server.apply(a={}, b={"model": "qwen2"}) == ["a is unchanged.", "b is added."]
            assert (await server.ask("b")).finish == "length"
            stream = await under_way(server.ask("b"), cluster, 4)
            assert await server.apply(a={}) == ["a is unchanged.", "b is removed."]
            assert (await stream).request.answer == list(range(50))
        with pytest.raises(NotFound):
            await server.ask("b")
        assert cluster.ranks == [rank] and len(cluster.groups) == 1 and longest_pause(entries) < 0.2

    drill(script, 1, a={})  # they share the card, which the first was planned to have alone
    drill(script, 2, a={})


def test_a_model_that_an_update_has_given_a_neighbour_restarts_on_the_same_card(drill):
    async def script(server, cluster):
        await server.apply(a={}, b={"model": "qwen2"})
        (first,) = (each for each in cluster.deployment.replicas if each.stage.model == "a")
        first.sleep()
        first.want(True)
        await eventually(lambda: first.state == "ready", within=LOAD_TIME + 1)  # so it was not planned again

    drill(script, 1, a={})


def test_no_room_beside_an_untouched_model_names_it(drill, tmp_path):
    async def script(server, cluster):
        refusal = await server.begin(a={}, b={})
        assert refusal.message.startswith("There is no room beside a. Lower its") and len(cluster.starts) == 1
        assert await server.apply(b={}) == ["b is added.", "a is removed."] and len(cluster.ranks) == 1

    node = {"card": "ascend-910b", "cards": 1, "card_memory": f"{catalogue()['ascend-910b'].reserve * 1.5 / GIB} GiB"}
    (tmp_path / "fleet.yaml").write_text(yaml.safe_dump({"version": 1, "nodes": [node]}))
    drill(script, 1, tmp_path / "fleet.yaml", a={})


def test_a_setting_of_the_ingress_restarts_no_rank(drill):
    async def script(server, cluster):
        async with server.traffic():
            assert await server.apply(a={"max_queued_requests": 7}) == ["a changes, and keeps its ranks."]
        assert server.ingress.admission.limit == 4 + 7 and len(cluster.starts) == 1

    drill(script, 1, a={})


@pytest.mark.parametrize("context", [64, 256])
def test_replicas_are_replaced_one_at_a_time_and_their_streams_move(drill, context):
    async def script(server, cluster):
        async with server.traffic() as entries:
            await server.begin(a={"data_parallel_size": 3, "max_model_len": context})
            ending, serving = asyncio.ensure_future(server.ended()), set()
            while not ending.done():
                serving.add(sum(each.status.warmed_up for each in cluster.ranks))
                await asyncio.sleep(0.05)
        assert ending.result().state == "done" and serving == {2, 3} and server.contexts() == [context] * 3
        assert longest_pause(entries) < 1 and server.ingress.all[0].max_model_len == context

    drill(script, 3, a={"data_parallel_size": 3})


@pytest.mark.parametrize(("cards", "pauses"), [(2, False), (1, True)])
def test_a_lone_replica_is_replaced_without_a_pause_if_a_card_is_idle(drill, cards, pauses):
    async def script(server, cluster):
        async with server.traffic() as entries:
            await server.apply(a={"max_model_len": 64})
        assert (longest_pause(entries) > LOAD_TIME) == pauses and server.contexts() == [64] and len(cluster.groups) == 1

    drill(script, cards, a={})


def test_a_stream_ends_where_it_is_rather_than_wait_for_a_replacement_to_load(drill):
    async def script(server, cluster):
        stream = await under_way(server.ask(), cluster)
        await server.apply(a={"max_model_len": 64})
        assert (await stream).request.answer == list(range(50)) and stream.result().pause < 0.2

    drill(script, 1, a={})


def test_a_stage_that_scales_is_replaced_on_a_card_that_it_is_not_using(drill):
    async def script(server, cluster):
        async with server.traffic() as entries:
            await server.apply(a=scaling | {"max_model_len": 64})
        assert longest_pause(entries) < 1 and server.contexts() == [64]

    scaling = {"data_parallel_size": 2, "min_replicas": 1}
    drill(script, 2, a=scaling)


def test_counters_do_not_fall_when_replicas_are_replaced(drill):
    async def script(server, cluster):
        cluster.ranks[0].alive = False
        await server.ask()
        await server.apply(a={"max_model_len": 64})
        assert server.ingress.statuses[0].model.stages["language"].totals["restarts"] == 1

    drill(script, 1, a={})


def test_a_model_that_is_down_holds_up_no_update(drill):
    async def script(server, cluster):
        cluster.loading = lambda rank: Failed("no good") if rank.assignment.stage.model == "b" else None
        next(each for each in cluster.ranks if each.assignment.stage.model == "b").alive = False
        await eventually(lambda: server.ingress.statuses[1].state == "failed")
        await server.apply(a={"max_model_len": 64}, b={"drain_timeout": 7})
        assert (await server.ask()).finish == "length"

    drill(script, 2, a={}, b={})


def test_a_rollback_that_cannot_start_the_old_version_leaves_what_serves(drill):
    async def script(server, cluster):
        cluster.loading = lambda rank: Failed("no good", raised=True) if len(cluster.starts) > 3 else None
        await server.begin(a={"data_parallel_size": 2, "max_model_len": 64})
        update = await server.ended()
        assert update.state == "failed" and "could not be rolled back" in update.detail
        assert (await server.ask()).finish == "length"
        cluster.loading = lambda rank: None
        await server.apply(a={"data_parallel_size": 2, "max_model_len": 96})
        assert server.contexts() == [96, 96]

    drill(script, 2, a={"data_parallel_size": 2})


def test_a_replica_that_is_stuck_does_not_hold_up_its_replacement(drill):
    async def script(server, cluster):
        stream, cluster.ranks[0].frozen = await under_way(server.ask(), cluster), True
        began = time.monotonic()
        await server.apply(a={"hang_timeout": 20})
        assert (await stream).request.answer == list(range(50)) and time.monotonic() - began < 20

    drill(script, 2, a={"hang_timeout": 9000})


def test_a_stream_too_long_for_the_new_context_ends_where_it_is_or_at_that_context(drill):
    async def script(server, cluster):
        stream = await under_way(server.ask(tokens=120), cluster)
        await server.apply(a={"max_model_len": 64, "drain_timeout": 1})
        assert (await stream).request.answer == list(range(120))

        stream = await under_way(server.ask(tokens=60), cluster)
        await server.apply(a={"max_model_len": 48})
        assert ((await stream).request.answer, stream.result().finish) == (list(range(47)), "length")

    drill(script, 1, a={})


def test_a_stream_is_never_carried_on_by_new_weights(drill, tiny):
    async def script(server, cluster):
        (old,), stream = cluster.ranks, await under_way(server.ask(), cluster)
        await server.begin(a={"model": "qwen2", "drain_timeout": 1})
        await eventually(lambda: server.ingress.named("a").pipeline.plan.source == str(tiny("qwen2")), within=5)
        later = asyncio.ensure_future(server.ask())
        assert (await stream).request.answer == list(range(50)) and old.alive and len(cluster.starts) == 1
        assert (await later).request.answer == list(range(50)) and not old.alive
        await server.ended()

        stream = await under_way(server.ask(tokens=120), cluster)
        await server.apply(a={})
        assert (await stream).error.code == "model_replaced"

    drill(script, 1, a={})


@pytest.mark.parametrize("cards", [1, 2])
def test_a_version_that_fails_to_load_is_rolled_back(drill, cards):
    async def script(server, cluster):
        cluster.loading = lambda rank: Failed("no good", raised=True) if 64 in server.contexts() else None
        async with server.traffic():
            await server.begin(a={"max_model_len": 64})
            update = await server.ended()
        assert update.state == "rolled back" and "no good" in update.detail
        assert server.contexts() == [128] and server.ingress.all[0].max_model_len == 128 and len(cluster.groups) == 1

    drill(script, cards, a={})


def test_a_version_that_an_ingress_cannot_open_stops_nothing(drill):
    def refuse(pipeline):
        raise PolystageError("Its template is broken.")

    async def script(server, cluster):
        cluster.open_handler = refuse
        async with server.traffic() as entries:
            await server.begin(a={"max_model_len": 64})
            update = await server.ended()
        assert (update.state, len(cluster.starts)) == ("rolled back", 1) and "template is broken" in update.detail
        assert longest_pause(entries) < 0.2

    drill(script, 1, a={})


@pytest.mark.parametrize("after", [0.1, 1, 3, 4.5])
@pytest.mark.parametrize("interruption", ["the supervisor dies", "another change", "the change is undone"])
def test_a_rollout_that_is_interrupted_still_ends_as_asked(drill, after, interruption):
    async def script(server, cluster):
        context = {"the supervisor dies": 64, "another change": 96, "the change is undone": 128}[interruption]
        async with server.traffic():
            await server.begin(a={"data_parallel_size": 2, "max_model_len": 64})
            await asyncio.sleep(after)
            if interruption == "the supervisor dies":
                cluster.kill_supervisor()
                await cluster.start_supervisor()
            else:
                await server.begin(a={"data_parallel_size": 2, "max_model_len": context})
            began = time.monotonic()
            assert (await server.ended()).state == "done" and time.monotonic() - began < 20
        assert server.contexts() == [context] * 2 and len(cluster.groups) == 2

    drill(script, 2, a={"data_parallel_size": 2})


def test_a_change_keeps_the_servers_flags_unless_it_says_otherwise_and_cannot_move_its_state(drill):
    async def script(server, cluster):
        await server.apply(a={"max_num_seqs": 3}, b={})
        found = {each.name: each.pipeline.plan.main for each in server.ingress.all}
        assert [(each.limits.max_num_seqs, each.dtype) for each in found.values()] == [(3, "float32"), (4, "float32")]
        assert "--state-dir cannot change" in (await server.begin(a={"state_dir": "/elsewhere"})).message

    drill(script, 2, a={})


@pytest.mark.parametrize(
    ("started", "applied", "expected"),
    [
        ({"revision": "v1", "dtype": "float32"}, {"dtype": "float16"}, {"revision": "v1", "dtype": "float16"}),
        ({"served_model_name": "x", "max_num_seqs": 3}, {}, {"served_model_name": "x", "max_num_seqs": 3}),
        ({"served_model_name": "x", "max_num_seqs": 3}, {"served_model_name": "y"}, {"max_num_seqs": None}),
    ],
)
def test_the_same_model_keeps_its_name_and_its_revision(started, applied, expected):
    running = Plan(started.get("served_model_name", "org/m"), "org/m", None, Options().with_flags(**started))
    ((_, options),) = inherit(resolve("org/m", Options().with_flags(**applied)), [running])
    assert {key: getattr(options, key) for key in expected} == expected


def test_what_a_new_file_says_of_a_stage_beats_the_servers_old_flags(tmp_path):
    (path := tmp_path / "new.yaml").write_text(
        "version: 1\nmodels: [{model: org/m, stages: {language: {cards: [2, 3]}}}]"
    )
    running = Plan("org/m", "org/m", None, Options().with_flags(tensor_parallel_size=4))
    own = inherit(resolve(str(path), Options()), [running])[0].options.for_stage("language", main=True)
    assert (own.tensor_parallel_size, own.pin.places) == (None, {"": ("2", "3")})
