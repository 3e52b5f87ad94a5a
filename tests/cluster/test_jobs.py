"""The job store, and the queue that runs it."""

import asyncio
import contextlib
import os
import shutil
import sqlite3
import time
from pathlib import Path

import pytest

from polystage.cluster.client.journal import JobEntry
from polystage.cluster.core.errors import InvalidRequest, RequestError, StorageFull, Unavailable
from polystage.cluster.core.request_context import RequestContext, current_request
from polystage.cluster.storage import job_store as store_module
from polystage.cluster.storage.database import transaction
from polystage.cluster.storage.job_queue import JobQueue
from polystage.cluster.storage.job_store import JobStore
from polystage.cluster.tasks.video.job_params import JobParams
from polystage.engine.request import StageJob
from polystage.models.video import DenoiseParams, VideoParams
from tests.support.local_server import FakeServedModel, LocalServer, eventually


def opened(folder, model="m", expiry=100, most=10_000):
    store = JobStore(folder, "video", lambda: [model], expiry, most)
    store.sweep()
    return store


def test_servers_that_share_a_folder_run_each_job_once_and_see_only_their_model(tmp_path):
    first, second = opened(tmp_path), opened(tmp_path)
    assert not list(tmp_path.iterdir())
    one, two = (first.add({"n": number}, {}, 9) for number in range(2))
    (one, lock), (two, other_lock) = first.claim(one), second.claim(two)
    first.begin(one), second.begin(two)
    assert second.claim(one) is None and opened(tmp_path, "other").open_jobs() == []
    first.keep(first.get(one.id), 1, {"part": b"abc"}, [])
    lock.close()
    assert [each.status for each in opened(tmp_path).open_jobs()] == ["queued", "in_progress"]
    again, lock = second.claim(one)
    second.complete(again, "part")
    lock.close(), other_lock.close()
    first.fail(one, "late", "A server that was stopping met an error.")
    assert again.done == 1 and first.claim(one) is None and (first.folder(one) / "part").read_bytes() == b"abc"


def test_ended_jobs_expire_with_their_files_and_open_ones_never_do(tmp_path, monkeypatch):
    store = opened(tmp_path)
    done, waiting = (store.add({}, {"result": b"abc", "part": b"d"}, 9) for _ in range(2))
    store.complete(done, "result")
    assert [each.name for each in store.folder(done).iterdir()] == ["result"]
    orphan, stranger = tmp_path / "jobs" / f"video_{'0' * 32}", tmp_path / "jobs/notes"
    for folder in orphan, stranger:
        folder.mkdir()
        os.utime(folder, (0, 0))
    expiry = store.get(done.id).expires_at
    monkeypatch.setattr(store_module.time, "time", lambda: expiry)
    with pytest.raises(RequestError, match="expired"):
        store.get(done.id)
    store.sweep()
    assert set((tmp_path / "jobs").iterdir()) == {store.folder(waiting), stranger}


def test_the_limits_refuse_more_and_keep_what_is_there(tmp_path):
    store = opened(tmp_path)
    kept = store.add({}, {"reference": bytes(6000)}, 1)
    for files, most, words in ({}, 1, "limit of 1 jobs"), ({"reference": bytes(6000)}, 9, "--job-disk-gib"):
        with pytest.raises(RequestError, match=words):
            store.add({}, files, most)
    with pytest.raises(RequestError, match="--job-disk-gib"):
        store.keep(kept, 1, {"part": bytes(6000)}, [])
    assert list((tmp_path / "jobs").iterdir()) == [store.folder(kept)] and store.get(kept.id).done == 0
    store.keep(kept, 1, {"part": bytes(10)}, outdated=["reference"])
    assert store.add({}, {"reference": bytes(6000)}, 9).status == "queued"


@pytest.mark.parametrize(("version", "remedy"), [(5, "Upgrade"), (1, "Serve from it once with polystage 0.1.0")])
def test_a_store_of_an_unknown_version_is_left_alone(tmp_path, version, remedy):
    opened(tmp_path).add({}, {}, 1)
    with sqlite3.connect(tmp_path / "jobs.sqlite") as file:
        file.execute(f"PRAGMA user_version = {version}")
    before = (tmp_path / "jobs.sqlite").read_bytes()
    with pytest.raises(RequestError, match=f"version {version}, not 4. {remedy}"):
        opened(tmp_path)
    assert (tmp_path / "jobs.sqlite").read_bytes() == before


