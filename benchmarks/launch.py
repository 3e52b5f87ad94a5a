"""Run one server for the length of a `with` block, and leave none of its processes behind."""

import contextlib
import http.client
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from polystage.platforms.errors import PolystageError
from polystage.platforms.ports import quiet_port

START_LIMIT = 900.0  # seconds
STOP_LIMIT = 30.0
QUIET_SECONDS, QUIET_CORES = 2.0, 0.4
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # never by way of http_proxy


@contextlib.contextmanager
def serving(command: Sequence[str], log: Path) -> Iterator[str]:
    """Start the command on a free loopback port and yield its URL once it is healthy and has gone quiet."""
    port = quiet_port("127.0.0.1")
    with log.open("wb") as output:
        try:
            process = subprocess.Popen(
                [*command, "--port", str(port)], stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT
            )
        except OSError as error:
            raise PolystageError(f"cannot run {command[0]}: {error.strerror}") from None
    try:
        deadline = time.monotonic() + START_LIMIT
        while not (_healthy(port) and _quiet(process)):
            if process.poll() is not None:
                raise PolystageError(f"exited with status {process.returncode} before it was ready")
            if time.monotonic() > deadline:
                raise PolystageError(f"not ready after {START_LIMIT:.0f} s")
            time.sleep(0.25)
        yield f"http://127.0.0.1:{port}"
    finally:
        _stop(process)


def _healthy(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


def _quiet(process: subprocess.Popen[bytes]) -> bool:
    """A server may answer before it has finished starting, as polystage does while its warm spare imports torch."""

    def used() -> float:
        root = psutil.Process(process.pid)
        return sum(sum(each.cpu_times()[:4]) for each in (root, *root.children(recursive=True)))

    try:
        before = used()
        time.sleep(QUIET_SECONDS)
        return used() - before < QUIET_SECONDS * QUIET_CORES
    except psutil.NoSuchProcess:
        return False


def _stop(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is not None:
        return
    descendants = psutil.Process(process.pid).children(recursive=True)  # they cannot be found once their parent is gone
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(STOP_LIMIT)
    process.kill()
    process.wait()
    for descendant in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            descendant.kill()
    psutil.wait_procs(descendants, timeout=5)
