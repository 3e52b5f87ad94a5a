"""Killing an embedded Ray's processes even if the launcher is killed outright.

Ray's daemons die with their parent, but its agents linger for minutes trying to report that, and a stuck rank would
keep its card. This runs as a small process that waits for its standard input to close.
"""

import contextlib
import select
import subprocess
import sys
from collections.abc import Iterable, Iterator

import psutil

_SCAN_INTERVAL = 5.0  # seconds between looks for new descendants; once a parent is dead they cannot be found


@contextlib.contextmanager
def watching(daemons: Iterable[psutil.Process]) -> Iterator[None]:
    command = [sys.executable, "-m", __name__, *(str(each.pid) for each in daemons)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as reaper:
        try:
            yield
        finally:
            reaper.kill()  # the launcher lives, and will do the job itself


def with_descendants(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    found = {each for each in processes if each.is_running()}
    pids = {each.pid for each in found}
    for each in list(found):
        with contextlib.suppress(psutil.NoSuchProcess):
            found.update(() if each.ppid() in pids else each.children(recursive=True))
    return found


def kill(processes: set[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=5)


if __name__ == "__main__":
    _known = with_descendants(psutil.Process(pid) for pid in map(int, sys.argv[1:]) if psutil.pid_exists(pid))
    while not select.select([sys.stdin], [], [], _SCAN_INTERVAL)[0]:
        _known = with_descendants(_known)
    kill(with_descendants(_known))
