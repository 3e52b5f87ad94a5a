"""The tower's results are shared, bounded and given up, whatever the order of events."""

import asyncio
import contextlib
from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from polystage.actors.wire import Parcel
from polystage.cluster.text.encodings import Encodings, Run

ARRIVALS = st.lists(st.integers(0, 5), min_size=1, max_size=4)
EVENTS = st.lists(st.one_of(ARRIVALS, st.just("encoded"), st.integers(0, 9)), max_size=40)


@given(EVENTS)
def test_any_order_of_arrivals_results_and_departures(events):
    jobs, finished, holding = {}, Counter(), {}

    async def encode(pixels):
        view = int(pixels[0])
        assert view not in jobs and not finished[view]
        jobs[view] = asyncio.Event()
        try:
            await jobs[view].wait()
        finally:
            del jobs[view]
        finished[view] += 1
        return Parcel(view, 1)

    async def request(encodings, views):
        async with encodings.of([Run.of(0, 10, np.array([view], np.uint8)) for view in views]) as embeddings:
            assert [each.values.reference for each in embeddings] == views
            holding[asyncio.current_task()] = 10 * len(views)
            await asyncio.Event().wait()

    async def settle():
        for _ in range(8):
            await asyncio.sleep(0)

    async def main():
        encodings, tasks = Encodings(encode, tokens=50, requests=3), []
        for event in [*events, *[0] * len(events)]:
            if isinstance(event, list):
                tasks.append(asyncio.create_task(request(encodings, event)))
            elif event == "encoded" and jobs:
                next(iter(jobs.values())).set()
            elif isinstance(event, int) and tasks:
                (task := tasks.pop(event % len(tasks))).cancel()
                holding.pop(task, None)
                with contextlib.suppress(asyncio.CancelledError):
                    await task
            await settle()
            assert sum(holding.values()) <= 50 and len(holding) <= 3
            assert not tasks or tasks[0] in holding or jobs  # the oldest is never kept waiting for room
        assert not jobs and encodings.pixel_bytes == 0

    asyncio.run(main())
