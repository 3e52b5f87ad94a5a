"""Spark-TTS at its published size with random weights, beside transformers: ``python -m benchmarks.speech --help``.

polystage streams through HTTP. Transformers generates every request in one batch, in this process, and the same codec
then decodes each clip whole.
"""

import argparse
import json
import shutil
import statistics
import tempfile
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from benchmarks import peers, spark_tokenizer
from benchmarks.launch import DIRECT, serving
from polystage.models.registry import open_model
from polystage.models.speech import Voice
from polystage.models.weight_builder import ModelContext
from polystage.platforms.cpu.kernels import KERNELS
from polystage.platforms.registry import get_platform
from tests.support.speech_codecs import write_real_size_spark_codec

RATE = 16_000
# Speaks these texts. Gives, for each, the seconds of sound and the time when the first of it came.
Side = Callable[[list[str]], list[tuple[float, float]]]


def write_model(folder: Path, configs: Path) -> None:
    if not (folder / "BiCodec/model.safetensors").exists():
        write_real_size_spark_codec(folder, configs)
    if not (folder / "LLM/tokenizer.json").exists():
        (folder / "LLM").mkdir(exist_ok=True)
        shutil.copyfile(configs / "LLM/config.json", folder / "LLM/config.json")
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.from_pretrained(folder / "LLM")
            )
        tensors = {name: torch.randn(each.shape) * 0.02 + ("norm" in name) for name, each in model.named_parameters()}
        save_file(tensors, folder / "LLM/model.safetensors", {"format": "pt"})
        spark_tokenizer.write_tokenizer(folder / "LLM")


def ours(url: str, frames: int) -> Side:
    def say(text: str) -> tuple[float, float]:
        body = {"input": text, "max_new_tokens": frames, "seed": 0, "stream_format": "audio"}
        body |= {"response_format": "pcm", "sample_rate": RATE}
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url}/v1/audio/speech", json.dumps(body).encode(), headers)
        with DIRECT.open(request) as reply:
            size, first = len(reply.read(2)), time.perf_counter()
            return (size + len(reply.read())) / 2 / RATE, first

    return lambda texts: list(ThreadPoolExecutor(len(texts)).map(say, texts))


def theirs(folder: Path, frames: int) -> Side:
    speech = open_model(str(folder)).speech
    assert speech is not None
    processor, voice = speech.processor(), Voice(list(range(32)))
    codec, builder = speech.codec.build(ModelContext(get_platform("cpu").activate("0"), torch.float32, KERNELS))
    builder.load()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder / "LLM", dtype=torch.float32)

    @torch.inference_mode()
    def say(texts: list[str]) -> list[tuple[float, float]]:
        ids, said = torch.tensor([processor.build_prompt(text, voice).prompt for text in texts]), []
        lengths = {"min_new_tokens": frames, "max_new_tokens": frames}
        answers = model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=True, **processor.sampling, **lengths
        )
        for answer in answers[:, -frames:] % 8192:  # random weights do not keep to the semantic tokens
            (samples,) = codec([processor.job(voice, answer.tolist(), 0) | {"keep": [0, frames]}])
            said.append((len(samples) / RATE, time.perf_counter()))
        return said

    return say


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("configs", type=Path, help="Spark-TTS-0.5B's folder, with or without its weights")
    parser.add_argument("folder", type=Path, help="where the random weights are kept")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--frames", type=int, default=150, help="in a clip, at 50 a second; at most 256")
    parser.add_argument("--rounds", type=int, default=3)
    args, runs = parser.parse_args(), defaultdict[tuple[int, str], list[tuple[float, float]]](list)
    write_model(args.folder, args.configs)
    log = Path(tempfile.mkdtemp(prefix="polystage-speech-")) / "server.log"
    with serving(peers.polystage(str(args.folder), ["--no-warm-spares"]).command, log) as url:
        for warming in (ours(url, 2), theirs(args.folder, 2)):
            warming(["Warm."])
        sides = {"polystage": ours(url, args.frames), "transformers": theirs(args.folder, args.frames)}
        for number, count in enumerate(args.concurrency * args.rounds):
            texts = [f"{number:03}.{each:03} is read." for each in range(count)]
            for name, side in sides.items():
                began = time.perf_counter()
                seconds, firsts = zip(*side(texts), strict=True)
                runs[count, name].append(
                    (sum(seconds) / (time.perf_counter() - began), statistics.median(firsts) - began)
                )
    print("| At once | | Seconds of sound a second | First sound, s |\n|--:|---|--:|--:|")
    for (count, name), each in runs.items():
        speed, first = map(statistics.median, zip(*each, strict=True))
        print(f"| {count} | {name} | {speed:.3f} | {first:.1f} |")


if __name__ == "__main__":
    main()
