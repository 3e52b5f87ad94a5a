"""The placement policy, against exhaustive search and exact fractions."""

import itertools
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

from polystage.engine.expert_load import LoadWindow
from polystage.engine.expert_placement import rebalance
from polystage.models.layers.expert_map import first_placement
from polystage.platforms.collectives import Group
from polystage.platforms.eplb_config import MOST_MOVES


def start(experts, redundant, ranks):
    group, slots = Group(0, ranks), experts + redundant
    return first_placement(experts, slots, group), np.array([group.share(slots, rank=r).start for r in range(ranks)])


def peak(load, held):
    """``held`` has each rank's experts."""
    copies = Counter(expert for each in held for expert in each)
    return max(sum(Fraction(int(load[expert]), copies[expert]) for expert in each) for each in held)


def by_rank(placement, firsts):
    return [each.tolist() for each in np.split(placement, firsts[1:])]


def settle(load, placement, firsts):
    """Each placement in turn, until the policy finds no gain."""
    found = [placement]
    while (placement := rebalance(load, placement, firsts)) is not None:
        found.append(placement)
    return found


def skewed(rng, experts):
    return (1000 * rng.lognormal(size=experts)).astype(np.int64)


@pytest.mark.parametrize(
    ("experts", "redundant", "ranks"), [(8, 0, 2), (5, 0, 3), (4, 2, 2), (4, 2, 3), (5, 1, 2), (3, 2, 5)]
)
def test_it_comes_near_the_best_of_all_placements(experts, redundant, ranks):
    rng, (first, firsts) = np.random.default_rng(0), start(experts, redundant, ranks)
    choices = (itertools.combinations(range(experts), len(each)) for each in by_rank(first, firsts))
    every = [each for each in itertools.product(*choices) if len(set().union(*each)) == experts]
    ratios = []
    for load in (skewed(rng, experts) for _ in range(12)):
        found = by_rank(settle(load, first, firsts)[-1], firsts)
        ratios.append(float(peak(load, found) / min(peak(load, each) for each in every)))
    assert max(ratios) < 1.15 and np.mean(ratios) < 1.04


@pytest.mark.parametrize("seed", range(4))
def test_every_placement_is_valid_and_better_and_near_the_one_before(seed):
    rng = np.random.default_rng(seed)
    for _ in range(15):
        experts, ranks = rng.integers(2, 70), rng.integers(2, 12)
        redundant = rng.integers(max(0, ranks - experts), min(30, experts * (ranks - 1)) + 1)
        load, (first, firsts) = skewed(rng, experts) * (rng.random(experts) < 0.8), start(experts, redundant, ranks)
        placements = [by_rank(each, firsts) for each in settle(load, first, firsts)]
        for held in placements:
            assert set().union(*held) == set(range(experts)) and all(len(set(each)) == len(each) for each in held)
        for before, after in itertools.pairwise(placements):
            assert peak(load, after) < 0.971 * peak(load, before)
            assert all(np.not_equal(*pair).sum() <= MOST_MOVES for pair in zip(before, after, strict=True))


@pytest.mark.parametrize("load", [[0] * 8, [50] * 8, [102, 101, 102, 101, 99, 98, 99, 98]])
def test_nothing_moves_for_little_gain(load):
    assert rebalance(np.array(load), *start(8, 0, 2)) is None


def test_one_swap_is_all_that_moves_if_that_is_enough():
    placement, firsts = start(16, 0, 4)
    load = np.array([90, 90, 10, 10] + [10] * 4 + [90, 10, 10, 10] * 2)
    assert (rebalance(load, placement, firsts) != placement).sum() == 2


@pytest.mark.parametrize(("redundant", "ranks", "least"), [(0, 8, 0.97), (32, 32, 0.95), (64, 320, 0.4)])
def test_one_rebalancing_evens_out_a_layer_of_deepseeks_size(redundant, ranks, least):
    load, (placement, firsts) = skewed(np.random.default_rng(1), 256), start(256, redundant, ranks)
    mean = load.sum() / ranks
    before, after = (peak(load, by_rank(each, firsts)) for each in (placement, rebalance(load, placement, firsts)))
    assert mean / before < 0.9 * least < least < mean / after


@pytest.mark.parametrize(("length", "most"), [(1, 1), (5, 5), (100, 111)])
def test_the_window_forgets_old_load(length, most):
    window = LoadWindow((1, 1), length)
    for added in range(1, 300):
        window.add(np.ones((1, 1), np.int64))
        total, recent = window.read()
        assert total == added and min(added, length) <= recent <= most
