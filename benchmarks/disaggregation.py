"""How a long prompt holds up running streams, with and without a prefill stage.

Run ``python -m benchmarks.disaggregation``. One server gives all its cores to one replica, the other half to each role.
"""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import yaml

from benchmarks import peers
from benchmarks.launch import serving

_SHORT, _LEAD = 16, 8  # tokens in a stream's prompt, and its chunks before the long prompt is sent


class Round(NamedTuple):
    """In seconds."""

    gap_before: float  # the mean, between two chunks of a stream
    gap_during: float  # the same, while the long prompt waits for its first token
    longest_gap: float
    tokens_per_second: float  # of all the streams, meanwhile
    first_token: float  # of the long prompt


async def stream(session: aiohttp.ClientSession, prompt: list[int], most: int, chunks: list[tuple[float, int]]) -> None:
    """Notes when each chunk arrives, and its tokens."""
    body = {"prompt": prompt, "max_tokens": most, "temperature": 0, "ignore_eos": True}
    async with session.post("/v1/completions", json=body | {"stream": True, "return_token_ids": True}) as reply:
        reply.raise_for_status()
        async for line in reply.content:
            if line.startswith(b"data: {"):
                chunks.append((time.perf_counter(), len(json.loads(line[6:])["choices"][0]["token_ids"])))


async def measure(url: str, streams: int, prompt_tokens: int, seed: int) -> Round:
    rng = random.Random(seed)
    *short, long = (rng.choices(range(10, 250), k=size) for size in [*[_SHORT] * streams, prompt_tokens])
    arrivals: list[list[tuple[float, int]]] = [[] for _ in short]
    async with aiohttp.ClientSession(url) as session:
        running = [
            asyncio.create_task(stream(session, prompt, prompt_tokens, chunks))
            for prompt, chunks in zip(short, arrivals, strict=True)
        ]

        async def until_each_has(count: int, since: float) -> None:
            while any(sum(when > since for when, _ in each) < count for each in arrivals):
                for task in (each for each in running if each.done()):
                    raise task.exception() or RuntimeError("A stream ended too soon. Raise --prompt-tokens.")
                await asyncio.sleep(0.02)

        await until_each_has(_LEAD, 0)
        sent, first = time.perf_counter(), list[tuple[float, int]]()
        await stream(session, long, 1, first)
        await until_each_has(1, answered := first[0][0])
        for task in running:
            task.cancel()
    gaps = [(start, end) for each in arrivals for (start, _), (end, _) in itertools.pairwise(each)]
    before = [end - start for start, end in gaps if end <= sent]
    during = [end - start for start, end in gaps if end > sent and start < answered]
    tokens = sum(count for each in arrivals for when, count in each if sent < when <= answered)
    wait = answered - sent
    return Round(statistics.mean(before), statistics.mean(during), max(during), tokens / wait, wait)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cores", type=int, default=2, help="in all")
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--prompt-tokens", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    half = {"threads_per_rank": args.cores // 2}
    layouts: dict[str, dict[str, Any]] = {
        "One replica": {"language": {"threads_per_rank": args.cores}},
        "Prefill and decode": {"prefill": half, "language": dict(half)},
    }
    # Drafts would make a stream's pace depend on how much its answer repeats itself.
    model = {"model": args.model, "max_model_len": 2 * args.prompt_tokens, "max_draft_tokens": 0, "warm_spares": False}
    print("| | Gap before, ms | Gap during, ms | Longest gap, ms | Streams' tokens/s during | Prompt's TTFT, s |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, stages in layouts.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "deployment.yaml")
            path.write_text(yaml.safe_dump({"version": 2, "models": [model | {"device": "cpu", "stages": stages}]}))
            with serving(peers.polystage(str(path), []).command, Path(folder, "server.log")) as url:
                rounds = [asyncio.run(measure(url, args.streams, args.prompt_tokens, n)) for n in range(args.rounds)]
        median = Round(*map(statistics.median, zip(*rounds, strict=True)))
        gaps = " | ".join(f"{1000 * each:,.0f}" for each in median[:3])
        print(f"| {name} | {gaps} | {median.tokens_per_second:,.1f} | {median.first_token:.1f} |", flush=True)


if __name__ == "__main__":
    main()
