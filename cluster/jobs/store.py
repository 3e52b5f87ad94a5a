"""Jobs on disk: a row in SQLite and a folder for each. A file counts only once its job's row says that it is there."""

import contextlib
import fcntl
import json
import os
import re
import shutil
import sqlite3
import time
import uuid
from dataclasses import dataclass, fields
from pathlib import Path
from typing import IO, Any

from polystage.cluster.api.errors import ApiError
from polystage.cluster.state import on_disk, transaction
from polystage.placement.plan import size_text

FORMAT = 1
_TABLE = """CREATE TABLE IF NOT EXISTS jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE NOT NULL, kind TEXT NOT NULL, model TEXT NOT NULL,
    request TEXT NOT NULL, status TEXT NOT NULL DEFAULT 'queued', done INTEGER NOT NULL DEFAULT 0, error TEXT,
    bytes INTEGER NOT NULL, created_at REAL NOT NULL, started_at REAL, ended_at REAL, expires_at REAL)"""
_MINE = "kind = :kind AND model = :model AND coalesce(expires_at > :now, 1)"
_OPEN = "status IN ('queued', 'in_progress')"
_FOLDER = re.compile(r"[a-z]+_[0-9a-f]{32}")
_LOCK = "lock"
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

    @property
    def ended(self) -> bool:
        return self.status in ("completed", "failed")


_COLUMNS = ", ".join(each.name for each in fields(Job))


