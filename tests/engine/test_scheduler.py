"""The scheduler against a pretend device whose cache and outputs show any mistake in the accounting."""

import random
from collections import Counter, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from polystage.engine.block_pool import BlockPool
from polystage.engine.request import EngineConfig, Request
from polystage.engine.scheduler import PLACEHOLDER_TOKEN, SampledTokens, Scheduler

STOP = 0


def next_token(tokens):
    return hash(tuple(tokens)) % 11


def alone(request):
    tokens = list(request.prompt)
    while len(tokens) < len(request.prompt) + request.max_tokens:
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_tokens:
            break
    return tokens[len(request.prompt) :]


class Device:
    """Each cache slot holds the whole prefix it was computed from, so a stale or foreign one cannot pass."""

    def __init__(self, limits):
        self.limits, self.cache, self.last = limits, {}, {}

    def run(self, step):
        assert 0 < sum(len(entry.tokens) for entry in step) <= self.limits.max_num_batched_tokens
        assert len({entry.sequence.slot for entry in step}) == len(step) <= self.limits.max_num_seqs
        return [self.run_entry(entry) for entry in step]

    def run_entry(self, entry):
        size, sequence = self.limits.block_size, entry.sequence
        slots = [(sequence.blocks[at // size], at % size) for at in range(entry.start + len(entry.tokens))]
        prefix = self.cache[slots[entry.start - 1]] if entry.start else ()
        assert [self.cache[slot] for slot in slots[: entry.start]] == [prefix[: at + 1] for at in range(entry.start)]
        sampled = []
        for slot, token in zip(slots[entry.start :], entry.tokens, strict=True):
            prefix = self.cache[slot] = (*prefix, self.last[sequence.slot] if token == PLACEHOLDER_TOKEN else token)
            sampled.append(next_token(prefix))
        if entry.samples:
            self.last[sequence.slot] = sampled[-1]
        return SampledTokens(sampled[len(sampled) - entry.samples :])


def random_proposer(rng):
    def draft(sequence):
        tokens = list(sequence.tokens)
        for _ in range(rng.randrange(4)):
            tokens.append(next_token(tokens) if rng.random() < 0.7 else 3)
        return tokens[len(sequence.tokens) :]

    return draft


@st.composite
def any_limits(draw):
    size = draw(st.sampled_from([1, 2, 5]))
    return EngineConfig(
        max_model_len=24,
        max_num_seqs=draw(st.integers(1, 6)),
        max_num_batched_tokens=draw(st.integers(1, 30)),
        block_size=size,
        blocks=-(-23 // size) + draw(st.sampled_from([0, 1, 5, 40])),
        prefix_caching=draw(st.booleans()),
        max_idle_blocks=draw(st.sampled_from([None, 0, 3])),
        steps_in_flight=draw(st.integers(1, 3)),
    )


def random_request(rng, name):
    # Few stems and a small alphabet, so that prefixes are often shared.
    prompt = [rng.choice([1, 2])] * rng.randrange(12) + rng.choices(range(1, 4), k=rng.randint(1, 5))
    stops, priority = [STOP] * rng.randrange(2), rng.choice([0, 0, -1, 1])
    group, count = rng.choice(["", f"a{priority}", f"b{priority}"]), rng.randint(1, 24 - len(prompt))
    return Request(name, prompt, count, stop_tokens=stops, priority=priority, group=group)


class Harness:
    def __init__(self, limits, async_scheduling=False, proposer=None):
        self.scheduler, self.device = Scheduler(limits, async_scheduling, proposer), Device(limits)
        self.flights, self.answers, self.finished = deque(), {}, set()

    def tick(self):
        while len(self.flights) < self.device.limits.steps_in_flight and (step := self.scheduler.schedule()):
            self.flights.append((step, self.device.run(step)))
        assert self.flights or not len(self.scheduler), "requests are waiting and nothing runs"
        for output in self.scheduler.commit(*self.flights.popleft()) if self.flights else []:
            assert output.id not in self.finished
            self.answers.setdefault(output.id, []).extend(output.tokens)
            if output.finish:
                self.finished.add(output.id)
        held = {block for sequence in self.scheduler.running for block in sequence.blocks}
        assert self.scheduler.pool.available == self.scheduler.pool.size - len(held)

    def add_group(self, name, count, tokens, **fields):
        for number in range(count):
            self.scheduler.add(Request(f"{name} {number}", [number + 1], tokens, group=name, **fields))

    def places(self):
        return Counter(sequence.group for sequence in self.scheduler.running)

    def drain(self):
        for _ in range(5000):
            self.tick()
            if not self.flights and not len(self.scheduler):
                return
        pytest.fail("requests never finished")


@settings(max_examples=400)
@given(any_limits(), st.booleans(), st.booleans(), st.integers(0, 10**6))
def test_every_request_gets_its_own_answer_and_no_block_leaks(limits, async_scheduling, drafts, seed):
    rng = random.Random(seed)
    harness = Harness(limits, async_scheduling, random_proposer(rng) if drafts else None)
    requests, aborted = [], set()
    for number in range(12):
        requests.append(random_request(rng, str(number)))
        harness.scheduler.add(requests[-1])
        for _ in range(rng.randrange(4)):
            harness.tick()
        if rng.random() < 0.1:
            harness.flights.clear()
            harness.scheduler.restart(rng.randint(1, limits.max_num_batched_tokens))
        if rng.random() < 0.2:
            aborted.add(victim := rng.choice(requests).id)
            harness.scheduler.remove(victim)
    harness.drain()

    for request in requests:
        answer, expected = harness.answers.get(request.id, []), alone(request)
        assert answer == (expected[: len(answer)] if request.id in aborted else expected)
        assert request.id in harness.finished | aborted
    blocks, _ = harness.scheduler.pool.acquire(limits.blocks)
    assert sorted(blocks) == list(range(limits.blocks))


@settings(max_examples=100)
@given(any_limits(), st.booleans(), st.integers(0, 10**6))
def test_a_long_request_is_not_starved_by_an_endless_stream_of_later_ones(limits, async_scheduling, seed):
    rng, harness = random.Random(seed), Harness(limits, async_scheduling)
    earlier = 3
    for number in range(earlier):
        harness.scheduler.add(random_request(rng, f"earlier {number}"))
    harness.scheduler.add(Request("long", [5] * 12, 12))
    # The oldest request gains a position at least once per round of the steps in flight.
    for tick in range((earlier + 1) * 24 * limits.steps_in_flight):
        harness.scheduler.add(Request(f"later {tick}", [rng.randrange(1, 9)], 3))
        harness.tick()
    assert "long" in harness.finished


def test_pressure_preempts_the_youngest():
    harness = Harness(EngineConfig(24, 4, 64, 2, 12))
    for name in "ab":
        harness.scheduler.add(Request(name, [ord(name)] * 4, 20))
    while not harness.scheduler.preemptions:
        harness.tick()
    assert [each.request.id for each in harness.scheduler.waiting] == ["b"]


def test_a_repeated_prompt_is_computed_only_from_its_last_block():
    harness = Harness(EngineConfig(24, 4, 64, 4, 12))
    harness.scheduler.add(Request("first", list(range(1, 13)), 1))
    harness.drain()
    harness.scheduler.add(Request("second", list(range(1, 13)), 1))
    (entry,) = harness.scheduler.schedule()
    assert (entry.start, entry.tokens) == (8, [9, 10, 11, 12])


def test_idle_prefixes_beyond_those_kept_take_no_more_memory():
    pool = BlockPool(1000, max_idle=10)
    for number in range(200):
        blocks, _ = pool.acquire(2)
        for block in blocks:
            pool.publish(block, f"{number} {block}".encode())
        pool.release(blocks)
    assert pool.touched <= 13


@pytest.mark.parametrize("request_", [Request("a", [], 1), Request("a", [1] * 20, 5), Request("a", [1], 1, answer=[2])])
def test_a_request_that_cannot_run_is_refused(request_):
    with pytest.raises(ValueError, match="room to answer"):
        Scheduler(EngineConfig(24, 4, 64, 4, 12)).add(request_)


@pytest.mark.parametrize("scarce", [{"max_num_seqs": 2, "blocks": 40}, {"max_num_seqs": 8, "blocks": 12}], ids=str)
def test_a_request_of_higher_priority_takes_the_place_of_those_that_run(scarce):
    harness = Harness(EngineConfig(max_model_len=24, max_num_batched_tokens=30, block_size=2, **scarce))
    requests = [Request(name, [n + 1] * 8, 16) for n, name in enumerate("abc")]
    for request in requests:
        harness.scheduler.add(request)
    harness.tick()
    harness.scheduler.add(urgent := Request("urgent", [5] * 8, 3, priority=-1))
    for _ in range(3):
        harness.tick()
    assert harness.finished == {"urgent"}
    harness.drain()
    assert harness.answers == {each.id: alone(each) for each in [*requests, urgent]}


def roomy(places, **changes):
    return EngineConfig(
        **{"max_model_len": 400, "max_num_batched_tokens": 64, "block_size": 4, "blocks": 2000} | changes,
        max_num_seqs=places,
    )


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize(
    "limits",
    [roomy(8), roomy(8, steps_in_flight=2), roomy(64, max_model_len=33, blocks=8)],
    ids=["places", "pipelined", "cache"],
)
def test_a_request_of_many_choices_has_every_place_until_another_comes(limits, async_scheduling):
    harness = Harness(limits, async_scheduling)
    harness.add_group("many", 64, 20)
    harness.tick()
    assert harness.places() == {"many": 8}
    harness.scheduler.add(late := Request("late", [99], 3))
    for _ in range(limits.steps_in_flight):
        harness.tick()
    assert harness.answers["late"] == alone(late)[:1] and harness.scheduler.preemptions == 1


def test_a_list_of_long_prompts_does_not_take_every_row_of_a_step():
    harness = Harness(roomy(16))
    for number in range(8):
        harness.scheduler.add(Request(str(number), [number + 1] * 100, 50, group="list"))
    for _ in range(3):
        harness.tick()
    harness.scheduler.add(Request("late", [99] * 10, 1))
    harness.tick()
    assert harness.finished == {"late"}


@settings(max_examples=60)
@given(st.integers(1, 8), st.lists(st.integers(1, 12), min_size=1, max_size=6), st.integers(0, 10**6))
def test_places_are_shared_equally_and_only_an_arrival_preempts(places, sizes, seed):
    rng, harness, requests = random.Random(seed), Harness(roomy(places)), []
    scheduler = harness.scheduler

    def tick():
        before = scheduler.preemptions, harness.places()
        step = scheduler.schedule()
        now = harness.places()
        assert all(now[each.group] >= max(now.values()) - 1 for each in scheduler.waiting)
        harness.flights.append((step, harness.device.run(step)))
        harness.tick()
        return scheduler.preemptions - before[0], now - before[1]

    for name, size in enumerate(sizes):
        for number in range(size):
            requests.append(Request(f"{name} {number}", [name, number], rng.randint(1, 12), group=str(name)))
            scheduler.add(requests[-1])
        preempted, gained = tick()
        assert preempted <= gained[str(name)]
        for _ in range(rng.randrange(5) if name < len(sizes) - 1 else 1000):
            assert not len(scheduler) or tick()[0] == 0
    assert harness.answers == {each.id: alone(each) for each in requests}


def test_with_more_requests_than_places_they_take_turns_choice_by_choice():
    harness = Harness(roomy(2))
    for name in "abc":
        harness.add_group(name, 20, 5)
    for _ in range(15):
        harness.tick()
    assert Counter(name[0] for name in harness.finished) == {"a": 2, "b": 2, "c": 2}
    assert not harness.scheduler.preemptions


def test_short_requests_one_after_another_do_not_each_preempt_and_the_place_goes_back():
    harness = Harness(roomy(4, prefix_caching=False))
    harness.add_group("many", 8, 300)
    for number in range(30):
        harness.tick()
        harness.scheduler.add(Request(str(number), [99], 1))
        harness.tick()
        assert str(number) in harness.finished
    assert harness.scheduler.preemptions == 1
    for _ in range(10):
        harness.tick()
    assert harness.places() == {"many": 4}


@settings(max_examples=30)
@given(any_limits(), st.booleans())
def test_a_request_of_many_choices_finishes_beside_endless_later_ones(limits, async_scheduling):
    harness = Harness(limits, async_scheduling)
    harness.add_group("many", 5, 4)
    for number in range(1000):
        if len(harness.scheduler) < 15:
            harness.scheduler.add(Request(str(number), [9], 2))
        harness.tick()
        if harness.finished >= {f"many {each}" for each in range(5)}:
            return
    pytest.fail("it starved")


def test_priority_comes_before_sharing():
    harness = Harness(roomy(4))
    harness.add_group("plain", 8, 20)
    harness.tick()
    harness.add_group("urgent", 8, 20, priority=-1)
    harness.scheduler.add(Request("late", [99], 3))
    harness.tick()
    assert harness.places() == {"urgent": 4}
