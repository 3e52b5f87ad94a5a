"""Two one-thread ranks against one, interleaved, on the bare engine: ``python -m benchmarks.scaling MODEL``."""

import argparse
import contextlib
import random
import statistics
import time

from benchmarks.ranks import running
from polystage.cluster.launch.planning import plan_or_problem
from polystage.engine.request import Request
from polystage.placement.options import Options

PROMPT, ANSWER = 128, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    args, rng = parser.parse_args(), random.Random(0)
    speeds: dict[int, list[float]] = {1: [], 2: []}
    with contextlib.ExitStack() as stack:
        replicas = {}
        for ranks in speeds:
            options = Options(device="cpu", tensor_parallel_size=ranks, threads_per_rank=1, max_model_len=256)
            replicas[ranks] = stack.enter_context(running(plan_or_problem(args.model, options, None, None).plans[0]))
            replicas[ranks]([Request("warm", [1] * PROMPT, 4)])
        for _ in range(args.rounds):
            requests = [Request(str(n), rng.choices(range(9999), k=PROMPT), ANSWER) for n in range(args.concurrency)]
            for ranks, answer in replicas.items():
                began = time.perf_counter()
                speeds[ranks].append(sum(map(len, answer(requests))) / (time.perf_counter() - began))
    one, two = (statistics.median(each) for each in speeds.values())
    print(f"{args.model}, {args.concurrency} at once: one rank {one:.1f} tokens/s, two {two:.1f}, {two / one:.2f}x")


if __name__ == "__main__":
    main()
