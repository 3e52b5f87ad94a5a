"""Running a store's jobs, oldest first and a few at a time, including those that an earlier server left."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Mapping
from typing import IO, Any

from polystage.cluster.core.errors import RequestError, Unavailable
from polystage.cluster.core.request_context import RequestContext, current_request, log, request_context
from polystage.cluster.storage.job_store import Content, Job, JobStore
from polystage.cluster.storage.threads import run_to_completion
from polystage.platforms.errors import PolystageError

_TICK = 2.0  # seconds between looks at the store, where other servers may have left something
_TRIES = 5  # of a job whose disk gives errors


class JobQueue:
    def __init__(
        self,
        store: JobStore,
        work: Callable[[Job], Awaitable[None]],
        slots: Callable[[], int],
        blocked_reason: Callable[[Job], str | None],
        upkeep: Callable[[], None] = lambda: None,
        announce: Callable[[], None] = lambda: None,
    ) -> None:
        """``work`` begins and completes a job in the store. ``slots`` says how many may run now.

        A job that has a ``blocked_reason`` waits, for this server or another. A background one is stopped for any other
        that is waiting, and later carries on. ``upkeep`` is called on a thread before each sweep.
        ``announce`` has whichever queue of the deployment is running look at the store.
        """
        self.store = store
        self.waiting = 0  # jobs that lack only a slot, while it runs
        self._work, self._slots, self._blocked_reason, self._upkeep = work, slots, blocked_reason, upkeep
        self._announce, self._stopped = announce, True
        self._running: dict[str, asyncio.Task[None]] = {}
        self._unrecorded: dict[str, dict[str, str]] = {}  # the errors of jobs that the disk cannot mark as failed
        self._wake = asyncio.Event()

    async def run(self) -> None:
        """Until it is cancelled, which leaves its jobs for the next run of any queue."""
        self._stopped = False
        try:
            while True:
                self._wake.clear()
                with contextlib.suppress(RequestError):  # requests meet the same trouble with the disk, and report it
                    await asyncio.to_thread(self._upkeep)
                    await asyncio.to_thread(self.store.sweep)
                with contextlib.suppress(RequestError):
                    await self._schedule()
                # Before Python 3.12, wait_for loses a cancellation that comes just as it is woken.
                tick = asyncio.get_running_loop().call_later(_TICK, self._wake.set)
                await self._wake.wait()
                tick.cancel()
        finally:
            self.waiting, self._stopped = 0, True
            for task in self._running.values():
                task.cancel()

    def wake(self) -> None:
        self._wake.set()

    async def add(
        self,
        request: dict[str, Any],
        files: Mapping[str, Content],
        most_open: int,
        context: RequestContext | None = None,
        name: str | None = None,
        owner: contextlib.ExitStack | None = None,
    ) -> Job:
        job = await run_to_completion(self.store.add, request, files, most_open, name, context, owner)
        self._wake.set()
        self._announce()
        return job

    async def get(self, name: str) -> Job:
        return self._as_it_is(await asyncio.to_thread(self.store.get, name))

    async def page(self, after: Job | None, limit: int, descending: bool) -> list[Job]:
        return list(map(self._as_it_is, await asyncio.to_thread(self.store.page, after, limit, descending)))

    async def delete(self, job: Job) -> None:
        await asyncio.to_thread(self.store.delete, job)
        self._stop(job.id)
        self._announce()

    async def _schedule(self) -> None:
        found = await asyncio.to_thread(self.store.open_jobs)
        for name in self._running.keys() - {job.id for job in found}:  # deleted through another ingress or server
            self._stop(name)
        waiting = []
        for job in (each for each in found if each.id not in self._running and not self._blocked_reason(each)):
            if not self._has_room:
                waiting += [job] * (job.status == "queued")
            elif claimed := await asyncio.to_thread(self.store.claim, job):
                self._start(*claimed)
        self.waiting = len(waiting)
        yielding = [each for each in reversed(found) if each.background and each.id in self._running]
        for job in yielding[: sum(not each.background for each in waiting)]:
            self._stop(job.id)

    @property
    def _has_room(self) -> bool:
        return len(self._running) - len(self._unrecorded) < self._slots()

    def _as_it_is(self, job: Job) -> Job:
        error = self._unrecorded.get(job.id)
        return dataclasses.replace(job, status="failed", done=0, reached=0, error=error) if error else job

    def _stop(self, name: str) -> None:
        if task := self._running.get(name):
            task.cancel()

    def _start(self, job: Job, lock: IO[bytes]) -> None:
        async def attend() -> None:
            with request_context(job.request_id, job.background) as context:
                log(context, "job began", job=job.id)
                try:
                    await self._see_through(job)
                finally:
                    log(context, "job stopped", job=job.id)

        def ended(_: object) -> None:
            lock.close()
            del self._running[job.id]
            self._unrecorded.pop(job.id, None)
            self._wake.set()
            if self._stopped:  # its successor may have found the job still locked
                self._announce()

        self._running[job.id] = asyncio.create_task(attend())
        self._running[job.id].add_done_callback(ended)

    async def _see_through(self, job: Job, tries: int = _TRIES) -> None:
        try:
            await self._work(job)
        except RequestError as error:
            if error.code == "storage_error" and tries > 1:
                await asyncio.sleep(_TICK)
                await self._see_through(job, tries - 1)
            elif not isinstance(error, Unavailable):  # with the model away, it goes back to the queue and loses nothing
                await self._fail(job, error.code or "server_error", str(error))
        except Exception as error:
            cause = str(error) if isinstance(error, PolystageError) else f"{type(error).__name__}: {error}"
            await self._fail(job, "server_error", cause)

    async def _fail(self, job: Job, code: str, message: str) -> None:
        log(current_request(), "job failed", job=job.id, code=code)
        while True:
            try:
                return await run_to_completion(self.store.fail, job, code, message)
            except (RequestError, OSError):
                self._unrecorded[job.id] = {"code": code, "message": message}
                await asyncio.sleep(_TICK)
