"""Kill ranks at random under seeded streams, and measure what clients see: ``python -m benchmarks.chaos --help``."""

import argparse
import asyncio
import itertools
import json
import random
import shlex
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil

from benchmarks import peers
from benchmarks.launch import serving


class Received(NamedTuple):
    number: int
    tokens: list[int]
    times: list[float]  # when it was sent, then when each chunk came
    finished: bool


async def stream(session: aiohttp.ClientSession, number: int, count: int) -> Received:
    body = {"prompt": f"Story {number}. Once upon a time", "max_tokens": count, "temperature": 0.9, "seed": number}
    body |= {"frequency_penalty": 0.2, "ignore_eos": True, "return_token_ids": True, "stream": True}
    tokens, times, finished = [], [time.monotonic()], False
    async with session.post("/v1/completions", json=body) as reply:
        async for line in reply.content:
            for choice in json.loads(line[6:]).get("choices", []) if line.startswith(b"data: {") else []:
                tokens += choice["token_ids"]
                times.append(time.monotonic())
                finished = choice["finish_reason"] is not None
    return Received(number, tokens, times, finished)


async def ready_ranks(session: aiohttp.ClientSession) -> list[dict[str, Any]]:
    while True:
        async with session.get("/v1/cluster") as reply:
            stage = (await reply.json())["models"][0]["stages"][0]
        if all(each["state"] == "ready" for each in stage["replicas"]):
            return list(stage["ranks"])
        await asyncio.sleep(0.25)


async def chaos(session: aiohttp.ClientSession, args: argparse.Namespace) -> bool:
    calm = await asyncio.gather(*(stream(session, number, args.output_tokens) for number in range(args.streams)))
    received: list[Received] = []
    kills: list[float] = []
    done = asyncio.Event()

    async def client(number: int) -> None:
        while not done.is_set():
            received.append(await stream(session, number, args.output_tokens))

    clients, rng = asyncio.gather(*map(client, range(args.streams))), random.Random(args.seed)
    for _ in range(args.kills):
        await ready_ranks(session)
        await asyncio.sleep(rng.uniform(*args.between))
        psutil.Process(rng.choice(await ready_ranks(session))["pid"]).kill()
        kills.append(time.monotonic())
        await asyncio.sleep(1)
    done.set()
    await clients

    # A kill's pause is the longest that any stream then went without a token, counted from the kill.
    gaps = [gap for each in received for gap in itertools.pairwise(each.times)]
    pauses = [
        max((end - max(start, kill) for start, end in gaps if start < kill + 0.5 < end), default=0.5) for kill in kills
    ]
    lost = sum(not each.finished for each in received)
    changed = sum(each.finished and each.tokens != calm[each.number].tokens for each in received)
    print(f"{len(kills)} kills, {len(received)} requests: {lost} lost, {changed} changed")
    print(f"Pause: median {statistics.median(pauses):.1f} s, longest {max(pauses):.1f} s")
    return not lost and not changed


async def soak(session: aiohttp.ClientSession, args: argparse.Namespace) -> bool:
    """Short requests that share a prefix, a third of them streamed, with a count of memory after every fifth part."""

    async def client(numbers: "itertools.islice[int]") -> None:
        for number in numbers:
            body = {"prompt": [*range(100, 132), 200 + number % 9973], "max_tokens": 2, "stream": number % 3 == 0}
            async with session.post("/v1/completions", json=body, raise_for_status=True) as reply:
                await reply.read()

    counter = itertools.count()
    print("| Requests | Processes | Memory, MiB |\n|--:|--:|--:|")
    for part in range(1, 6):
        numbers = itertools.islice(counter, args.soak // 5)
        await asyncio.gather(*(client(numbers) for _ in range(args.streams)))
        processes = psutil.Process().children(recursive=True)
        memory = sum(each.memory_full_info().uss for each in processes) >> 20
        print(f"| {part * (args.soak // 5):,} | {len(processes)} | {memory:,} |", flush=True)
    return True


async def measure(url: str, args: argparse.Namespace) -> bool:
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(total=600)) as session:
        return await (soak if args.soak else chaos)(session, args)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("model", help="hub id or folder")
    add("--polystage-args", type=shlex.split, default="-tp 2", help="flags for polystage serve")
    add("--streams", type=int, default=16, help="requests in flight")
    add("--output-tokens", type=int, default=64, help="length of an answer")
    add("--kills", type=int, default=20, help="ranks to kill, one after another")
    add("--between", type=float, nargs=2, default=[1, 10], help="range of seconds from a recovery to the next kill")
    add("--seed", type=int, default=0, help="for the choice of victims and moments")
    add("--soak", type=int, default=0, metavar="REQUESTS", help="kill nothing; watch memory over this many requests")
    args = parser.parse_args()
    log = Path(tempfile.mkdtemp(prefix="polystage-chaos-")) / "server.log"
    print(f"The server's log is {log}", file=sys.stderr)
    with serving(peers.polystage(args.model, args.polystage_args).command, log) as url:
        return 0 if asyncio.run(measure(url, args)) else 1


if __name__ == "__main__":
    sys.exit(main())
