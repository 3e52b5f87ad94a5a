"""A batch's output, which is also its only record of what is done.

A row's id holds its line's place and a digest of that line. So a rerun knows which lines to pass over, and whether the
rows are of this input at all, with a byte of memory for each line. A row also has the fingerprint of the model that
answered it, if one did.
"""

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from polystage.cluster.batch.lines import Line, read_lines
from polystage.cluster.protocols.sse import compact
from polystage.platforms.errors import PolystageError

_START = b'{"id":"batch_req_'
_ROW = re.compile(re.escape(_START) + rb'([0-9]{1,12})_([0-9a-f]{24})",(?:"fingerprint":"([0-9a-f-]+)",)?"custom_id":')
_SUCCESS = b',"error":null}\n'
_SYNC = 1.0  # seconds


class BatchOutput(contextlib.ExitStack):
    """Making one reads every file through, and raises, having changed nothing, if they do not match.

    That blocks, as do writing and closing, which are for one thread at a time.
    """

    def __init__(self, source: Path, salt: str, output: Path, errors: Path | None = None) -> None:
        """``salt`` names the models. Rows that failed go to ``errors``, if that is given."""
        super().__init__()
        self.source, self._salt = source, salt
        self.completed = self.failed = 0
        self.fingerprints: set[str] = set()  # of its rows, and of the lines that are being answered
        self._done = bytearray(1 + sum(1 for _ in read_lines(source)))
        self._balance = 0  # the rows' digests, less those of their lines
        self._synced = time.monotonic()
        with contextlib.ExitStack() as stack:
            self._files = [stack.enter_context(_locked(each)) for each in (output, errors) if each]
            ends = [self._scan(each) for each in self._files]
            if self.completed or self.failed:
                self._balance -= sum(line.digest(salt) for line in read_lines(source) if self.has(line))
            if self._balance:
                raise self._unrelated(self._files[0])
            for file, end in zip(self._files, ends, strict=True):
                file.truncate(end)  # a row that a kill cut short
            self._locks = self.enter_context(stack.pop_all())
        self.callback(self._sync)

    @property
    def total(self) -> int:
        return len(self._done) - 1

    @property
    def left(self) -> int:
        return self.total - self.completed - self.failed

    def has(self, line: Line) -> bool:
        if line.ordinal > self.total:
            raise PolystageError(f"{self.source} has grown while it was being read. Run this again for the rest.")
        return bool(self._done[line.ordinal])

    def row_id(self, line: Line) -> str:
        return f"batch_req_{line.ordinal}_{line.digest(self._salt):024x}"

    def add(
        self,
        line: Line,
        custom_id: Any,
        status: int | None,
        body: bytes,
        error: dict[str, Any] | None,
        fingerprint: str | None = None,
    ) -> None:
        """``body`` is JSON on one line. A line that was no request has no ``status``."""
        name = self.row_id(line)
        response = (
            b'{"status_code":%d,"request_id":"%s","body":%s}' % (status, name.encode(), body) if status else b"null"
        )
        maker = b'"fingerprint":"%s",' % fingerprint.encode() if fingerprint else b""
        fields = name.encode(), maker, compact(custom_id).encode(), response, compact(error).encode()
        row = memoryview(b'{"id":"%s",%s"custom_id":%s,"response":%s,"error":%s}\n' % fields)
        file = self._files[-1 if error else 0]
        end = file.seek(0, os.SEEK_END)
        try:
            while row:
                row = row[file.write(row) :]
        except OSError:
            file.truncate(end)
            raise
        self._count(line.ordinal, not error)
        if time.monotonic() > self._synced + _SYNC:
            self._sync()

    def start_again(self, move_away: Callable[[Path], object]) -> None:
        """With empty files, in the places that ``move_away`` leaves free."""
        self._sync()
        for at, path in enumerate(Path(each.name) for each in self._files):
            move_away(path)
            self._files[at] = self._locks.enter_context(_locked(path))
        self._done, self.fingerprints = bytearray(len(self._done)), set()
        self.completed = self.failed = 0

    def _count(self, ordinal: int, succeeded: bool) -> None:
        self._done[ordinal] = 1
        self.completed, self.failed = self.completed + succeeded, self.failed + (not succeeded)

    def _sync(self) -> None:
        for file in self._files:
            os.fsync(file.fileno())
        self._synced = time.monotonic()

    def _scan(self, file: IO[bytes]) -> int:
        """Returns where its last whole row ends."""
        end = 0
        with Path(file.name).open("rb") as rows:
            while start := rows.readline(1 << 10):
                size, tail = len(start), start
                while not tail.endswith(b"\n") and (more := rows.readline(1 << 20)):
                    size, tail = size + len(more), tail[-len(_SUCCESS) :] + more
                # After a power cut, the end of a file may read as zeros.
                if not tail.endswith(b"\n") and _START.startswith(start[: len(_START)].rstrip(b"\0" * bool(end))):
                    break
                match = _ROW.match(start)
                if not match or not 0 < int(match[1]) <= self.total or self._done[int(match[1])]:
                    raise self._unrelated(file)
                self._count(int(match[1]), tail.replace(b"\r", b"").endswith(_SUCCESS))
                self._balance += int(match[2], 16)
                if match[3]:
                    self.fingerprints.add(match[3].decode())
                end += size
        return end

    def _unrelated(self, file: IO[bytes]) -> PolystageError:
        return PolystageError(
            f"{file.name} holds something other than this model's results for the lines of {self.source}, "
            "and is left as it is. Give -o another file, or delete it."
        )


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[IO[bytes]]:
    if path.exists() and not path.is_file():
        raise PolystageError(f"{path} is not a regular file. Give -o one, so that a rerun can carry on from it.")
    with path.open("ab", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise PolystageError(f"Another batch is writing to {path}. Wait for it, or give -o another file.") from None
        yield file
