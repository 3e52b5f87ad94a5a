"""How far a CPU rank's memory rises above its weights while it loads them. Linux only."""

import argparse
import json
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from polystage.models.registry import open_model
from polystage.models.weight_builder import ModelContext
from polystage.platforms.collectives import Group, Mesh
from polystage.platforms.cpu.platform import CPU, CpuPlatform
from polystage.platforms.selfcheck import CheckConfig, verified_kernels

MIB = 1 << 20


def write_paddle_fp8(folder: Path) -> None:
    """Random weights laid out as ERNIE-4.5-300B-A47B-FP8-Paddle, at its widths, with two layers and four experts."""
    hidden, dense, width, vocabulary, experts = 8192, 28672, 3584, 16384, 4
    config = {"model_type": "ernie4_5_moe", "dtype": "bfloat16", "tie_word_embeddings": False, "num_hidden_layers": 2}
    config |= {"hidden_size": hidden, "intermediate_size": dense, "vocab_size": vocabulary}
    config |= {"num_attention_heads": 64, "num_key_value_heads": 8, "moe_intermediate_size": width}
    config |= {"moe_num_experts": experts, "moe_k": 2, "moe_num_shared_experts": 0}
    kinds = dict.fromkeys(("dense_quant_type", "moe_quant_type"), "block_wise_fp8")
    config["quantization_config"] = {"quantization": "mix_quant", **kinds}
    (folder / "config.json").write_text(json.dumps(config))

    plain: dict[str, tuple[int, ...]] = {"ernie.embed_tokens": (vocabulary, hidden), "lm_head": (hidden, vocabulary)}
    plain |= {"ernie.norm": (hidden,), "ernie.layers.1.mlp.gate": (hidden, experts)}
    linears: dict[str, tuple[int, int]] = {}
    for layer in ("ernie.layers.0", "ernie.layers.1"):
        plain |= {f"{layer}.{norm}_layernorm": (hidden,) for norm in ("input", "post_attention")}
        linears |= {f"{layer}.self_attn.qkv_proj": (hidden, 10240), f"{layer}.self_attn.o_proj": (hidden, hidden)}
    for module, size in {"0.mlp": dense, **{f"1.mlp.experts.{each}": width for each in range(experts)}}.items():
        linears[f"ernie.layers.{module}.up_gate_proj"] = hidden, 2 * size
        linears[f"ernie.layers.{module}.down_proj"] = size, hidden
    tensors = {f"{name}.weight": torch.ones(shape, dtype=torch.bfloat16) for name, shape in plain.items()}
    tensors["ernie.layers.1.mlp.moe_statics.e_score_correction_bias"] = torch.zeros(1, experts)
    for name, (inputs, outputs) in linears.items():
        codes = torch.randint(127, (128, outputs), dtype=torch.int8)
        tensors[f"{name}.quant_weight"] = codes.repeat(inputs // 128, 1)
        tensors[f"{name}.weight_scale"] = torch.rand(inputs // 128, outputs // 128) / 1000
    save_file(tensors, folder / "model.safetensors")


def _status(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(name: str, weights: str, ranks: int, threads: int) -> None:
    """As a rank does it: the kernels are ready before the weights are read."""
    platform, stage = CpuPlatform(), open_model(name).stages["language"]
    stage.fetch()
    torch.set_num_threads(threads)
    ctx = ModelContext(platform.activate("0"), torch.float32, platform.kernels(CPU), Mesh(Group(0, ranks)), weights)
    _, builder = stage.build(ctx)
    verified_kernels(ctx.kernels, CheckConfig(ctx.device, ctx.dtype, stage.stored_dtype, CPU.block_size, builder.forms))
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before, began = _status("VmRSS"), time.perf_counter()
    builder.load()
    seconds, excess = time.perf_counter() - began, _status("VmHWM") - before - builder.nbytes
    sizes = " | ".join(f"{size / MIB:.0f}" for size in (builder.nbytes, excess, builder.load_overhead))
    print(f"| {weights} | {builder.weight_format} | {sizes} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="by default, a 1.9 GB Paddle FP8 checkpoint in a temporary folder")
    parser.add_argument("--weights", nargs="+", default=["packed", "int8", "int4"])
    parser.add_argument("--ranks", type=int, default=1, help="load the first slice of so many")
    parser.add_argument("--threads", type=int, default=4)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        if not arguments.model:
            write_paddle_fp8(Path(temporary))
        print("| Asked | Held | Weights, MiB | Peak above them, MiB | Planned, MiB | Seconds |", flush=True)
        print("|---" * 6 + "|", flush=True)
        for weights in arguments.weights:  # each in a fresh process, which has no freed memory to reuse
            settings = (arguments.model or temporary, weights, arguments.ranks, arguments.threads)
            process = multiprocessing.get_context("spawn").Process(target=measure, args=settings)
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(process.exitcode)