def test_unfinished_jobs_expire_once_no_server_has_had_their_model_for_as_long(tmp_path, monkeypatch):
    def at(seconds, *stores):
        monkeypatch.setattr(store_module.time, "time", lambda: start + seconds)
        for store in stores:
            store.expire_unserved(), store.sweep()
        return {name for name, job in jobs.items() if (tmp_path / "jobs" / job.id).exists()}

    start, stores = time.time(), {name: opened(tmp_path, name, 1000) for name in ("gone", "elsewhere", "here")}
    jobs = {name: store.add({}, {}, 9) for name, store in stores.items()}
    service = JobStore(tmp_path, "batch", lambda: ["text", "here"], 100, 10_000)  # its own expiry is not theirs
    assert at(900, service, stores["elsewhere"]) == jobs.keys()
    assert at(1100, service) == {"elsewhere", "here"} and stores["gone"].open_jobs() == []
    assert at(10**6, service) == {"here"} and len(stores["here"].open_jobs()) == 1


def test_a_server_expires_what_version_2_left_unserved(tmp_path, monkeypatch, tiny, without_ranks):
    state = shutil.copytree(Path(__file__).parents[1] / "data/stored-32bb811/state", tmp_path / "state")
    videos, start = JobStore(state, "video", lambda: ["helios"], 1, 1), time.time()

    async def run():
        async with LocalServer(
            FakeServedModel(tiny("llama"), "another", state, job_expiry_hours=1)
        ).running() as service:
            service.batches.store.expire_unserved(), service.batches.store.sweep()
            assert len(videos.open_jobs()) == 1
            monkeypatch.setattr(store_module.time, "time", lambda: start + 2 * 3600)
            await eventually(lambda: not videos.open_jobs())

    asyncio.run(run())
    assert sorted(each.name.partition("_")[0] for each in (state / "jobs").iterdir()) == ["file", "video"]


@pytest.mark.parametrize("ending", [None, "completed", "failed"])
def test_a_job_goes_with_its_owner_and_no_other_does(tmp_path, ending):
    store, stranger = opened(tmp_path), opened(tmp_path, "other")
    with contextlib.ExitStack() as living:
        with contextlib.ExitStack() as dying:
            jobs = [store.add({}, {}, 9, owner=each) for each in (dying, living, None)]
            for job in jobs if ending else ():
                store.complete(job, None) if ending == "completed" else store.fail(job, "a", "b")
            stranger.sweep()
            assert len(store.page(None, 9, False)) == 3
        assert store.claim(jobs[0]) is None
        stranger.sweep()
        assert {each.id for each in store.page(None, 9, False)} == {each.id for each in jobs[1:]}
        assert set((tmp_path / "jobs").iterdir()) == set(map(store.folder, jobs[1:]))


def test_a_job_is_deleted_on_a_full_disk_though_that_frees_nothing(disk):
    store = opened(disk.folder)
    gone, kept = (store.add({"prompt": name}, {}, 9, name=name) for name in ("secret", "kept"))
    with disk.full():
        store.delete(gone)
        other = JobStore(disk.folder, "video", lambda: ["m"], 100, 10_000)
        assert [each.id for each in other.open_jobs()] == [kept.id] and not store.folder(gone).exists()
    store.sweep()
    assert sorted(each.name for each in disk.folder.iterdir()) == ["jobs", "jobs.sqlite"]
    assert b"secret" not in (disk.folder / "jobs.sqlite").read_bytes()
    with disk.full():
        store.delete(kept)
    assert store.add({"again": True}, {}, 9, name="kept").request == store.get(kept.id).request == {"again": True}


def test_a_failure_that_a_full_disk_cannot_record_shows_through_every_store(disk):
    store, other = opened(disk.folder), opened(disk.folder)
    store.begin(job := store.add({"prompt": "a"}, {}, 9))
    with disk.full():
        store.fail(job, "server_error", "It has no files to free.")
        shown = other.get(job.id)
        assert (shown.status, shown.error["code"], shown.request) == ("failed", "disk_full", {"prompt": "a"})
        assert other.open_jobs() == [] and other.claim(job) is None
    other.sweep()
    assert store.get(job.id) == shown and not list(disk.folder.glob("*.pending"))


def test_a_store_of_version_3_opens_whole(tmp_path):
    with transaction(tmp_path / "jobs.sqlite", {each: store_module._STEPS[each] for each in (2, 3)}, True) as file:
        columns, name = "id, kind, model, request, status, done, bytes, created_at, fingerprint", f"video_{'0' * 32}"
        file.execute(f"INSERT INTO jobs ({columns}) VALUES (?, 'video', 'm', '{{}}', 'queued', 2, 2, 1, 'a-b')", [name])
    (job,) = (store := opened(tmp_path)).open_jobs()
    assert (job.id, job.done, job.fingerprint, job.reached) == (name, 2, "a-b", 0)
    store.reach(job, 2.5), store.reach(job, 2.25)
    assert store.get(name).reached == 2.5


