"""A server's files and batches. Both are jobs in the store; a file is one that ended as it was made."""

import asyncio
import contextlib
import time
from pathlib import Path
from typing import IO, Any, NamedTuple

from polystage.cluster.batch.output import BatchOutput
from polystage.cluster.batch.runner import UPDATING, BatchRunner, drop_jobs
from polystage.cluster.core.errors import Conflict, InvalidRequest, RequestError, StorageFull, Unavailable
from polystage.cluster.core.request_context import current_request, log
from polystage.cluster.frontend.frontend import Frontend
from polystage.cluster.storage.database import on_disk
from polystage.cluster.storage.job_queue import JobQueue
from polystage.cluster.storage.job_store import Content, Job, JobStore, limits_of
from polystage.cluster.storage.provenance import CHANGED, outdated
from polystage.cluster.storage.threads import closed_on_a_thread, run_to_completion
from polystage.cluster.tasks.registry import HANDLERS

_CONTENT, _INPUT = "content", "input.jsonl"
_RESULTS = {"output_file_id": "output.jsonl", "error_file_id": "errors.jsonl"}
_AT_ONCE = 4
_MOST_OPEN = 1024
_REPORT = 1.0  # seconds between writing a batch's counts, and seeing whether another server has cancelled it
_RETRY = 30.0
_DISK_FULL = "disk_full_at"  # in a batch's request, when there was no room for its waiting_for
_NOT_WAITING = dict.fromkeys(("waiting_for", _DISK_FULL))


class _Pause(NamedTuple):
    """A batch has stopped until a time, or until the models change."""

    reason: str
    until: float
    models: object  # as they were when it last began
    recorded: bool  # the store shows a reason, to every ingress


