"""The encoder's results are shared, bounded and given up, whatever the order of events."""

import asyncio
import contextlib
from collections import Counter

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from polystage.actors.protocol.wire import PayloadRef
from polystage.cluster.tasks.generate.encoder_cache import EncoderCache, MultimodalItem

ARRIVALS = st.lists(st.integers(0, 5), min_size=1, max_size=4)
EVENTS = st.lists(st.one_of(ARRIVALS, st.just("encoded"), st.integers(0, 9)), max_size=40)


async def settle():
    for _ in range(8):
        await asyncio.sleep(0)


class Encoder:
    """A view is one byte, and ten tokens. It is encoded when the test says so."""

    def __init__(self, **window):
        self.cache = EncoderCache(self._encode, **window)
        self.jobs, self.encoded, self.holding = {}, Counter(), {}

    async def _encode(self, pixels, finish):
        view = int(pixels[0])
        self.jobs[view] = finish, (done := asyncio.Event())
        try:
            await done.wait()
        finally:
            del self.jobs[view]
        self.encoded[view] += 1
        return PayloadRef(view, 1)

    async def _choice(self, group, views):
        runs = [MultimodalItem.of(0, 10, np.array([view], np.uint8)) for view in views]
        async with self.cache.of(group, runs) as embeddings:
            assert [each.values.reference for each in embeddings] == list(views)
            self.holding[asyncio.current_task()] = 10 * len(views)
            await asyncio.Event().wait()

    def ask(self, group, views):
        return asyncio.create_task(self._choice(group, views))

    async def encode_next(self):
        await settle()
        if self.jobs:
            min(self.jobs.values(), key=lambda each: each[0])[1].set()
        await settle()

    async def encode_all(self):
        await settle()
        while self.jobs:
            await self.encode_next()

    async def end(self, task):
        task.cancel()
        self.holding.pop(task, None)
        with contextlib.suppress(asyncio.CancelledError):
            await task


@given(EVENTS)
@example([[0, 1, 2, 3], [3, 4, 5], [0, 0], [5], [1], "encoded", "encoded"])
def test_any_order_of_arrivals_results_and_departures(events):
    async def main():
        encoder, tasks = Encoder(tokens=50, requests=3), {}

        async def check():
            await settle()
            assert sum(encoder.holding.values()) <= 75 and len(encoder.holding) <= 4
            assert encoder.cache.pixel_bytes == sum(tasks.values())
            assert set(encoder.encoded.values()) <= {1} and not encoder.encoded.keys() & encoder.jobs
            assert tasks or not encoder.jobs

        for number, event in enumerate(events):
            if isinstance(event, list):
                tasks[encoder.ask(str(number), event)] = len(event)
            elif event == "encoded":
                await encoder.encode_next()
            elif tasks:
                del tasks[task := list(tasks)[event % len(tasks)]]
                await encoder.end(task)
            await check()
        # Each that is left gets its results, with no more help than the encoder's and the end of those before it.
        while tasks:
            await encoder.encode_all()
            await check()
            assert encoder.holding
            del tasks[task := next(iter(encoder.holding))]
            await encoder.end(task)
        await check()

    asyncio.run(main())


def test_a_request_counts_once_however_many_choices_it_has():
    async def main():
        encoder = Encoder(tokens=50, requests=3)
        choices, other = [encoder.ask("many", [0, 1]) for _ in range(128)], encoder.ask("other", [2, 3, 4])
        await encoder.encode_all()
        assert encoder.holding.keys() == {*choices, other} and encoder.cache.pixel_bytes == 5
        for task in choices:
            assert encoder.cache.pixel_bytes == 5
            await encoder.end(task)
        assert encoder.cache.pixel_bytes == 3

    asyncio.run(main())


def test_a_small_request_is_encoded_next_while_large_ones_fill_the_window_and_wait_for_it():
    async def main():
        encoder = Encoder(tokens=160, requests=8)
        large = [encoder.ask(str(number), range(8 * number, 8 * number + 8)) for number in range(31)]
        await encoder.encode_next()
        assert len(encoder.jobs) == 15
        small = encoder.ask("small", [255])
        await encoder.encode_next()
        assert list(encoder.holding) == [small] and not any(each.done() for each in large)

    asyncio.run(main())
