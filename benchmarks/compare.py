"""Measure polystage and its peers on one model, interleaved: `python -m benchmarks.compare --help`."""

import argparse
import functools
import json
import platform
import shlex
import signal
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from benchmarks import peers
from benchmarks.launch import serving
from benchmarks.peers import Peer
from benchmarks.table import Run, markdown
from polystage.cluster.cli.loadgen import LoadReport, Workload, connect, measure
from polystage.platforms.errors import PolystageError

FEWEST_REQUESTS = 4
CONTEXT_MARGIN = 32  # tokens, since a prompt is only about as long as asked


def labelled_file(text: str) -> tuple[str, Path]:
    label, _, name = text.partition("=")
    path = Path(name).expanduser().absolute()
    if not path.is_file():
        raise argparse.ArgumentTypeError(f"expected LABEL=PATH of an existing file, got {text}")
    return label, path


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, got {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.compare",
        description="Measure polystage and its peers on one model, interleaved.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add_files = functools.partial(add, type=labelled_file, nargs="+", action="extend", default=[], metavar="LABEL=PATH")
    add("model", help="hub id or folder")
    add("--concurrency", type=positive, nargs="+", default=[1, 16], help="requests in flight; one case for each")
    add("--prompt-tokens", type=positive, default=128, help="length of a prompt, chat template included")
    add("--output-tokens", type=positive, default=64, help="length of an answer")
    add("--waves", type=positive, default=1, help=f"a case sends this many times max(concurrency, {FEWEST_REQUESTS})")
    add("--rounds", type=positive, default=3, help="times each server is started and measured")
    add("--polystage", action=argparse.BooleanOptionalAction, default=True, help="include polystage")
    add("--polystage-args", type=shlex.split, action="append", help="as in --polystage-args='-tp 2'; may be repeated")
    add_files("--llama-server", help="llama.cpp builds")
    add_files("--gguf", help="files each build serves")
    add("--llama-args", type=shlex.split, default=[], help="as in --llama-args='--flash-attn off'")
    add(
        "--transformers",
        nargs="*",
        choices=peers.TRANSFORMERS_MODES,
        default=[mode for mode in peers.TRANSFORMERS_MODES if not mode.startswith("compile")],
        metavar="MODE",
        help=f"none or more of {', '.join(peers.TRANSFORMERS_MODES)}",
    )
    add("--json", type=Path, metavar="FILE", help="where to write every run, updated as they finish")
    args = parser.parse_args()
    if bool(args.llama_server) != bool(args.gguf):
        parser.error("--llama-server and --gguf need each other")
    if not (args.polystage or args.gguf or args.transformers):
        parser.error("no server is left to measure")
    return args


def choose_peers(args: argparse.Namespace) -> list[Peer]:
    slots, context = max(args.concurrency), args.prompt_tokens + args.output_tokens + CONTEXT_MARGIN
    chosen = [peers.polystage(args.model, each) for each in args.polystage_args or [[]] if args.polystage]
    for build, server in args.llama_server:
        for weights, gguf in args.gguf:
            chosen.append(peers.llama_cpp(f"{build} {weights}", server, gguf, slots, context, args.llama_args))
    return chosen + [peers.transformers_serve(mode, args.model, slots, context) for mode in args.transformers]


def take_turn(peer: Peer, round_number: int, args: argparse.Namespace, log: Path) -> Iterator[LoadReport]:
    """Start the peer, warm it, run each case and stop it. No other server is alive to take its cores or memory."""
    with serving(peer.command, log) as url:
        endpoint = connect(url, args.prompt_tokens, args.model, extra_body=peer.extra_body)
        slots = max(args.concurrency)
        measure(endpoint, Workload(1, 1, args.prompt_tokens, args.output_tokens, seed=0))
        measure(endpoint, Workload(slots, slots, prompt_tokens=1, output_tokens=2, seed=1))
        for case, concurrency in enumerate(args.concurrency):
            requests = args.waves * max(concurrency, FEWEST_REQUESTS)
            seed = 1000 * round_number + case  # the same prompts for every peer, and new ones for every run
            yield measure(endpoint, Workload(concurrency, requests, args.prompt_tokens, args.output_tokens, seed))


def save(path: Path, model: str, runs: list[Run], failures: list[str]) -> None:
    record = {
        "model": model,
        "machine": {"platform": platform.platform(), "cores": peers.usable_cores()},
        "versions": {name: version(name) for name in ("polystage", "ray", "torch", "transformers")},
        "commands": {run.peer.name: shlex.join(run.peer.command) for run in runs},
        "runs": [{"server": run.peer.name, "round": run.round, **asdict(run.report)} for run in runs],
        "failures": failures,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record, indent=2) + "\n")


def main() -> int:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that the running server is stopped
    chosen = choose_peers(args)
    logs = Path(tempfile.mkdtemp(prefix="polystage-compare-"))
    print(f"Server logs are in {logs}", file=sys.stderr)
    runs: list[Run] = []
    failures: list[str] = []
    for number in range(1, args.rounds + 1):
        # Every other round runs backwards, so that a machine that drifts favours nobody.
        for peer in chosen if number % 2 else reversed(chosen):
            turn = f"{peer.name}, round {number}"
            log = logs / f"{peer.family.split()[0]}-{chosen.index(peer)}-round-{number}.log"
            try:
                for report in take_turn(peer, number, args, log):
                    runs.append(Run(peer, number, report))
                    case = f"{turn}, {report.workload.concurrency} at once"
                    print(f"{case}: {report.output_tokens_per_second:.1f} tokens/s", file=sys.stderr)
                    if report.failed:
                        failures.append(f"{case}: {report.failed} requests failed. First: {report.first_error}")
            except PolystageError as error:
                failures.append(f"{turn}: {error} (see {log})")
                print(failures[-1], file=sys.stderr)
            if args.json:
                save(args.json, args.model, runs, failures)
    print(f"{args.model}: {args.prompt_tokens} tokens in, {args.output_tokens} out, rounds: {args.rounds}\n")
    print(markdown(runs))
    for failure in failures:
        print(f"\nFailed: {failure}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
