"""Sequences that wait for their KV cache, on the pretend device that shows any stale or foreign position."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from polystage.engine.kv_transfer import Extent, Location, Part, plan_routes
from polystage.engine.request import EngineConfig, Request
from tests.engine.test_scheduler import Harness, alone, any_limits, random_proposer, random_request


class Receiving(Harness):
    """It plays the connector, and a sender whose blocks have another size."""

    def __init__(self, rng, *settings):
        super().__init__(*settings)
        self._rng, self._transfers = rng, {}

    def add(self, request):
        self.scheduler.add(request)
        if len(request.prompt) > 1:
            self.scheduler[request.id].pause = 0

    def tick(self):
        for sequence in [each for each in self.scheduler.running if each.receiving and self._rng.random() < 0.5]:
            self._advance(sequence)
        if self.scheduler.runnable or self.flights:
            self._step()
        else:
            assert not len(self.scheduler) or any(each.receiving for each in self.scheduler.running)

    def _step(self):
        while len(self.flights) < self.device.limits.steps_in_flight and (step := self.scheduler.schedule()):
            self.flights.append((step, self.device.run(step)))
        for output in self.scheduler.commit(*self.flights.popleft()) if self.flights else []:
            self.answers.setdefault(output.id, []).extend(output.tokens)

    def _advance(self, sequence):
        scheduler, limits, rng = self.scheduler, self.device.limits, self._rng
        windows, size = [each.window for each in limits.windows], limits.block_size
        if sequence not in self._transfers:
            extent = Extent.of(sequence.scheduled, len(sequence.tokens) - 1, windows, (size, rng.choice([1, 3, 8])))
            self._transfers[sequence] = extent, extent.start
        (extent, start), location = self._transfers[sequence], Location.of(sequence, limits)
        if rng.random() < 0.15:
            scheduler.resume(sequence, start if scheduler.cache.resumes_anywhere else None)
            return
        stop = rng.randint(start + 1, extent.end)
        for group, window in enumerate([0, *windows]):
            for position in extent.entries(part(window=window), start, stop):
                block = location.tables[window][position // size - location.skipped[window]]
                self.device.cache[group, block, position % size] = tuple(sequence.tokens[: position + 1])
        scheduler.cache.receive(sequence, stop, extent.firsts)
        self._transfers[sequence] = extent, stop
        if stop == extent.end:
            self.device.states[location.row] = tuple(sequence.tokens[:stop])
            scheduler.resume(sequence, stop)


def part(layer=0, first=0, stop=1, window=0, ratio=1):
    return Part(f"{layer}/0", first, stop, (8,), "bfloat16", 2, window, ratio)


@settings(max_examples=80)
@given(any_limits(), st.booleans(), st.booleans(), st.integers(0, 10**6))
def test_every_request_gets_its_own_answer_however_its_transfer_ends(limits, async_scheduling, drafts, seed):
    rng = random.Random(seed)
    harness = Receiving(rng, limits, async_scheduling, random_proposer(rng) if drafts else None)
    requests = [random_request(rng, str(number)) for number in range(12)]
    for request in requests:
        (harness.add if rng.random() < 0.7 else harness.scheduler.add)(request)
        for _ in range(rng.randrange(6)):
            harness.tick()
    harness.drain()
    assert [harness.answers[each.id] for each in requests] == list(map(alone, requests))
    assert all(pool.available == pool.size for pool in harness.scheduler.cache.pools)


def test_those_that_wait_take_no_share_of_a_pipelines_steps():
    harness = Receiving(None, EngineConfig(24, 8, 30, 4, 40, steps_in_flight=2))
    for number in range(8):
        (harness.add if number < 4 else harness.scheduler.add)(Request(str(number), [number + 1] * 3, 9))
    harness.scheduler.schedule()
    assert [len(harness.scheduler.schedule()) for _ in range(2)] == [0, 0] and len(harness.scheduler.running) == 8
    for name in "4567":
        harness.scheduler.remove(name)
        harness.scheduler.add(Request(name, [9] * 3, 9))
    assert [len(harness.scheduler.schedule()) for _ in range(2)] == [2, 2]


def test_a_latent_is_sent_once_to_each_rank_and_its_holders_take_turns():
    whole = [part(layer) for layer in range(4)]
    routes = plan_routes([whole] * 2, [whole] * 3)
    assert routes == {(sender, receiver): whole[sender::2] for sender in range(2) for receiver in range(3)}
    assert plan_routes([whole], [[]]) == {(0, 0): []}


def test_an_entry_belongs_to_the_chunk_that_has_its_last_position():
    extent = Extent({0: 4}, 22)
    chunks = [list(extent.entries(part(ratio=4), *span)) for span in ((0, 7), (7, 8), (8, 22))]
    assert chunks == [[], [7], [11, 15, 19]]
