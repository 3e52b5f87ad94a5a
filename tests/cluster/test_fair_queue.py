"""Who goes first where requests share threads or room."""

import asyncio
import functools
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from polystage.cluster.core.fair_queue import FairPool, VirtualClock, Window
from polystage.cluster.core.request_context import request_context


def serve_one(clock, tickets):
    tickets.remove(ticket := min(tickets, key=lambda each: each.finish))
    ticket.started = True
    clock.leave(ticket)
    return ticket


@given(st.integers(1, 300), st.lists(st.integers(1, 50), min_size=1, max_size=5))
def test_a_large_request_is_overtaken_for_a_bounded_time_by_clients_that_never_stop(cost, clients):
    clock, overtaken = VirtualClock(), 0
    tickets = [large := clock.enter(cost), *map(clock.enter, clients)]
    while (served := serve_one(clock, tickets)) is not large:
        overtaken += served.cost
        assert overtaken <= 4 * (1 + len(clients)) * cost + sum(clients)
        tickets.append(clock.enter(served.cost))


def test_a_small_request_goes_next_at_any_point_of_a_burst_of_large_ones():
    clock = VirtualClock()
    tickets = [clock.enter(1000) for _ in range(32)]
    while tickets:
        tickets.append(small := clock.enter(5))
        assert serve_one(clock, tickets) is small
        serve_one(clock, tickets)


def test_a_request_that_leaves_unserved_does_not_age_the_others():
    clock = VirtualClock()
    waiting = clock.enter(100)
    clock.leave(clock.enter(10**6))
    assert clock.enter(1).finish < waiting.finish


@pytest.mark.parametrize("size", [50, 100, 400, 1000, 5000])
def test_a_window_full_of_one_size_has_room_for_a_smaller_one(size):
    clock, window = VirtualClock(), Window(1000, reserve=500)
    places = [window.join(clock.enter(size), size) for _ in range(100)]
    assert 0 < sum(each.weight for each in places if each.admitted.is_set()) <= 1500
    assert window.join(clock.enter(10), 10).admitted.is_set()


def test_a_thread_goes_to_a_small_request_after_one_call_and_to_background_work_last():
    done, gate = [], threading.Event()

    def call(name):
        assert gate.wait(60)
        done.append(name)

    async def request(pool, name, cost, count):
        with (
            request_context(background=name == "background"),
            pool.running(cost, [functools.partial(call, name)] * count) as tasks,
        ):
            await asyncio.gather(*tasks)

    async def main():
        pool, tasks = FairPool(1), {}
        for name, cost, count in [("a", 80, 3), ("b", 80, 3), ("background", 1, 1), ("gone", 1, 1), ("small", 2, 2)]:
            tasks[name] = asyncio.create_task(request(pool, name, cost, count))
            for _ in range(3):
                await asyncio.sleep(0)
        tasks["gone"].cancel()
        await asyncio.wait([tasks.pop("gone")])
        gate.set()
        await asyncio.gather(*tasks.values())

    asyncio.run(main())
    assert done == ["a", "small", "small", "a", "a", "b", "b", "b", "background"]
