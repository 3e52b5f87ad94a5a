"""Using the state folder: its versioned SQLite files, which several servers may share, and what its disk can do."""

import contextlib
import errno
import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path

from polystage.cluster.core.errors import InternalError, StorageFull


def disk_full(path: Path) -> StorageFull:
    return StorageFull(f"The disk of {path} is full. Free some of it, or move --state-dir.", code="disk_full")


@contextlib.contextmanager
def on_disk(path: Path) -> Iterator[None]:
    """Explains what goes wrong with reading or writing there."""
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "disk is full" in str(error):
            raise disk_full(path) from None
        message = f"{path} cannot be used ({error}). Check --state-dir and its disk."
        raise InternalError(message, code="storage_error") from None


@contextlib.contextmanager
def transaction(path: Path, steps: Mapping[int, str], create: bool = False) -> Iterator[sqlite3.Connection]:
    """It blocks. No file is made until there is something to keep.

    ``steps`` has, for each version that can be read, what makes it from the one before. The first begins with nothing.
    """
    with on_disk(path):
        if create:
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with contextlib.closing(sqlite3.connect(path if create or path.exists() else ":memory:", 30)) as store:
            found, latest = _version(store), max(steps)
            if found and found not in steps:
                remedy = "Upgrade polystage." if found > latest else "Serve from it once with polystage 0.1.0."
                raise InternalError(f"{path} is of version {found}, not {latest}. {remedy}")
            store.execute("PRAGMA secure_delete = ON")  # what is deleted leaves nothing in the file
            if found < latest:
                with store:
                    store.execute("BEGIN IMMEDIATE")  # another server may be doing the same
                    due = [step for version, step in steps.items() if version > _version(store)]
                    for statement in ";".join(due).split(";"):
                        store.execute(statement)
                    store.execute(f"PRAGMA user_version = {latest}")
            with store:
                yield store


def _version(store: sqlite3.Connection) -> int:
    return int(store.execute("PRAGMA user_version").fetchone()[0])
