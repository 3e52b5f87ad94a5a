"""Stored work with several ingresses on one folder, and while an update changes the models."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from polystage.actors.protocol.state import DeploymentState, ModelInfo, StageInfo
from polystage.actors.supervisor.deployment import Deployment, Model
from polystage.cluster.batch.service import BatchService
from polystage.cluster.client.pipeline import Pipeline
from polystage.cluster.core.errors import InvalidRequest, Unavailable
from polystage.cluster.protocols.openai.video import VideoRequest, describe
from polystage.placement.options import Options
from polystage.placement.plan import Plan
from polystage.placement.version import ModelVersion
from tests.support.batches import line, rows
from tests.support.local_server import FakeServedModel, LocalServer, batch, content, ended, eventually, submit

VIDEO = VideoRequest(prompt="a", size="64x64", num_frames=34, pyramid_steps=[1, 1, 1], amplify_first_chunk=False)
LINES = [line(name, prompt=name, model="m") for name in "abcde"]


@pytest.fixture(autouse=True)
def no_polling(without_ranks, monkeypatch):
    """So whatever happens does so because it was announced."""
    for name in ("storage.job_queue._TICK", "batch.service._REPORT", "batch.service._RETRY"):
        monkeypatch.setattr(f"polystage.cluster.{name}", 3600)


async def shown(model, job):
    return describe(model.handler, await model.handler.jobs.get(job.id))


def output(service, name):
    return rows(content(service, batch(service, name)["output_file_id"]).decode())


def test_videos_made_and_deleted_through_another_ingress_start_and_stop_at_once(tiny, tmp_path):
    runner, other = (FakeServedModel(tiny("helios"), "m", tmp_path, gate="1") for _ in range(2))
    LocalServer(other, beside=(server := LocalServer(runner)))

    async def run():
        async with server.running():
            await eventually(lambda: runner.handler.jobs._wake._waiters)
            first, second = [await other.handler.create(VIDEO) for _ in range(2)]
            await eventually(lambda: other.handler.jobs.store.get(first.id).done and runner.pipeline.main.backlog())
            assert (runner.pipeline.main.backlog(), other.pipeline.main.backlog()) == (1, 0)
            await other.handler.jobs.delete(first)
            await eventually(lambda: other.handler.jobs.store.get(second.id).done)

    asyncio.run(run())


def test_a_batch_made_and_cancelled_through_another_ingress_starts_and_stops_at_once(tiny, tmp_path):
    server = LocalServer(model := FakeServedModel(tiny("llama"), "m", tmp_path, gate="cde"))
    other = BatchService(LocalServer(FakeServedModel(tiny("llama"), "m", tmp_path), beside=server))

    async def run():
        async with server.running() as service:
            await eventually(lambda: service.batches._wake._waiters)
            name = await submit(other, LINES)
            await eventually(lambda: len(model.asked) == 2)
            await other.cancel(name)
            return other.describe(await ended(other.batches.store, name))["status"]

    assert asyncio.run(run()) == "cancelled"


def test_progress_within_a_chunk_is_the_same_from_each_and_holds_through_a_hand_over(tiny, tmp_path):
    first, second = (FakeServedModel(tiny("helios"), "m", tmp_path) for _ in range(2))
    successor, steps = LocalServer(second, beside=(server := LocalServer(first))), []

    async def stuck(inputs, watch):
        watch(0.25 if steps else 0.5)
        steps.append(inputs.number)
        await asyncio.Future()

    async def run():
        async with server.running():
            job, _ = [await first.handler.create(VIDEO) for _ in range(2)]
            await eventually(lambda: first.handler.jobs.store.get(job.id).reached and first.pipeline.main.backlog())
            assert await shown(first, job) == await shown(second, job) and (await shown(second, job))["progress"] == 12
        async with successor.running():
            await eventually(lambda: len(steps) == 2 and second.pipeline.main.backlog())
            assert (await shown(first, job))["progress"] == 12 and first.pipeline.main.backlog() == 0

    first.pipeline.stages["denoiser"].value = second.pipeline.stages["denoiser"].value = stuck
    asyncio.run(run())


def test_a_job_moves_once_its_last_runner_has_stopped_and_whoever_waits_gets_it(tiny, tmp_path):
    old, new = FakeServedModel(tiny("helios"), "m", tmp_path, gate="1"), FakeServedModel(tiny("helios"), "m", tmp_path)
    LocalServer(new, beside=LocalServer(old))

    async def run():
        before, job = asyncio.create_task(old.handler.run_jobs()), await old.handler.create(VIDEO)
        waiting = asyncio.create_task(old.handler.wait(job))
        await eventually(lambda: old.handler.jobs.store.get(job.id).done)
        after = asyncio.create_task(new.handler.run_jobs())
        await eventually(lambda: new.handler.jobs._wake._waiters)
        assert not new.handler.jobs._running
        before.cancel()
        assert (await waiting).status == "completed" and (old.asked, new.asked) == ([0], [1])
        after.cancel()

    asyncio.run(run())


def test_a_wait_ends_if_an_update_leaves_its_video_too_large(tiny, tmp_path):
    old, new = (FakeServedModel(tiny("helios"), "m", tmp_path, max_video_size=each) for each in ("128x128", "64x64"))
    server, old.pipeline.latest = LocalServer(old), new.pipeline.latest

    async def run():
        job = await old.handler.create(VIDEO.model_copy(update={"size": "128x128"}))
        server.update(new)
        await old.handler.wait(job)

    with pytest.raises(InvalidRequest, match="--max-video-size"):
        asyncio.run(run())


def test_a_replaced_version_is_alive_while_its_successor_is():
    def version(key):
        stage = SimpleNamespace(name="main", kind="chunk", role="", required=True)
        ready = {"state": "ready", "shown_state": "ready"}
        replicas = [SimpleNamespace(id=key, detail=None, startup_error=None, **ready)]
        plan, stages = Plan("m", "m", None, Options(), stages=[stage]), {"main": StageInfo(key, stage, replicas, {})}
        return ModelInfo(key, plan, key, stages, True, False, 0, ("question", "answer"), None, [])

    state = DeploymentState(0, [version("new")], True, None, [], 0, None, 0)
    pipeline = Pipeline(version("old"), SimpleNamespace(state=state, stages={"old": None}))
    pipeline.check_alive()
    state.models = []
    with pytest.raises(Unavailable, match="replaced or removed"):
        pipeline.check_alive()


def test_files_stay_when_an_update_renames_their_model_even_for_a_later_ingress(tiny, tmp_path):
    def roll_out(model):
        version = ModelVersion(model.pipeline.plan, "", [], [])
        deployment.switch_to([Model(version, {}, False, 0)])
        deployment.stable, deployment.outgoing = deployment.current, []

    def ingress(model):
        (server := LocalServer(model)).deployment.state = deployment.state()
        return BatchService(server)

    old, new = (FakeServedModel(tiny("llama"), name, tmp_path) for name in ("old", "new"))
    (deployment := Deployment("supervisor")).launched = True
    roll_out(old)
    before = ingress(old).add_file(b"{}", "in.jsonl", "batch")
    roll_out(new)
    after = ingress(new).add_file(b"{}", "in.jsonl", "batch")
    assert ingress(new).files.page(None, 9, False) == [before, after]
    assert BatchService(LocalServer(new)).files.page(None, 9, False) == [after], "another deployment"


def test_an_update_changes_the_limits_of_an_ingress_that_is_running(tiny, tmp_path):
    service = BatchService(server := LocalServer(FakeServedModel(tiny("llama"), "m", tmp_path)))
    server.update(FakeServedModel(tiny("llama"), "m", tmp_path, job_expiry_hours=1))
    file = service.add_file(b"{}", "in.jsonl", "batch")
    assert file.expires_at - file.ended_at == pytest.approx(3600)


@contextlib.asynccontextmanager
async def half_done(model):
    """A server, its service, and a batch that has two rows and two lines in flight."""
    async with (server := LocalServer(model)).running() as service:
        name = await submit(service, LINES)
        path = service.batches.store.folder(service.batches.store.get(name)) / "output.jsonl"
        await eventually(lambda: path.exists() and path.read_bytes().count(b"\n") == 2)
        yield server, service, name


@pytest.mark.parametrize("ending", ["done", "rolled back"])
def test_a_batch_waits_out_an_update_of_its_weights_and_never_mixes_rows(tiny, tmp_path, ending):
    old = FakeServedModel(tiny("llama"), "m", tmp_path, gate="cde")
    new = FakeServedModel(tiny("llama"), "m", tmp_path, quantization="int8")
    last = new if ending == "done" else old

    async def run():
        async with half_done(old) as (server, service, name):
            server.update(old, others=[new])
            assert "An update" in await eventually(lambda: batch(service, name)["waiting_for"])
            old.gate, later = "", await submit(service, LINES[:1])
            server.update(new, others=[old])
            assert "An update" in await eventually(lambda: batch(service, later)["waiting_for"])
            assert (sorted(old.asked), new.asked) == (["a", "b"], [])
            server.update(last)
            await ended(service.batches.store, later), await ended(service.batches.store, name)
            return batch(service, name), output(service, name)

    found, made = asyncio.run(run())
    assert [each["fingerprint"] for each in made.values()] == [last.pipeline.fingerprint] * 5
    assert (len(found["warnings"]), found["waiting_for"], len(last.asked)) == (int(last is new), None, 6)


def test_an_update_that_keeps_the_fingerprint_interrupts_no_line(tiny, tmp_path):
    old = FakeServedModel(tiny("llama"), "m", tmp_path, gate="cde")
    new = FakeServedModel(tiny("llama"), "m", tmp_path, max_queued_requests=7)

    async def run():
        async with half_done(old) as (server, service, name):
            await eventually(lambda: old.held == 2)
            server.update(new, others=[old])
            old.gate = ""
            await ended(service.batches.store, name)
            return batch(service, name)["warnings"]

    assert (asyncio.run(run()), sorted(old.asked), new.asked) == ([], list("abcd"), ["e"])


@pytest.mark.parametrize(("ending", "failed"), [("done", 5), ("rolled back", 0)])
def test_lines_are_refused_for_want_of_a_model_only_once_its_removal_is_certain(tiny, tmp_path, ending, failed):
    model, other = (FakeServedModel(tiny("llama"), name, tmp_path) for name in ("m", "other"))

    async def run():
        async with (server := LocalServer(model, other)).running() as service:
            server.update(other, others=[model])
            name = await submit(service, LINES)
            await eventually(lambda: batch(service, name)["waiting_for"])
            server.update(*[model] * (ending != "done"), other)
            return service.describe(await ended(service.batches.store, name))["request_counts"]

    assert asyncio.run(run()) == {"total": 5, "completed": 5 - failed, "failed": failed}
