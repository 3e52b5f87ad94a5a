"""Streamed tokens a second against the number of ingress replicas: ``python -m benchmarks.ingress MODEL``.

With a tiny model the ingresses are the limit. Where the machine has too few cores to show that, the last column does:
it is what the busiest ingress could stream with a core to itself.
"""

import argparse
import shlex
import statistics
import tempfile
from pathlib import Path

import psutil

from benchmarks import peers
from benchmarks.launch import serving
from polystage.cluster.cli.loadgen import Endpoint, Workload, connect, measure

PROMPT = 64


def run(endpoint: Endpoint, workload: Workload) -> tuple[float, float]:
    """Tokens for each second, and for each processor second of the busiest ingress."""
    processes = psutil.Process().children(recursive=True)
    ingresses = [each for each in processes if "".join(each.cmdline()).startswith("ray::ServeReplica")]
    before = [sum(each.cpu_times()[:2]) for each in ingresses]
    report = measure(endpoint, workload)
    assert not report.failed, report.first_error
    busiest = max(sum(each.cpu_times()[:2]) - earlier for each, earlier in zip(ingresses, before, strict=True))
    return report.output_tokens_per_second, report.output_tokens / busiest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--ingresses", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--output-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--polystage-args", type=shlex.split, default=[])
    args = parser.parse_args()
    print("| Ingresses | Tokens/s | Tokens for each processor second of the busiest |\n|--:|--:|--:|")
    for count in args.ingresses:
        peer = peers.polystage(args.model, [*args.polystage_args, "--api-server-count", str(count)])
        with tempfile.TemporaryDirectory() as logs, serving(peer.command, Path(logs, "server.log")) as url:
            endpoint = connect(url, PROMPT, args.model, extra_body=peer.extra_body)
            sizes = args.concurrency, 4 * args.concurrency, PROMPT, args.output_tokens
            _, *rounds = [run(endpoint, Workload(*sizes, seed=turn)) for turn in range(args.rounds + 1)]
        served, capacity = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {count} | {served:,.0f} | {capacity:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
