"""Letting the user who started a server on an embedded Ray, and nobody else, find that Ray and its token."""

import contextlib
import fcntl
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from polystage.platforms.folders import cache_folder

_SUFFIX = ".v1.json"  # the name carries the format's version


class LocalServer(NamedTuple):
    url: str
    application: str
    address: str
    token: str


@contextlib.contextmanager
def registered(server: LocalServer) -> Iterator[None]:
    """Only its owner can read the file. It counts for as long as it is locked, so a killed launcher's does not."""
    _folder().mkdir(parents=True, exist_ok=True, mode=0o700)
    running()
    with tempfile.NamedTemporaryFile("w", dir=_folder()) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        print(json.dumps(server._asdict()), file=file, flush=True)
        (path := Path(file.name + _SUFFIX)).hardlink_to(file.name)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def running() -> list[LocalServer]:
    """The files of those that have been killed are removed."""
    found = []
    for path in sorted(_folder().glob(f"*{_SUFFIX}")):
        with contextlib.suppress(FileNotFoundError), path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                found.append(LocalServer(**json.load(file)))
            else:
                path.with_name(path.name.removesuffix(_SUFFIX)).unlink(missing_ok=True)
                path.unlink()
    return found


def _folder() -> Path:
    return cache_folder() / "servers"
