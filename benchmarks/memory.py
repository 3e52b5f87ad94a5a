"""A plan's figures beside what a rank on the CPU really holds: ``python -m benchmarks.memory MODEL``."""

import argparse
import random
from pathlib import Path

import torch

from polystage.engine.model_runner import ModelRunner
from polystage.engine.request import Request, SamplingParams
from polystage.engine.token_engine import TokenEngine
from polystage.models.registry import open_model
from polystage.models.weight_builder import ModelContext
from polystage.placement.fleet import this_node
from polystage.placement.options import Options
from polystage.placement.planner import make_plan
from polystage.platforms.registry import get_platform
from polystage.platforms.selfcheck import CheckConfig, verified_kernels


def resident(field: str) -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization", default="auto")
    parser.add_argument("--max-model-len", type=int, default=512)
    parser.add_argument("--max-num-seqs", type=int, default=8)
    settings = vars(parser.parse_args())
    name = settings.pop("model")
    model = open_model(name)
    planned = make_plan(name, model, [this_node()], Options(device="cpu", **settings)).main
    stage, rank, limits, platform = model.language, planned.ranks[0], planned.limits, get_platform("cpu")
    stage.fetch()

    # Python, torch and the compiled kernels belong to the reserve, so they are in place before counting starts.
    device, kernels = platform.activate("0"), platform.kernels(rank.card)
    forms = stage.build(ModelContext(torch.device("meta"), torch.float32, kernels, weights=planned.weights))[1].forms
    verified_kernels(kernels, CheckConfig(device, torch.float32, stage.stored_dtype, limits.block_size, forms))
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    before = resident("VmRSS")

    built, builder = stage.build(ModelContext(device, torch.float32, kernels, weights=planned.weights))
    builder.load()
    weights, load_peak = resident("VmRSS") - before, resident("VmHWM") - before
    engine = TokenEngine(ModelRunner(built, builder, limits), limits)
    for number in range(limits.max_num_seqs):
        prompt = random.Random(number).choices(range(stage.vocab_size), k=limits.max_model_len - 16)
        engine.add(Request(str(number), prompt, 16, SamplingParams(1.0, top_p=0.9, presence_penalty=0.5)))
    while engine.busy:
        engine.step()

    print(
        f"{name}, {planned.weight_format}, in MiB\n\n| | Planned | Measured | Planned / measured |\n|---|--:|--:|--:|"
    )
    rows = {
        "Weights": (rank.weights, weights),
        "Load peak": (rank.load_peak, load_peak),
        "Peak with a full cache": (rank.peak, resident("VmHWM") - before),
    }
    for title, (expected, measured) in rows.items():
        print(f"| {title} | {expected / 2**20:.0f} | {measured / 2**20:.0f} | {expected / measured:.3f} |")


if __name__ == "__main__":
    main()
