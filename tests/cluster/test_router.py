from collections import Counter

from polystage.cluster.client.router import Router
from tests.support.engines import prompt

IDLE = {0: 0, 1: 0, 2: 0}


def test_a_conversation_returns_to_its_replica_and_new_ones_spread():
    router = Router(4096)
    first = [router.choose(prompt(100, seed), IDLE) for seed in range(3)]
    assert sorted(first) == [0, 1, 2]
    assert [router.choose(prompt(100, seed) + prompt(50, 9), IDLE) for seed in range(3)] == first


def test_one_popular_prefix_does_not_pile_up_on_one_replica():
    router, loads = Router(4096), Counter(IDLE)
    for seed in range(90):
        loads[router.choose(prompt(200) + prompt(10, seed), loads)] += 1
    assert min(loads.values()) >= 25


def test_a_prefix_that_the_cache_has_lost_is_forgotten():
    router = Router(128)
    assert router.choose(prompt(64), {0: 0}) == 0
    assert router.choose(prompt(64), {0: 1, 1: 0}) == 0
    router.choose(prompt(128, 1), {0: 0})
    assert router.choose(prompt(64), {0: 1, 1: 0}) == 1
