"""A server's batches when things go wrong. The lines' work is a stand-in; the store and the queue are real."""

import asyncio
import errno
import os
import threading
import types
from pathlib import Path

import pytest

from polystage.cluster.batch import runner
from polystage.cluster.batch import service as service_module
from polystage.cluster.batch.lines import read_lines
from polystage.cluster.batch.output import BatchOutput
from polystage.cluster.batch.service import BatchService
from polystage.cluster.core.errors import Unavailable
from polystage.placement.options import Options
from polystage.placement.plan import Plan
from tests.support.batches import line, rows
from tests.support.local_server import FakeServedModel, LocalServer, batch, content, ended, eventually, submit


def service_of(folder, *names):
    plans = [Plan(name, name, None, Options(state_dir=str(folder))) for name in names]
    pipelines = [types.SimpleNamespace(plan=plan, fingerprint=None) for plan in plans]
    return BatchService(LocalServer(*(types.SimpleNamespace(pipeline=each) for each in pipelines)))


@pytest.mark.parametrize(
    ("trouble", "status", "names"),
    [
        (OSError(errno.EIO, "bad disk"), "completed", "abc"),
        (Unavailable("away"), "completed", "abc"),
        (KeyError("a bug"), "failed", "a"),
    ],
)
def test_a_batch_never_loses_its_results_even_to_a_server_with_other_models(
    tmp_path, monkeypatch, trouble, status, names
):
    troubles = [trouble] * 7

    class Runner:
        def __init__(self, services, batch_output, *_):
            self.batch_output = batch_output

        async def run(self):
            for each, name in zip(read_lines(self.batch_output.source), "abc", strict=True):
                if name == "b" and troubles:
                    raise troubles.pop()
                if not self.batch_output.has(each):
                    self.batch_output.add(each, name, 200, b"{}", None)

    async def outcome():
        first, second = service_of(tmp_path, "old"), service_of(tmp_path, "new", "old")
        file = first.add_file("\n".join(map(line, "abc")).encode(), "in.jsonl", "batch")
        job = await first.create({"input_file_id": file.id, "endpoint": "/v1/completions"})
        running = asyncio.create_task(second.batches.run())
        while not (job := await second.batches.get(job.id)).ended:
            await asyncio.sleep(0.01)
        running.cancel()
        with second.open_file(second.files.get(second.describe(job)["output_file_id"])) as output:
            return second.describe(job)["status"], "".join(rows(output.read().decode()))

    monkeypatch.setattr(service_module, "BatchRunner", Runner)
    monkeypatch.setattr(service_module, "_RETRY", 0)
    assert asyncio.run(outcome()) == (status, names)
    assert service_of(tmp_path, "stranger").files.page(None, 9, True) == []


@pytest.mark.parametrize("then", ["room", "cancelled", "restarted"])
def test_on_a_full_disk_a_batch_says_so_can_be_cancelled_and_keeps_its_rows(
    tiny, disk, without_ranks, monkeypatch, then
):
    monkeypatch.setattr(FakeServedModel, "padding", 10_000)  # so that each row takes a page of its own

    def serving(gate):
        return LocalServer(FakeServedModel(tiny("llama"), "m", disk.folder, gate))

    async def run():
        async with (server := serving("cd")).running() as service:
            name = await submit(service, [line(each, prompt=each) for each in "abcd"])
            await eventually(lambda: batch(service, name)["request_counts"]["completed"] == 2)
            with disk.full():
                server.all[0].gate = "d"
                assert "is full" in (reason := await eventually(lambda: batch(service, name)["waiting_for"]))
                assert batch(BatchService(serving("")), name)["waiting_for"] == reason, "through another ingress"
                if then == "cancelled":
                    assert service.describe(await service.cancel(name))["status"] == "cancelling"
                    async with serving("").running() as other:
                        assert batch(other, name)["status"] == "cancelling"
                if then == "restarted":
                    async with serving("d").running() as other:
                        assert "is full" in await eventually(lambda: batch(other, name)["waiting_for"])
            if then != "cancelled":
                await eventually(lambda: not batch(service, name)["waiting_for"])
        async with serving("").running() as service:
            found = service.describe(await ended(service.batches.store, name))
        return found["status"], found["waiting_for"], set(rows(content(service, found["output_file_id"]).decode()))

    status, waiting_for, names = asyncio.run(run())
    assert (status, waiting_for) == ("cancelled" if then == "cancelled" else "completed", None)
    assert names - {"c"} == set("ab") if then == "cancelled" else names == set("abcd")


def test_a_batch_that_is_cancelled_between_runs_leaves_no_videos(tiny, tmp_path, without_ranks):
    async def run():
        server = LocalServer(model := FakeServedModel(tiny("helios"), "m", tmp_path, gate="0"))
        async with server.running() as service:
            lines = [line(each, "/v1/videos", prompt="a", size="64x64") for each in "ab"]
            name, _ = [await submit(service, each, "/v1/videos") for each in (lines, lines[:1])]
            await eventually(lambda: len(model.handler.jobs.store.open_jobs()) == 3)
        assert service.describe(await service.cancel(name))["status"] == "cancelled"
        return model.handler.jobs.store.open_jobs()

    assert len(asyncio.run(run())) == 1, "the other batch's"


def test_the_loop_never_waits_for_a_batchs_disk(tiny, tmp_path, monkeypatch, without_ranks):
    server, threads = LocalServer(FakeServedModel(tiny("llama"), "m", tmp_path)), {}

    def watch(holder, name):
        def watched(*given, **more):
            threads.setdefault(name, set()).add(threading.current_thread())
            return real(*given, **more)

        real = getattr(holder, name)
        monkeypatch.setattr(holder, name, watched)

    async def run():
        async with server.running() as service:
            name = await submit(service, [line(f"r{n}", prompt="a") for n in range(200)] + ["not JSON"])
            while not (job := await service.batches.get(name)).ended:
                await asyncio.sleep(0.01)
            return service.describe(job)["request_counts"]

    for each in (watched := [(os, "fsync"), (Path, "open"), (BatchOutput, "add"), (runner.BatchRunner, "_check")]):
        watch(*each)
    assert asyncio.run(run()) == {"total": 201, "completed": 200, "failed": 1}
    assert len(threads) == len(watched) and not [
        name for name in threads if threading.current_thread() in threads[name]
    ]
