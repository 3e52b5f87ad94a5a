"""What Ray, Serve, HTTP and the client cost the bare engine on the CPU: ``python -m benchmarks.overhead MODEL``."""

import argparse
import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import peers
from benchmarks.engine import ANSWER, BareEngine
from benchmarks.launch import serving
from polystage.cluster.cli.loadgen import Workload, connect, measure

PROMPT = 128
CATCH_UP = 1.0  # seconds for the timers that fell due while the server was suspended


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Suspend the server's processes, since even an idle Ray takes from the cores."""
    others = psutil.Process().children(recursive=True)
    try:
        for each in others:
            each.suspend()
        yield
    finally:
        for each in others:
            each.resume()
        time.sleep(CATCH_UP)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization", default="auto")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    bare = BareEngine(args.model, args.quantization)
    peer = peers.polystage(args.model, ["--quantization", args.quantization, "--max-draft-tokens", "0"])
    with tempfile.TemporaryDirectory() as logs, serving(peer.command, Path(logs, "server.log")) as url:
        endpoint = connect(url, PROMPT, args.model, extra_body=peer.extra_body)
        for requests in args.concurrency:
            costs = []
            for turn in range(args.rounds + 1):
                with alone():
                    unserved = requests * ANSWER / bare.timed(requests, PROMPT)
                report = measure(endpoint, Workload(requests, requests, PROMPT, ANSWER, seed=1000 * requests + turn))
                assert not report.failed, report.first_error
                costs.append(1 - report.output_tokens_per_second / unserved)
            low, median, high = statistics.quantiles(costs[1:])  # the first turn warms both
            print(
                f"{requests} at once: serving costs {median:.0%}, with quartiles {low:.0%} and {high:.0%}", flush=True
            )


if __name__ == "__main__":
    main()