def test_a_video_model_opens_on_a_full_disk_so_that_its_jobs_can_be_deleted(disk, tiny):
    store = opened(disk.folder)
    store.begin(job := store.add({}, {}, 9))
    with disk.full():
        asyncio.run(FakeServedModel(tiny("helios"), "m", disk.folder).handler.jobs.delete(job))
        assert store.open_jobs() == []


def test_a_request_as_version_2_stores_it_still_reads():
    recipe = {"steps": [2, 2, 2], "guidance": 1.0, "amplify_first_chunk": True}
    shot = {"width": 640, "height": 384, "frames": 99, "seed": 7, "recipe": recipe}
    stored = {"prompt": "a", "negative_prompt": "", "shot": shot, "fps": 24, "reference": None, "warnings": []}
    assert JobParams.from_json(stored) == JobParams(
        "a", "", VideoParams(640, 384, 99, 7, DenoiseParams((2, 2, 2), 1, True)), 24, None, []
    )


def test_jobs_wait_out_what_may_pass_and_a_failure_shows_even_if_it_cannot_be_stored(tmp_path, monkeypatch):
    store, troubles = opened(tmp_path), [Unavailable("away"), InvalidRequest("locked", code="storage_error")]
    troubles.append(StorageFull("full", code="disk_full"))
    monkeypatch.setattr("polystage.cluster.storage.job_queue._TICK", 0.01)

    def no_room(*_):
        raise StorageFull("full")

    async def work(job):
        if troubles:
            raise troubles.pop(0)
        store.complete(job, "result")

    async def outcomes():
        queue = JobQueue(store, work, lambda: 1, lambda job: job.request.get("hindrance"))
        jobs = [await queue.add(each, {"result": b"a"}, 9) for each in ({"hindrance": "too large"}, {}, {})]
        running = asyncio.create_task(queue.run())
        while not (await queue.get(jobs[2].id)).ended:
            await asyncio.sleep(0.01)
        found = await queue.page(None, 9, False)
        running.cancel()
        return [(each.status, each.error) for each in found]

    monkeypatch.setattr(store, "fail", no_room)
    assert asyncio.run(outcomes()) == [
        ("queued", None),
        ("failed", {"code": "disk_full", "message": "full"}),
        ("completed", None),
    ]


def test_a_chunk_is_blamed_only_for_dying_twice_at_one_step():
    entry, verdicts = JobEntry(StageJob("chunk", None)), []
    for done in (0.5, 0.25, 0.75, 0.75):
        entry.stepped(done)
        entry.interrupt(crashed=True, alone=True, opened_at=float("inf"))
        verdicts.append(entry.guilty)
    assert verdicts == [False, False, False, True]


def test_a_background_job_gives_way_to_a_live_one_and_then_carries_on(tmp_path):
    store, turns = opened(tmp_path), []

    async def work(job):
        turns.append((job.request["n"], current_request().id))
        if len(turns) == 1:
            await queue.add({"n": "live"}, {}, 9, RequestContext("second"))
            await asyncio.Future()
        store.complete(job, None)

    async def run():
        first = await queue.add({"n": "batch"}, {}, 9, RequestContext("first", background=True), name="line 1")
        assert (await queue.add({}, {}, 9, name="line 1")).id == first.id
        running = asyncio.create_task(queue.run())
        while not (await queue.get(first.id)).ended:
            await asyncio.sleep(0.01)
        running.cancel()

    queue = JobQueue(store, work, lambda: 1, lambda job: None)
    asyncio.run(run())
    assert turns == [("batch", "first"), ("live", "second"), ("batch", "first")]


def test_a_queue_stops_though_it_is_woken_as_it_is_cancelled(tmp_path):
    async def stops(turns):
        queue = JobQueue(opened(tmp_path), None, lambda: 0, lambda job: None)
        running = asyncio.create_task(queue.run())
        await eventually(lambda: queue._wake._waiters)
        queue._wake.set()
        for _ in range(turns):
            await asyncio.sleep(0)
        running.cancel()
        await eventually(running.done)
        return running.cancelled()

    assert all(asyncio.run(stops(turns)) for turns in range(4))
