"""The placement policy of EPLB on a synthetic load of DeepSeek-V3's size: its time, its moves and its balancedness."""

import argparse
import time

import numpy as np

from polystage.engine.expert_placement import rank_loads, rebalance
from polystage.models.layers.expert_map import first_placement
from polystage.platforms.collectives import Group

_EXPERTS = 256
_LAYOUTS = ((16, 0), (32, 32), (144, 32), (320, 64))  # ranks, and redundant slots


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=58)
    parser.add_argument("--sigma", type=float, default=0.7, help="of the logarithm of an expert's rows")
    given = parser.parse_args()
    loads = (1e4 * np.random.default_rng(0).lognormal(0, given.sigma, (given.layers, _EXPERTS))).astype(np.int64)
    print("| Ranks | Redundant slots | Balancedness before | After | Slots moved | Seconds |\n" + "|---" * 6 + "|")
    for ranks, redundant in _LAYOUTS:
        group, slots = Group(0, ranks), _EXPERTS + redundant
        first = first_placement(_EXPERTS, slots, group)
        firsts = np.array([group.share(slots, rank=rank).start for rank in range(ranks)])
        started = time.perf_counter()
        placed = [first if (each := rebalance(load, first, firsts)) is None else each for load in loads]
        seconds = time.perf_counter() - started
        before = np.array([rank_loads(load, first, firsts) for load in loads])
        after = np.array([rank_loads(load, each, firsts) for load, each in zip(loads, placed, strict=True)])
        evenness = " | ".join(f"{each.mean(1).sum() / each.max(1).sum():.2f}" for each in (before, after))
        print(f"| {ranks} | {redundant} | {evenness} | {(np.array(placed) != first).mean():.0%} | {seconds:.2f} |")


if __name__ == "__main__":
    main()
