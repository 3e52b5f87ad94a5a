"""Pictures through polystage's HTTP API, beside transformers' ``generate``: ``python -m benchmarks.vision MODEL``.

Transformers gets every request in one batch, in this process, which is its best case. No picture is used twice.
"""

import argparse
import base64
import io
import json
import statistics
import tempfile
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks import peers
from benchmarks.launch import DIRECT, serving

QUESTION = "Describe this picture."
Side = Callable[[list[bytes]], list[float]]  # answers these pictures, and gives the time of each first token


def ours(url: str, args: argparse.Namespace) -> Side:
    def ask(picture: bytes) -> float:
        image = {
            "type": "image_url",
            "image_url": {"url": f"data:image/png;base64,{base64.b64encode(picture).decode()}"},
        }
        body: dict[str, Any] = {"messages": [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]}
        body |= {"max_tokens": args.output_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        body |= {"return_token_ids": True, "mm_processor_kwargs": args.settings}
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
        with DIRECT.open(request) as reply:
            chunks = [(time.perf_counter(), json.loads(line[6:])) for line in reply if line.startswith(b"data: {")]
        assert sum(len(chunk["choices"][0]["token_ids"]) for _, chunk in chunks) == args.output_tokens
        return chunks[0][0]

    return lambda pictures: list(ThreadPoolExecutor(len(pictures)).map(ask, pictures))


def theirs(args: argparse.Namespace) -> Side:
    processor = transformers.AutoProcessor.from_pretrained(args.model)
    model: Any = transformers.AutoModelForImageTextToText.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    text, count = processor.apply_chat_template(chat, add_generation_prompt=True), args.output_tokens

    def answer(pictures: list[bytes]) -> list[float]:
        times = []

        def clock(_: Any, scores: Any) -> Any:
            times.append(time.perf_counter())
            return scores

        images = [[Image.open(io.BytesIO(each))] for each in pictures]
        inputs = processor(text=[text] * len(images), images=images, return_tensors="pt", **args.settings)
        model.generate(**inputs, do_sample=False, min_new_tokens=count, max_new_tokens=count, logits_processor=[clock])
        return times[:1] * len(pictures)

    return answer


def drawn(rng: np.random.Generator) -> bytes:
    Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).resize((640, 480)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", default="float32", help="for transformers")
    parser.add_argument("--settings", type=json.loads, default='{"do_image_splitting": false}', help="for both")
    args, rng = parser.parse_args(), np.random.default_rng(0)
    runs: dict[tuple[int, str], list[tuple[float, float]]] = defaultdict(list)
    log = Path(tempfile.mkdtemp(prefix="polystage-vision-")) / "server.log"
    with serving(peers.polystage(args.model, ["--no-warm-spares"]).command, log) as url:
        sides = {"polystage": ours(url, args), "transformers": theirs(args)}
        for side in sides.values():
            side([drawn(rng)])
        for count in args.concurrency * args.rounds:
            pictures = [drawn(rng) for _ in range(count)]
            for name, side in sides.items():
                began = time.perf_counter()
                first = statistics.median(side(pictures)) - began
                runs[count, name].append((count * args.output_tokens / (time.perf_counter() - began), first))
    print("| At once | | Tokens/s | First token, s |\n|--:|---|--:|--:|")
    for (count, name), each in runs.items():
        speed, first = map(statistics.median, zip(*each, strict=True))
        print(f"| {count} | {name} | {speed:.1f} | {first:.2f} |")


if __name__ == "__main__":
    main()
