"""How soon probes and refusals are answered in a burst of streamed chats: ``python -m benchmarks.burst MODEL``."""

import argparse
import asyncio
import contextlib
import itertools
import json
import shlex
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import peers
from benchmarks.launch import serving

PROBES, PROBE_INTERVAL = ("/health", "/live"), 0.25
TITLES = {"proxy": "ray::ProxyActor", "ingress": "ray::ServeReplica", "ranks": "ray::Rank"}


class Reply(NamedTuple):
    status: int  # 0 if the connection failed
    seconds: float  # from before connecting until the status line


class Client:
    """Opens a connection for each request and parses only the status line, so that it is not what is measured."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._open: list[asyncio.StreamWriter] = []

    async def send(self, method: str, path: str, body: str = "") -> Reply:
        head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        began = time.monotonic()
        try:
            reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
            self._open.append(writer)
            writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            status = int((await reader.readuntil(b"\r\n")).split()[1])
        except (OSError, asyncio.IncompleteReadError):
            status = 0
        return Reply(status, time.monotonic() - began)

    def hang_up(self) -> None:
        for writer in self._open:
            writer.close()


def chat(number: int, tokens: int) -> str:
    messages = [{"role": "user", "content": f"Tell story number {number}."}]
    return json.dumps({"messages": messages, "max_tokens": tokens, "ignore_eos": True, "stream": True})


def processor_seconds() -> dict[str, float]:
    used = dict.fromkeys((*TITLES, "others"), 0.0) | {"client": time.process_time()}
    for process in psutil.Process().children(recursive=True):
        title = " ".join(process.cmdline())
        role = next((role for role, prefix in TITLES.items() if title.startswith(prefix)), "others")
        used[role] += sum(process.cpu_times()[:2])
    return used


@contextlib.asynccontextmanager
async def probing(port: int, phase: str) -> AsyncIterator[None]:
    """Send probes for as long as the block lasts, and then report them and who used the processor meanwhile."""
    client, before = Client(port), processor_seconds()
    probes: dict[str, list[asyncio.Task[Reply]]] = {path: [] for path in PROBES}

    async def probe() -> None:
        for path in itertools.cycle(PROBES):
            probes[path].append(asyncio.create_task(client.send("GET", path)))
            await asyncio.sleep(PROBE_INTERVAL / len(PROBES))

    print(phase)
    prober = asyncio.create_task(probe())
    yield
    prober.cancel()
    after = processor_seconds()
    for path in PROBES:
        report(path, await asyncio.gather(*probes[path]))
    print("  processor seconds:", ", ".join(f"{role} {after[role] - before[role]:.2f}" for role in after))
    client.hang_up()


def report(name: str, replies: list[Reply]) -> None:
    for status in sorted({each.status for each in replies}):
        times = [each.seconds for each in replies if each.status == status]
        print(f"  {name:8} {len(times):5} x {status}: fastest {min(times):.2f} s, slowest {max(times):.2f} s")


async def burst(port: int, requests: int, tokens: int, linger: float) -> None:
    client = Client(port)
    async with probing(port, "Until every chat has its status"):
        chats = (client.send("POST", "/v1/chat/completions", chat(number, tokens)) for number in range(requests))
        report("chat", await asyncio.gather(*chats))
    async with probing(port, f"For {linger:g} s with the queue full"):
        await asyncio.sleep(linger)
    async with probing(port, f"For {linger:g} s after all hang up"):
        client.hang_up()
        await asyncio.sleep(linger)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=1500)
    parser.add_argument("--output-tokens", type=int, default=128)
    parser.add_argument("--linger", type=float, default=5, help="seconds of probing before and after all hang up")
    parser.add_argument("--polystage-args", type=shlex.split, default=[])
    args = parser.parse_args()
    command = peers.polystage(args.model, args.polystage_args).command
    with tempfile.TemporaryDirectory() as logs, serving(command, Path(logs, "server.log")) as url:
        asyncio.run(burst(int(url.rpartition(":")[2]), args.requests, args.output_tokens, args.linger))


if __name__ == "__main__":
    main()
