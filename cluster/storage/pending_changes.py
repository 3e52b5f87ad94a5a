"""Changes to jobs that the disk has no room to record. Each waits as an empty file, which takes none.

So they outlive the server, and others that share the folder see them. Each is named ``JOB.KEY.pending``.
"""

import contextlib
from pathlib import Path
from typing import NamedTuple

DELETED, FAILED = "deleted", "failed"  # any other key is one of the job's request, which gets the change's time
_PATTERN = "*_" + "[0-9a-f]" * 32 + ".*.pending"


class PendingChange(NamedTuple):
    job: str
    key: str
    time: int


class PendingChanges:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add(self, job: str, key: str) -> None:
        (self._folder / f"{job}.{key}.pending").touch()

    def remove(self, change: PendingChange) -> None:
        (self._folder / f"{change.job}.{change.key}.pending").unlink(missing_ok=True)

    def read(self) -> list[PendingChange]:
        found = []
        for path in self._folder.glob(_PATTERN):
            job, _, key = path.stem.partition(".")
            with contextlib.suppress(FileNotFoundError):  # another server has just recorded it
                found.append(PendingChange(job, key, int(path.stat().st_mtime)))
        return found
