"""Jobs on disk: a row in SQLite and a folder for each. A file counts only once its job's row says that it is there."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import sqlite3
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import IO, Any

from polystage.cluster.core.errors import NotFound, Overloaded, RequestError, StorageFull
from polystage.cluster.core.request_context import RequestContext
from polystage.cluster.storage.database import disk_full, on_disk, transaction
from polystage.cluster.storage.pending_changes import DELETED, FAILED, PendingChanges
from polystage.placement.options import Options
from polystage.placement.plan import size_text
from polystage.platforms.cards import GIB
from polystage.platforms.folders import state_folder

Content = bytes | IO[bytes] | Path  # a path is linked to, so it must not change afterwards
_STEPS = {
    2: """CREATE TABLE jobs (
        number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE NOT NULL, kind TEXT NOT NULL, model TEXT NOT NULL,
        request TEXT NOT NULL, status TEXT NOT NULL DEFAULT 'queued', done INTEGER NOT NULL DEFAULT 0, error TEXT,
        bytes INTEGER NOT NULL, created_at REAL NOT NULL, started_at REAL, ended_at REAL, expires_at REAL,
        request_id TEXT NOT NULL DEFAULT '', background INTEGER NOT NULL DEFAULT 0)""",
    # Until a job ends, servers that have its model keep moving its lease on.
    3: """ALTER TABLE jobs ADD fingerprint TEXT;
        ALTER TABLE jobs ADD owned INTEGER NOT NULL DEFAULT 0;
        ALTER TABLE jobs ADD leased_until REAL""",
    4: "ALTER TABLE jobs ADD reached REAL NOT NULL DEFAULT 0",
}
_SERVED = "model IN (SELECT value FROM json_each(:models))"
_KEPT = "coalesce(expires_at > :now, 1) AND id NOT IN (SELECT value FROM json_each(:deleted))"
_MINE = f"kind = :kind AND {_SERVED} AND {_KEPT}"
_OPEN = "status IN ('queued', 'in_progress')"
_COMPLETED = "status = 'completed', ended_at = :now, expires_at = :now + :expiry"
_FAILED = "status = 'failed', ended_at = :now, expires_at = :now + :expiry, done = 0, reached = 0"
_FAILED += ", bytes = length(request), error = :error"
_AMENDED = "request = json_patch(request, :changes)"
_FOLDER = re.compile(r"[a-z]+_[0-9a-f]{32}")
_LOCK, _OWNER = "lock", "owner"  # empty files, locked by whoever runs a job and whoever waits for it
_LEAST_LEASE = 60  # seconds, which is many sweeps
_ORPHAN = 600  # seconds after which a folder without a row is not one that is still being made


@dataclass
class Job:
    id: str
    request: dict[str, Any]
    status: str  # "queued", "in_progress", "completed" or "failed"
    done: int  # the parts of it that are safely on disk
    error: dict[str, str] | None
    created_at: float
    started_at: float | None
    ended_at: float | None
    expires_at: float | None
    bytes: int  # of its files
    request_id: str  # of the request that made it
    background: bool  # it gives way to the others
    fingerprint: str | None  # of the model that made those parts
    owned: bool  # it lasts only as long as the request that waits for it
    reached: float  # the most parts that work on it has got through, whether or not they are on disk

    @property
    def ended(self) -> bool:
        return self.status in ("completed", "failed")


_COLUMNS = ", ".join(each.name for each in fields(Job)).replace("bytes", "bytes - length(request)")


class JobStore:
    """Some models' jobs of one kind. Its methods block. Whoever holds a job's lock is the one to run it."""

    def __init__(self, state: Path, kind: str, models: Callable[[], list[str]], expiry: float, most_bytes: int) -> None:
        """``models`` gives their names as they are now. New jobs are the first one's."""
        self._path, self._root = state / "jobs.sqlite", state / "jobs"
        self._kind, self._models, self._pending = kind, models, PendingChanges(state)
        self.full = disk_full(state)  # what a job shows when there was no room to record why it stopped
        self.expiry, self.most_bytes = expiry, most_bytes

    @classmethod
    def of(cls, options: Options, kind: str, models: Callable[[], list[str]]) -> "JobStore":
        return cls(Path(options.state_dir or state_folder()), kind, models, *limits_of(options))

    def folder(self, job: Job) -> Path:
        return self._root / job.id

    def id_of(self, name: str) -> str:
        """That of a job which is added under this name."""
        return f"{self._kind}_{hashlib.sha256(name.encode()).hexdigest()[:32]}"

    def add(
        self,
        request: dict[str, Any],
        files: Mapping[str, Content],
        most_open: int | None,
        name: str | None = None,
        context: RequestContext | None = None,
        owner: contextlib.ExitStack | None = None,
    ) -> Job:
        """With no ``most_open`` there is nothing to do, and it is completed. A ``name`` that is taken gives its job.

        A job with an ``owner`` is dropped once that has closed, or its process has died.
        """
        text, job_id = json.dumps(request), self.id_of(name or uuid.uuid4().hex)
        folder = self._root / job_id
        self._record_pending()
        if name:
            with self._store() as store:
                if found := self._select(store, "AND id = :id", id=job_id):
                    return found[0]
        values = {
            "id": job_id,
            "text": text,
            "request_id": context.id if context else "",
            "background": bool(context and context.background),
            "owned": bool(owner),
        }
        try:
            with on_disk(self._root):
                self._path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
                shutil.rmtree(folder, ignore_errors=True)  # what an attempt that was cut short has left
                folder.mkdir(parents=True, mode=0o700)
                if owner:
                    fcntl.flock(owner.enter_context((folder / _OWNER).open("wb")), fcntl.LOCK_EX)
                _write(folder, {**files, _LOCK: b""})
                size = sum(each.stat().st_size for each in folder.iterdir())
            with self._store(create=True) as store:
                store.execute("BEGIN IMMEDIATE")
                (count,) = self._execute(store, f"SELECT count(*) FROM jobs WHERE {_MINE} AND {_OPEN}").fetchone()
                if most_open is not None and count >= most_open:
                    message = f"The server has its limit of {most_open} jobs in hand. Try again later."
                    raise Overloaded(message)
                # A result that is on this disk already is never turned away.
                if most_open is not None or not any(isinstance(each, Path) for each in files.values()):
                    self._check_room(store, len(text) + size)
                columns = "id, kind, model, request, bytes, created_at, request_id, background, owned, leased_until"
                row = ":id, :kind, :model, :text, length(:text) + :size, :now, "
                row += ":request_id, :background, :owned, :now + :lease"
                self._execute(store, f"REPLACE INTO jobs ({columns}) VALUES ({row})", size=size, **values)
                job = self._find(store, job_id)
                if most_open is None:
                    self._execute(store, f"UPDATE jobs SET {_COMPLETED} WHERE id = :id", id=job_id)
                    job = (self._select(store, "AND id = :id", id=job_id) or [job])[0]
                return job
        except RequestError:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def get(self, name: str) -> Job:
        with self._store() as store:
            return self._find(store, name)

    def page(self, after: Job | None, limit: int, descending: bool, purpose: str | None = None) -> list[Job]:
        """``after`` may be another model's. A negative ``limit`` is none."""
        sign, order = ("<", "DESC") if descending else (">", "ASC")
        with self._store() as store:
            beyond = f"AND (created_at, id) {sign} (:since, :after)" if after else ""
            chosen = "AND json_extract(request, '$.purpose') = :purpose" if purpose else ""
            clauses = f"{beyond} {chosen} ORDER BY created_at {order}, id {order} LIMIT :limit"
            start = {"since": after.created_at, "after": after.id} if after else {}
            return self._select(store, clauses, limit=limit, purpose=purpose, **start)

    def open_jobs(self) -> list[Job]:
        """Those that have not ended, in the order that they should run."""
        with self._store() as store:
            found = self._select(store, f"AND {_OPEN} ORDER BY background, number")
        return [each for each in found if not each.ended]

    def claim(self, job: Job) -> tuple[Job, IO[bytes]] | None:
        """The job as it now is and its lock, unless another has it. Closing that, or dying, lets the job go."""
        with contextlib.suppress(RequestError), contextlib.ExitStack() as stack:
            if lock := self._lock(job):
                stack.enter_context(lock)
                if not (job := self.get(job.id)).ended and not (job.owned and self._ownerless(job.id)):
                    stack.pop_all()
                    return job, lock
        return None

    def begin(self, job: Job, fingerprint: str | None = None) -> None:
        began = "status = 'in_progress', started_at = coalesce(started_at, :now)"
        self._update(job, f"{began}, fingerprint = :fingerprint", fingerprint=fingerprint)

    def start_again(self, job: Job, changes: dict[str, Any], inputs: list[str]) -> Job:
        """Drop all of its files but the ``inputs``, and amend it in the same step."""
        self._settle(
            job, f"done = 0, reached = 0, {_AMENDED}", self._files(job, [*inputs, _LOCK]), changes=json.dumps(changes)
        )
        return self.get(job.id)

    def keep(self, job: Job, done: int, files: dict[str, bytes], outdated: list[str]) -> None:
        """Record that ``done`` parts are finished, of which these files are the last's. They must also fit twice.

        That is for joining them at the end.
        """
        with self._store() as store:
            self._find(store, job.id)
            (held,) = store.execute("SELECT bytes FROM jobs WHERE id = ?", [job.id]).fetchone()
            self._check_room(store, (held if job.done else 0) + sum(map(len, files.values())))
        with on_disk(self._root):
            _write(self.folder(job), files)
        self._settle(job, "done = :done", outdated, done=done)
        job.done = done

    def reach(self, job: Job, parts: float) -> None:
        """It never lowers ``reached``, so a job that repeats work after a restart does not seem to go back."""
        self._update(job, "reached = max(reached, :parts)", parts=parts)
        job.reached = max(job.reached, parts)

    def amend(self, job: Job, changes: dict[str, Any]) -> Job:
        """Merge these into its request, where None removes a key, and measure its files again."""
        self._settle(job, _AMENDED, [], changes=json.dumps(changes))
        return self.get(job.id)

    def stamp(self, job: Job, key: str) -> None:
        """Put the time in its request under this key, even if the disk is full."""
        try:
            self.amend(job, {key: int(time.time())})
        except RequestError as error:
            if not error.from_storage:
                raise
            with on_disk(self._root):
                self._pending.add(job.id, key)

    def check_room(self) -> None:
        with self._store() as store:
            self._check_room(store, 0)

    def complete(self, job: Job, result: str | None) -> None:
        """All but the file ``result`` then goes."""
        with on_disk(self._root):
            _sync(self.folder(job) / (result or ""), self.folder(job))
        self._settle(job, _COMPLETED, self._files(job, [result]))

    def fail(self, job: Job, code: str, message: str) -> None:
        """Its files go first, to make room for the record. If that frees too little, it fails with ``disk_full``."""
        if job.id not in {each.id for each in self.open_jobs()}:
            return
        for name in self._files(job, [_LOCK]):
            (self.folder(job) / name).unlink(missing_ok=True)
        try:
            self._update(job, _FAILED, error=json.dumps({"code": code, "message": message}))
        except StorageFull:
            self._pending.add(job.id, FAILED)

    def delete(self, job: Job) -> None:
        """It works even if the disk is full."""
        self._delete([job.id])

    def sweep(self) -> None:
        """Remove what has expired or has no row or owner, of any model, and requeue what nobody is running."""
        with self._store() as store:
            expired, owned = self._ids(store, "expires_at <= :now"), self._ids(store, "owned")
            known = set(self._ids(store, "TRUE"))
            running = self._select(store, "AND status = 'in_progress'")
        self._delete([*expired, *filter(self._ownerless, owned)])
        for folder in (each for each in self._root.glob("*") if each.name not in known):
            with contextlib.suppress(OSError):
                if _FOLDER.fullmatch(folder.name) and time.time() - folder.stat().st_mtime > _ORPHAN:
                    shutil.rmtree(folder)
        self._record_pending()
        self._renew_leases()
        for job in running:
            if claimed := self.claim(job):
                with claimed[1]:
                    self._update(job, "status = 'queued'")

    def expire_unserved(self) -> None:
        """Remove unfinished jobs, of any kind, whose model no server has had for as long as an ended job is kept.

        Only for a store that has all of its server's models: after a long stop, their leases have run out too.
        """
        with self._store() as store:
            lapsed = self._ids(store, f"{_OPEN} AND NOT {_SERVED} AND leased_until <= :now")
        self._delete(lapsed)

    def _renew_leases(self) -> None:
        """Those of its models' jobs, once a hundredth has run. A job from version 2 gets its first from any server."""
        due = f"{_OPEN} AND (leased_until IS NULL OR {_SERVED} AND leased_until < :now + 0.99 * :lease)"
        with self._store() as store:
            self._execute(store, f"UPDATE jobs SET leased_until = :now + :lease WHERE {due}")

    def _delete(self, names: list[str]) -> None:
        try:
            with self._store() as store:
                store.executemany("DELETE FROM jobs WHERE id = ?", zip(names))
            unrecorded = []
        except RequestError as error:  # even deleting a row takes room
            if not error.from_storage:
                raise
            unrecorded = names
        for name in names:  # before any pending change is written, since the disk may have run out of inodes too
            shutil.rmtree(self._root / name, ignore_errors=True)
        with on_disk(self._root):
            for name in unrecorded:
                self._pending.add(name, DELETED)

    @property
    def _no_room(self) -> dict[str, str]:
        return {"code": "disk_full", "message": str(self.full)}

    def _record_pending(self) -> None:
        statements = {DELETED: "DELETE FROM jobs", FAILED: f"UPDATE jobs SET {_FAILED}"}
        with on_disk(self._root):
            for change in self._pending.read():
                statement = statements.get(change.key, f"UPDATE jobs SET {_AMENDED}")
                values = {"changes": json.dumps({change.key: change.time}), "error": json.dumps(self._no_room)}
                with self._store() as store:
                    self._execute(store, f"{statement} WHERE id = :id", id=change.job, now=change.time, **values)
                self._pending.remove(change)

    def _ownerless(self, name: str) -> bool:
        with on_disk(self._root):
            try:
                with (self._root / name / _OWNER).open("rb") as lock:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)  # shared, so that no look is taken for an owner
            except BlockingIOError:
                return False
            except FileNotFoundError:
                pass
        return True

    def _files(self, job: Job, but: Sequence[str | None]) -> list[str]:
        with on_disk(self._root):
            return [each.name for each in self.folder(job).glob("*") if each.name not in (*but, _OWNER)]

    def _lock(self, job: Job) -> IO[bytes] | None:
        with on_disk(self._root):
            self.folder(job).mkdir(parents=True, exist_ok=True, mode=0o700)  # one that lost its files must still end
            lock = (self.folder(job) / _LOCK).open("ab")
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock.close()
                return None
        return lock

    def _settle(self, job: Job, changes: str, outdated: list[str], /, **values: Any) -> None:
        with on_disk(self._root):
            size = sum(each.stat().st_size for each in self.folder(job).iterdir() if each.name not in outdated)
            if self._update(job, f"{changes}, bytes = length(request) + :size", size=size, **values):
                for name in outdated:
                    (self.folder(job) / name).unlink(missing_ok=True)

    def _update(self, job: Job, changes: str, /, **values: Any) -> bool:
        """False if it has ended or gone."""
        with self._store() as store:
            statement = f"UPDATE jobs SET {changes} WHERE id = :id AND {_OPEN}"
            return self._execute(store, statement, id=job.id, **values).rowcount > 0

    def _check_room(self, store: sqlite3.Connection, size: int) -> None:
        if store.execute("SELECT total(bytes) FROM jobs").fetchone()[0] + size > self.most_bytes:
            message = f"Jobs would take over the limit of {size_text(self.most_bytes)} of disk."
            raise StorageFull(f"{message} Delete some, or raise --job-disk-gib.", code="disk_limit")

    def _find(self, store: sqlite3.Connection, name: str) -> Job:
        found = self._select(store, "AND id = :id", id=name) if _FOLDER.fullmatch(name) else []
        if not found:
            raise NotFound(f"There is no {self._kind} {name[:100]}. It may have expired.", code="not_found")
        return found[0]

    def _select(self, store: sqlite3.Connection, clauses: str, **values: Any) -> list[Job]:
        stamps: dict[str, dict[str, int]] = defaultdict(dict)
        for change in self._pending.read():  # first, since it goes only after its row has changed
            stamps[change.job][change.key] = change.time
        deleted = json.dumps([name for name, keys in stamps.items() if DELETED in keys])
        rows = self._execute(store, f"SELECT {_COLUMNS} FROM jobs WHERE {_MINE} {clauses}", deleted=deleted, **values)
        jobs = []
        for name, request, status, done, error, *rest in rows:
            failed = stamps[name].pop(FAILED, None)
            job = Job(name, stamps[name] | json.loads(request), status, done, error and json.loads(error), *rest)
            if failed:
                job.status, job.error, job.done, job.reached = "failed", self._no_room, 0, 0
                job.ended_at, job.expires_at = failed, failed + self.expiry
            jobs.append(job)
        return jobs

    def _ids(self, store: sqlite3.Connection, condition: str) -> list[str]:
        """Among all jobs, of any kind and model."""
        return [name for (name,) in self._execute(store, f"SELECT id FROM jobs WHERE {condition}")]

    def _execute(self, store: sqlite3.Connection, statement: str, **values: Any) -> sqlite3.Cursor:
        models = self._models()
        own = {"kind": self._kind, "model": models[0], "models": json.dumps(models)}
        times = {"now": time.time(), "expiry": self.expiry, "lease": max(self.expiry, _LEAST_LEASE)}
        return store.execute(statement, {**own, **times, "deleted": "[]", **values})

    def _store(self, create: bool = False) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        return transaction(self._path, _STEPS, create)


def limits_of(options: Options) -> tuple[float, int]:
    """A store's ``expiry`` in seconds, and its ``most_bytes``."""
    return options.job_expiry_hours * 3600, int(options.job_disk_gib * GIB)


def _write(folder: Path, files: Mapping[str, Content]) -> None:
    for name, content in files.items():
        if isinstance(content, bytes):
            (folder / name).write_bytes(content)
        elif isinstance(content, Path):
            try:
                (folder / name).hardlink_to(content)
            except OSError:  # some volumes have no links
                shutil.copyfile(content, folder / name)
        else:
            with (folder / name).open("wb") as target:
                shutil.copyfileobj(content, target)
    _sync(*(folder / name for name in files), folder)


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
