import contextlib
import dataclasses
import os
import sqlite3
import subprocess
from types import SimpleNamespace

import pytest

from polystage.cluster.protocols.registry import ENDPOINTS


@pytest.fixture
def without_ranks(monkeypatch):
    """Lines of text go to the ``reply`` of ``local_server.FakeServedModel``, and whatever polls does so quickly."""

    endpoint = dataclasses.replace(ENDPOINTS["/v1/completions"], complete=lambda model, body, line: model.reply(body))
    monkeypatch.setitem(ENDPOINTS, endpoint.url, endpoint)
    for name in ("storage.job_queue._TICK", "batch.service._REPORT", "batch.service._RETRY"):
        monkeypatch.setattr(f"polystage.cluster.{name}", 0.02)


@pytest.fixture(params=["tmpfs", "SQLite alone"])
def disk(request, tmp_path, monkeypatch):
    """A ``folder``, and ``full``, a block in which its disk has no room."""
    (folder := tmp_path / "disk").mkdir()

    @contextlib.contextmanager
    def filled():
        with (folder / "filler").open("wb", buffering=0) as filler, pytest.raises(OSError, match="No space"):
            while True:
                filler.write(bytes(4096))
        yield
        (folder / "filler").unlink()

    class Full(sqlite3.Connection):
        def __exit__(self, *error):
            if self.total_changes:
                self.rollback()
                raise sqlite3.OperationalError("database or disk is full")
            return super().__exit__(*error)

    @contextlib.contextmanager
    def refusing():
        with monkeypatch.context() as patch:
            patch.setattr(sqlite3, "connect", Full)
            yield

    if request.param != "tmpfs":
        yield SimpleNamespace(folder=folder, full=refusing)
    elif os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", folder]).returncode:
        pytest.skip("mounting a small disk needs root")
    else:
        yield SimpleNamespace(folder=folder, full=filled)
        subprocess.run(["umount", "--lazy", folder], check=True)
