"""A mid-size Helios with random weights, beside diffusers' pipeline: ``python -m benchmarks.video --help``.

polystage is asked through HTTP, and its time includes H.264 and the download. Diffusers runs in float32 in a fresh
process, and gives arrays. Memory is the peak of the proportional set size of all of a side's processes, Ray's included.
"""

import argparse
import contextlib
import json
import multiprocessing
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from benchmarks import peers
from benchmarks.launch import DIRECT, serving
from polystage.platforms.cards import GIB
from tests.support.tiny_video import PROMPT, pipeline_of, write_helios

SIZES = {"layers": 6, "heads": 6, "head_size": 64, "ffn": 1024, "text": 256, "vae": 8, "widening": (1, 2, 4, 4)}


@contextlib.contextmanager
def peak_memory() -> Iterator[list[int]]:
    """Of this process's descendants. The figure is in the list."""
    peak, ended = [0], threading.Event()

    def watch() -> None:
        while not ended.wait(max(0.1, len(processes := psutil.Process().children(recursive=True)) / 4)):
            with contextlib.suppress(psutil.Error):
                peak[0] = max(peak[0], sum(each.memory_full_info().pss for each in processes))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        ended.set()
        watcher.join()


def ours(url: str, width: int, height: int, frames: int) -> tuple[float, float]:
    """The seconds until the first frames have been downloaded, and until all have."""

    def ask(path: str, body: Any = None) -> bytes:
        with DIRECT.open(f"{url}/v1/videos{path}", body and json.dumps(body).encode()) as reply:
            return reply.read()

    began, first = time.perf_counter(), None
    job = json.loads(ask("", {"prompt": PROMPT, "width": width, "height": height, "num_frames": frames}))
    while first is None or job["status"] != "completed":
        time.sleep(0.25)
        job = json.loads(ask(f"/{job['id']}"))
        if job["error"]:
            raise SystemExit(job["error"]["message"])
        if job["frames_ready"] and first is None:
            ask(f"/{job['id']}/content?variant=preview")
            first = time.perf_counter() - began
    ask(f"/{job['id']}/content")
    return first, time.perf_counter() - began


def theirs(folder: Path, width: int, height: int, frames: int) -> tuple[float, float]:
    recipe = {"pyramid_num_inference_steps_list": [2, 2, 2], "guidance_scale": 1, "is_amplify_first_chunk": True}
    pipeline_of(folder)(PROMPT, width=64, height=64, num_frames=1, **recipe)
    began = time.perf_counter()
    pipeline_of(folder)(PROMPT, width=width, height=height, num_frames=frames, **recipe)
    return (seconds := time.perf_counter() - began), seconds


def show(side: str, frames: int, first: float, seconds: float, peak: list[int]) -> None:
    print(f"| {side} | {frames:,} | {frames / seconds:.2f} | {first:.1f} | {peak[0] / GIB:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--size", type=int, nargs=2, default=[320, 192], metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--frames", type=int, nargs="+", default=[132, 1320])
    args = parser.parse_args()
    print("| | Frames | Frames a second | First frames, s | Peak, GiB |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory(prefix="polystage-video-") as name:
        folder = write_helios(Path(name) / "model", **SIZES)
        flags = ["--no-warm-spares", "--state-dir", name, "--max-video-size", "x".join(map(str, args.size))]
        with serving(peers.polystage(str(folder), flags).command, Path(name) / "server.log") as url:
            for frames in args.frames:
                with peak_memory() as peak:
                    show("polystage", frames, *ours(url, args.size[0], args.size[1], frames), peak)
        for frames in args.frames:
            with peak_memory() as peak, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                times = process.submit(theirs, folder, args.size[0], args.size[1], frames).result()
                show("diffusers", frames, *times, peak)


if __name__ == "__main__":
    main()
