"""A server's files and batches. Both are jobs in the store; a file is one that ended as it was made."""

import asyncio
import contextlib
import time
from pathlib import Path
from typing import IO, Any, NamedTuple

from polystage.cluster.batch.output import BatchOutput
from polystage.cluster.batch.runner import BatchRunner, drop_jobs
from polystage.cluster.core.errors import Conflict, InvalidRequest, RequestError, Unavailable
from polystage.cluster.core.request_context import current_request, log
from polystage.cluster.frontend.frontend import Frontend
from polystage.cluster.storage.database import on_disk
from polystage.cluster.storage.job_queue import JobQueue
from polystage.cluster.storage.job_store import Content, Job, JobStore
from polystage.cluster.storage.provenance import CHANGED, outdated
from polystage.cluster.storage.threads import closed_on_a_thread, run_to_completion
from polystage.cluster.tasks.registry import HANDLERS
from polystage.placement.plan import Plan

_CONTENT, _INPUT = "content", "input.jsonl"
_RESULTS = {"output_file_id": "output.jsonl", "error_file_id": "errors.jsonl"}
_AT_ONCE = 4
_MOST_OPEN = 1024
_REPORT = 1.0  # seconds between writing a batch's counts, and seeing whether it is cancelled
_RETRY = 30.0


class _Pause(NamedTuple):
    """Why a batch has stopped for now. It is held in memory, since the reason may be a full disk."""

    reason: str
    until: float


class BatchService:
    def __init__(self, frontend: Frontend) -> None:
        def plans() -> list[Plan]:
            return [each.pipeline.plan for each in frontend.all]

        self._frontend = frontend
        self.files, store = JobStore.of(plans, "file"), JobStore.of(plans, "batch")
        self._task_stores = [JobStore.of(plans, task) for task in HANDLERS]
        self.batches = JobQueue(store, self._work, self._slots, self._waiting_for, store.expire_unserved)
        self._paused: dict[str, _Pause] = {}  # by batch
        self._running: asyncio.Task[None] | None = None
        frontend.listeners.append(self._follow)
        self._follow()

    def _follow(self) -> None:
        wanted = self._frontend.runs_jobs and self._frontend.deployment.state.launched
        if wanted and not self._running:
            self._running = asyncio.create_task(self.batches.run())
        elif self._running and not wanted:
            self._running.cancel()
            self._running = None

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
        """What is done so far is kept. Whichever server is running it sees that it is cancelled."""
        store, job = self.batches.store, await self.batches.get(name)
        if "cancelling_at" not in job.request:
            if job.ended:
                raise Conflict(f"The batch is already {job.status}.", code="batch_ended")
            await asyncio.to_thread(store.stamp, job, "cancelling_at")
            await asyncio.shield(self._finish_cancelled(job))
        return await self.batches.get(name)

    def describe(self, job: Job) -> dict[str, Any]:
        cancelled, ended = "cancelling_at" in job.request, job.ended_at and int(job.ended_at)
        status = {"queued": "in_progress" if job.started_at else "validating"}.get(job.status, job.status)
        if cancelled:
            status = "cancelled" if job.ended else "cancelling"
        status = "failed" if job.error or "errors" in job.request else status
        absent = dict.fromkeys((*_RESULTS, "cancelling_at", "waiting_for", "expires_at", "expired_at", "finalizing_at"))
        counts = {"request_counts": {"total": 0, "completed": 0, "failed": 0}}
        pause = None if job.ended else self._paused.get(job.id)
        return (
            {"id": job.id, "object": "batch", "status": status, "created_at": int(job.created_at), "metadata": None}
            | {"in_progress_at": job.started_at and int(job.started_at)}
            | {f"{each}_at": ended if status == each else None for each in ("completed", "failed", "cancelled")}
            | {"errors": {"object": "list", "data": [job.error]} if job.error else None}
            | (absent | counts | {"warnings": []} | job.request)
            | ({"waiting_for": pause.reason} if pause else {})
        )

    def _slots(self) -> int:
        return _AT_ONCE * any(each.model.first_request is not None for each in self._frontend.statuses)

    def _waiting_for(self, job: Job) -> str | None:
        pause = self._paused.get(job.id)
        return pause.reason if pause and time.monotonic() < pause.until else None

    async def _finish_cancelled(self, job: Job) -> None:
        if claimed := await asyncio.to_thread(self.batches.store.claim, job):
            with claimed[1]:
                await self._work(claimed[0])

    async def _work(self, job: Job) -> None:
        """It never raises: a job that fails loses its files. A batch waits for its model or its disk instead."""
        store, ending = self.batches.store, dict[str, Any]()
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
            self._paused[job.id] = _Pause(str(error), time.monotonic() + _RETRY)
            with contextlib.suppress(RequestError):  # for the other servers
                await asyncio.to_thread(store.amend, job, {"waiting_for": str(error)})

    async def _run_lines(self, job: Job) -> None:
        store = self.batches.store

        async def save_file(name: str, file: IO[bytes]) -> dict[str, Any]:
            kept = await asyncio.to_thread(self.add_file, file, name, "batch_output", f"{job.id} {name}")
            return {"file_id": kept.id}

        def report() -> None:
            counts = {"total": batch_output.total, "completed": batch_output.completed, "failed": batch_output.failed}
            job.request = store.amend(job, {"request_counts": counts, "waiting_for": None}).request
            self._paused.pop(job.id, None)

        async with closed_on_a_thread() as stack:
            stack.callback(self._drop_jobs_if_cancelled, job)
            batch_output = await run_to_completion(self._open, job, stack)
            runner = BatchRunner(self._frontend, batch_output, save_file, job.id, job.request["endpoint"])
            running = asyncio.create_task(runner.run())
            try:
                while not running.done() and "cancelling_at" not in job.request:
                    await run_to_completion(report)
                    await asyncio.to_thread(store.check_room)
                    await asyncio.wait([running], timeout=_REPORT)
            finally:
                running.cancel()
                await asyncio.gather(running, return_exceptions=True)
                await run_to_completion(report)
            if "cancelling_at" not in job.request:
                running.result()

    def _open(self, job: Job, stack: contextlib.ExitStack) -> BatchOutput:
        store, wanted = self.batches.store, "cancelling_at" not in job.request
        store.begin(job)
        if wanted:
            store.check_room()
        source, *results = (store.folder(job) / each for each in (_INPUT, *_RESULTS.values()))
        batch_output = stack.enter_context(BatchOutput(source, "", *results))
        if wanted and outdated(batch_output.fingerprints, (each.pipeline.fingerprint for each in self._frontend.all)):
            self._start_again(job, batch_output)
        return batch_output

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
        self.batches.store.amend(job, ending | self._as_files(job) | {"waiting_for": None})
        self.batches.store.complete(job, None)
