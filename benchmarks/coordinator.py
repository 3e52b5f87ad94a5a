"""What attention groups' drivers spend on agreeing before each step: ``python -m benchmarks.coordinator``.

Each driver is a process, with TCP over loopback between them and no model. Where they outnumber the cores, only the
processor time says what one would spend on a core of its own. A network adds a round trip for each level of the tree.
"""

import argparse
import multiprocessing
import socket
import time
from multiprocessing.connection import Connection
from typing import Any

from polystage.engine.dp_coordinator import Coordinator, children_of
from polystage.platforms.ports import listen

STEPS = 2000
_NUMBERS = (1,) * 10  # as with three draft tokens


def _link() -> list[Connection]:
    with listen("127.0.0.1") as listener:
        ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
    for end in ends:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return [Connection(end.detach()) for end in ends]


def _drive(coordinator: Coordinator, results: Any) -> None:
    coordinator.exchange(*_NUMBERS)
    began, used = time.perf_counter(), time.process_time()
    for _ in range(STEPS):
        coordinator.exchange(*_NUMBERS)
    results.put((time.perf_counter() - began, time.process_time() - used))


def measure(groups: int) -> tuple[float, float]:
    """The seconds that a step's exchange takes, and the busiest driver's processor time for it."""
    context = multiprocessing.get_context("fork")
    links, results, drivers = {group: _link() for group in range(1, groups)}, context.Queue(), []
    for group in range(groups):
        children = [links[each][1] for each in children_of(group, groups)]
        coordinator = Coordinator(group, links[group][0] if group else None, children)
        drivers.append(context.Process(target=_drive, args=(coordinator, results), daemon=True))
        drivers[-1].start()
    taken, used = zip(*(results.get(timeout=120) for _ in drivers), strict=True)
    for driver in drivers:
        driver.join()
    return max(taken) / STEPS, max(used) / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, nargs="+", default=[2, 8, 32])
    for groups in parser.parse_args().groups:
        taken, used = measure(groups)
        print(f"{groups} groups: {taken * 1e3:.3f} ms a step, and {used * 1e3:.3f} ms of the busiest driver's CPU")


if __name__ == "__main__":
    main()