class BatchService:
    def __init__(self, frontend: Frontend) -> None:
        def store_of(kind: str) -> JobStore:
            return JobStore.of(frontend.all[0].pipeline.plan.options, kind, lambda: deployment.state.stored_names)

        self._frontend, deployment = frontend, frontend.deployment
        self.files, store, self._task_stores = store_of("file"), store_of("batch"), list(map(store_of, HANDLERS))
        self.batches = JobQueue(
            store, self._work, self._slots, self._waiting_for, store.expire_unserved, deployment.jobs_changed
        )
        self._models: object = None  # equal for as long as no update begins, ends or moves a name to another version
        self._paused: dict[str, _Pause] = {}  # by batch
        self._running: asyncio.Task[None] | None = None
        frontend.listeners.append(self._follow)
        self._follow()

    def _follow(self) -> None:
        frontend, state = self._frontend, self._frontend.deployment.state
        if (models := (frontend.all, state.updating)) != self._models:
            self._models = models
            for store in (self.files, self.batches.store):
                store.expiry, store.most_bytes = limits_of(frontend.all[0].pipeline.plan.options)
            self.batches.wake()
        wanted = frontend.runs_jobs and state.launched and state.drain_seconds is None
        if wanted and not self._running:
            self._running = asyncio.create_task(self._run())
        elif self._running and not wanted:
            self._running.cancel()
            self._running, self._paused = None, {}

    async def _run(self) -> None:
        with self._frontend.deployment.watching_jobs(self.batches.wake):
            await self.batches.run()

    def add_file(self, content: Content, filename: str, purpose: str, name: str | None = None) -> Job:
        """It blocks. Adding one under the same ``name`` again gives the first."""
        return self.files.add({"filename": filename, "purpose": purpose}, {_CONTENT: content}, None, name)

    def open_file(self, job: Job) -> IO[bytes]:
        """It blocks."""
        with on_disk(self.files.folder(job)):
            return (self.files.folder(job) / _CONTENT).open("rb")

    def describe_file(self, job: Job) -> dict[str, Any]:
        times = {"created_at": int(job.created_at), "expires_at": job.expires_at and int(job.expires_at)}
        return {"id": job.id, "object": "file", "status": "processed", "bytes": job.bytes} | job.request | times

    async def create(self, request: dict[str, Any]) -> Job:
        """It keeps its input, whatever becomes of the file."""
        file = await asyncio.to_thread(self.files.get, request["input_file_id"])
        if file.request["purpose"] != "batch":
            raise InvalidRequest(f"{file.id} is a batch's output. Give a file with the purpose batch.", "input_file_id")
        files: dict[str, Content] = {_INPUT: self.files.folder(file) / _CONTENT}
        return await self.batches.add(request, files, _MOST_OPEN, current_request())

    async def cancel(self, name: str) -> Job:
        """What is done so far is kept. Whichever ingress or server is running it sees that it is cancelled."""
        store, job = self.batches.store, await self.batches.get(name)
        if "cancelling_at" not in job.request:
            if job.ended:
                raise Conflict(f"The batch is already {job.status}.", code="batch_ended")
            await asyncio.to_thread(store.stamp, job, "cancelling_at")
            await asyncio.shield(self._finish_cancelled(job))
            self._frontend.deployment.jobs_changed()
        return await self.batches.get(name)

    def describe(self, job: Job) -> dict[str, Any]:
        cancelled, ended = "cancelling_at" in job.request, job.ended_at and int(job.ended_at)
        status = {"queued": "in_progress" if job.started_at else "validating"}.get(job.status, job.status)
        if cancelled:
            status = "cancelled" if job.ended else "cancelling"
        status = "failed" if job.error or "errors" in job.request else status
        absent = dict.fromkeys((*_RESULTS, "cancelling_at", "expires_at", "expired_at", "finalizing_at"))
        counts = {"request_counts": {"total": 0, "completed": 0, "failed": 0}}
        return (
            {"id": job.id, "object": "batch", "status": status, "created_at": int(job.created_at), "metadata": None}
            | {"in_progress_at": job.started_at and int(job.started_at)}
            | {f"{each}_at": ended if status == each else None for each in ("completed", "failed", "cancelled")}
            | {"errors": {"object": "list", "data": [job.error]} if job.error else None}
            | (
                absent
                | counts
                | {"warnings": []}
                | {key: value for key, value in job.request.items() if key != _DISK_FULL}
            )
            | {"waiting_for": None if job.ended else self._reason(job)}
        )

    def _reason(self, job: Job) -> str | None:
        if (pause := self._paused.get(job.id)) and not pause.recorded:
            return pause.reason
        return str(self.batches.store.full) if _DISK_FULL in job.request else job.request.get("waiting_for")

    def _slots(self) -> int:
        return _AT_ONCE * any(each.model.first_request is not None for each in self._frontend.statuses)

    def _waiting_for(self, job: Job) -> str | None:
        pause = self._paused.get(job.id)
        return pause.reason if pause and time.monotonic() < pause.until and pause.models == self._models else None

    async def _finish_cancelled(self, job: Job) -> None:
        if claimed := await asyncio.to_thread(self.batches.store.claim, job):
            with claimed[1]:
                await self._work(claimed[0])

    async def _work(self, job: Job) -> None:
        """It never raises: a job that fails loses its files. A batch waits for its model or its disk instead."""
        store, ending, models = self.batches.store, dict[str, Any](), self._models
        try:
            try:
                with on_disk(store.folder(job)):
                    await self._run_lines(job)
            except Exception as error:
                if isinstance(error, Unavailable) or (isinstance(error, RequestError) and error.from_storage):
                    raise
                cause = {"code": "server_error", "message": f"{type(error).__name__}: {error}"}
                ending["errors"] = {"object": "list", "data": [cause]}
                await run_to_completion(drop_jobs, self._task_stores, job.id)
            await run_to_completion(self._publish, job, ending)
            self._paused.pop(job.id, None)
        except RequestError as error:
            recorded = await run_to_completion(self._record_wait, job, str(error))
            self._paused[job.id] = _Pause(str(error), time.monotonic() + _RETRY, models, recorded)
        if ending or "cancelling_at" in job.request:  # its lines' jobs have been dropped
            self._frontend.deployment.jobs_changed()

    def _record_wait(self, job: Job, reason: str) -> bool:
        with contextlib.suppress(RequestError):
            try:
                self.batches.store.amend(job, _NOT_WAITING | {"waiting_for": reason})
            except StorageFull:
                self.batches.store.stamp(job, _DISK_FULL)
            return True
        return False

    async def _run_lines(self, job: Job) -> None:
        store, frontend, wake = self.batches.store, self._frontend, asyncio.Event()

        async def save_file(name: str, file: IO[bytes]) -> dict[str, Any]:
            kept = await run_to_completion(self.add_file, file, name, "batch_output", f"{job.id} {name}")
            return {"file_id": kept.id}

        def report() -> None:
            counts = {"total": batch_output.total, "completed": batch_output.completed, "failed": batch_output.failed}
            job.request = store.amend(job, {"request_counts": counts} | _NOT_WAITING).request
            self._paused.pop(job.id, None)

        def stop_if_outdated() -> None:
            """At once, since an update may give a line in flight to the new version's replicas."""
            if outdated(batch_output.fingerprints, frontend.fingerprints):
                running.cancel()

        async with closed_on_a_thread() as stack:
            stack.callback(self._drop_jobs_if_cancelled, job)
            batch_output = await run_to_completion(self._open, job, stack)
            if "cancelling_at" not in job.request and outdated(batch_output.fingerprints, frontend.fingerprints):
                if frontend.deployment.state.updating:  # if it is rolled back, the rows still hold
                    raise Unavailable(UPDATING)
                await run_to_completion(self._start_again, job, batch_output)
            runner = BatchRunner(frontend, batch_output, save_file, job.id, job.request["endpoint"])
            running = asyncio.create_task(runner.run())
            running.add_done_callback(lambda _: wake.set())
            frontend.listeners.append(stop_if_outdated)
            try:
                stop_if_outdated()
                with frontend.deployment.watching_jobs(wake.set):
                    while not running.done() and "cancelling_at" not in job.request:
                        wake.clear()
                        await run_to_completion(report)
                        if "cancelling_at" in job.request:
                            break
                        await asyncio.to_thread(store.check_room)
                        tick = asyncio.get_running_loop().call_later(_REPORT, wake.set)
                        await wake.wait()
                        tick.cancel()
            finally:
                frontend.listeners.remove(stop_if_outdated)
                running.cancel()
                await asyncio.gather(running, return_exceptions=True)
                await run_to_completion(report)
            if "cancelling_at" not in job.request:
                if running.cancelled():
                    raise Unavailable(UPDATING)
                running.result()

    def _open(self, job: Job, stack: contextlib.ExitStack) -> BatchOutput:
        store = self.batches.store
        store.begin(job)
        if "cancelling_at" not in job.request:
            store.check_room()
        source, *results = (store.folder(job) / each for each in (_INPUT, *_RESULTS.values()))
        return stack.enter_context(BatchOutput(source, "", *results))

    def _start_again(self, job: Job, batch_output: BatchOutput) -> None:
        """The rows so far become files, which a warning names."""
        warnings = job.request.get("warnings", [])
        files = self._as_files(job, "superseded_")
        cause = f"A model now has {CHANGED} than those that began this batch, so it started again."
        warning = f"{cause} Its earlier rows are in {' and '.join(files.values())}."
        job.request = self.batches.store.amend(job, {"warnings": [*warnings, warning]}).request
        batch_output.start_again(Path.unlink)
        log(current_request(), "job started again", job=job.id, text=warning)

    def _drop_jobs_if_cancelled(self, job: Job) -> None:
        if "cancelling_at" in self.batches.store.get(job.id).request:
            drop_jobs(self._task_stores, job.id)

    def _as_files(self, job: Job, prefix: str = "") -> dict[str, str]:
        """Their ids, by field. They are links to the batch's own, which must not be written to again."""
        found, attempt = {}, job.id + " again" * len(job.request.get("warnings", []))
        for field, name in _RESULTS.items():
            with on_disk(path := self.batches.store.folder(job) / name):
                if path.exists() and path.stat().st_size:
                    filename = f"{job.id}_{prefix}{name}"
                    found[field] = self.add_file(path, filename, "batch_output", f"{attempt} {name}").id
        return found

    def _publish(self, job: Job, ending: dict[str, Any]) -> None:
        self.batches.store.amend(job, ending | self._as_files(job) | _NOT_WAITING)
        self.batches.store.complete(job, None)
