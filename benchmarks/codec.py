"""Seconds that Spark's decoder takes for each second of audio, at its published size with random weights.

python -m benchmarks.codec CONFIGS FOLDER
"""

import argparse
import random
import time
from pathlib import Path

import torch

from polystage.models.checkpoint.source import Source
from polystage.models.families.spark.codec import codec_stage
from polystage.platforms.registry import get_platform
from tests.support.speech_codecs import loaded, window, write_real_size_spark_codec


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, help="Spark-TTS-0.5B's folder, with or without its weights")
    parser.add_argument("folder", type=Path, help="where the random weights are kept")
    parser.add_argument("--frames", type=int, nargs="+", default=[10, 25, 50, 100, 200])
    parser.add_argument("--kernels", choices=["cpu", "reference"], default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if not (args.folder / "BiCodec/model.safetensors").exists():
        write_real_size_spark_codec(args.folder, args.configs)
    get_platform("cpu").activate("0")
    stage = codec_stage(Source.open(str(args.folder)))
    decode = loaded(stage, args.kernels)
    decode([stage.blank(largest=False)])
    ids = random.Random(0)
    clip = {"semantic": ids.choices(range(8192), k=1000), "voice": ids.choices(range(4096), k=32)}
    print(f"A chunk from the middle of a clip, on {torch.get_num_threads()} threads; best of {args.repeats}")
    for frames in args.frames:
        job, times = window(stage, clip, 200, 200 + frames), []
        for _ in range(args.repeats):
            start = time.perf_counter()
            decode([job])
            times.append(time.perf_counter() - start)
        seconds = frames * stage.hop / stage.sample_rate
        print(f"{frames:4} frames: {min(times):.3f} s, {min(times) / seconds:.3f} s for each second of audio")


if __name__ == "__main__":
    main()