class JobStore:
    """One model's jobs of one kind. Its methods block. Whoever holds a job's lock is the one to run it."""

    def __init__(self, state: Path, kind: str, model: str, expiry: float, most_bytes: int) -> None:
        self._path, self._root = state / "jobs.sqlite", state / "jobs"
        self._kind, self._model, self._expiry, self._most_bytes = kind, model, expiry, most_bytes
        self.sweep()  # a store that cannot be read stops the launch

    def folder(self, job: Job) -> Path:
        return self._root / job.id

    def add(self, request: dict[str, Any], files: dict[str, bytes], most_open: int) -> Job:
        name, text = f"{self._kind}_{uuid.uuid4().hex}", json.dumps(request)
        size = len(text) + sum(map(len, files.values()))
        try:
            with self._store(create=True) as store:
                store.execute("BEGIN IMMEDIATE")
                if self._ask(store, f"SELECT count(*) FROM jobs WHERE {_MINE} AND {_OPEN}").fetchone()[0] >= most_open:
                    raise ApiError(
                        f"The server has its limit of {most_open} jobs in hand. Try again later.", status=429
                    )
                self._check_room(store, size)
                (self._root / name).mkdir(parents=True, mode=0o700)
                _write(self._root / name, files | {_LOCK: b""})
                values = "(id, kind, model, request, bytes, created_at) VALUES (:id, :kind, :model, :text, :size, :now)"
                self._ask(store, f"INSERT INTO jobs {values}", id=name, text=text, size=size)
                return self._find(store, name)
        except ApiError:
            shutil.rmtree(self._root / name, ignore_errors=True)
            raise

    def get(self, name: str) -> Job:
        with self._store() as store:
            return self._find(store, name)

    def page(self, after: str | None, limit: int, descending: bool) -> list[Job]:
        sign, order = ("<", "DESC") if descending else (">", "ASC")
        with self._store() as store:
            if after:
                self._find(store, after)
            beyond = f"AND number {sign} (SELECT number FROM jobs WHERE id = :after)" if after else ""
            return self._select(store, f"{beyond} ORDER BY number {order} LIMIT :limit", after=after, limit=limit)

    def open_jobs(self) -> list[Job]:
        """Those that have not ended, oldest first."""
        with self._store() as store:
            return self._select(store, f"AND {_OPEN} ORDER BY number")

    def claim(self, job: Job) -> tuple[Job, IO[bytes]] | None:
        """The job as it now is and its lock, unless another has it. Closing that, or dying, lets the job go."""
        with contextlib.suppress(ApiError), contextlib.ExitStack() as stack:
            if lock := self._lock(job):
                stack.enter_context(lock)
                if not (job := self.get(job.id)).ended:
                    stack.pop_all()
                    return job, lock
        return None

    def begin(self, job: Job) -> None:
        self._update(job, "status = 'in_progress', started_at = coalesce(started_at, :now)")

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

    def complete(self, job: Job, result: str) -> None:
        """All but the file ``result`` then goes."""
        with on_disk(self._root):
            _sync(self.folder(job) / result, self.folder(job))
            rest = [each.name for each in self.folder(job).iterdir() if each.name != result]
        self._settle(job, "status = 'completed', ended_at = :now, expires_at = :now + :expiry", rest)

    def fail(self, job: Job, code: str, message: str) -> None:
        """Its files go first, since a full disk has no room for the record."""
        if job.id not in {each.id for each in self.open_jobs()}:
            return
        for each in self.folder(job).glob("*"):
            if each.name != _LOCK:
                each.unlink(missing_ok=True)
        ended = "status = 'failed', ended_at = :now, expires_at = :now + :expiry, done = 0, bytes = length(request)"
        self._update(job, f"{ended}, error = :error", error=json.dumps({"code": code, "message": message}))

    def delete(self, job: Job) -> None:
        try:
            self._forget(job)
        except ApiError as error:
            if error.code != "disk_full":
                raise
            shutil.rmtree(self.folder(job), ignore_errors=True)  # even deleting a row takes room
            self._forget(job)
        shutil.rmtree(self.folder(job), ignore_errors=True)

    def sweep(self) -> None:
        """Remove what has expired or has no row, of any model, and put back in the queue what nobody is running."""
        with self._store() as store:
            expired = self._ask(store, "SELECT id FROM jobs WHERE expires_at <= :now").fetchall()
            for (name,) in expired:
                shutil.rmtree(self._root / name, ignore_errors=True)
            store.executemany("DELETE FROM jobs WHERE id = ?", expired)
            known = {name for (name,) in store.execute("SELECT id FROM jobs")}
            running = self._select(store, "AND status = 'in_progress'")
        for folder in (each for each in self._root.glob("*") if each.name not in known):
            with contextlib.suppress(OSError):
                if _FOLDER.fullmatch(folder.name) and time.time() - folder.stat().st_mtime > _ORPHAN:
                    shutil.rmtree(folder)
        for job in running:
            if claimed := self.claim(job):
                with claimed[1]:
                    self._update(job, "status = 'queued'")

    def _forget(self, job: Job) -> None:
        with self._store() as store:
            store.execute("DELETE FROM jobs WHERE id = ?", [job.id])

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

    def _settle(self, job: Job, changes: str, outdated: list[str], **values: Any) -> None:
        with on_disk(self._root):
            size = sum(each.stat().st_size for each in self.folder(job).iterdir() if each.name not in outdated)
            if self._update(job, f"{changes}, bytes = length(request) + :size", size=size, **values):
                for name in outdated:
                    (self.folder(job) / name).unlink(missing_ok=True)

    def _update(self, job: Job, changes: str, **values: Any) -> bool:
        """False if it has ended or gone."""
        with self._store() as store:
            statement = f"UPDATE jobs SET {changes} WHERE id = :id AND {_OPEN}"
            return self._ask(store, statement, id=job.id, expiry=self._expiry, **values).rowcount > 0

    def _check_room(self, store: sqlite3.Connection, size: int) -> None:
        if store.execute("SELECT total(bytes) FROM jobs").fetchone()[0] + size > self._most_bytes:
            message = f"Jobs would take over the limit of {size_text(self._most_bytes)} of disk."
            raise ApiError(f"{message} Delete some, or raise --job-disk-gib.", status=507, code="disk_limit")

    def _find(self, store: sqlite3.Connection, name: str) -> Job:
        found = self._select(store, "AND id = :id", id=name) if _FOLDER.fullmatch(name) else []
        if not found:
            raise ApiError(f"There is no {self._kind} {name[:100]}. It may have expired.", status=404, code="not_found")
        return found[0]

    def _select(self, store: sqlite3.Connection, clauses: str, **values: Any) -> list[Job]:
        rows = self._ask(store, f"SELECT {_COLUMNS} FROM jobs WHERE {_MINE} {clauses}", **values)
        return [
            Job(name, json.loads(request), status, done, error and json.loads(error), *times)
            for name, request, status, done, error, *times in rows
        ]

    def _ask(self, store: sqlite3.Connection, statement: str, **values: Any) -> sqlite3.Cursor:
        return store.execute(statement, {"kind": self._kind, "model": self._model, "now": time.time(), **values})

    def _store(self, create: bool = False) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        return transaction(self._path, _TABLE, FORMAT, create)


def _write(folder: Path, files: dict[str, bytes]) -> None:
    for name, data in files.items():
        (folder / name).write_bytes(data)
    _sync(*(folder / name for name in files), folder)


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
