"""What can be known of NVIDIA's path without a card: that it compiles, what it plans, and that its benchmark runs."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks import gpu
from polystage.engine.request import EngineConfig
from polystage.models.registry import open_model
from polystage.models.weight_builder import ModelContext
from polystage.placement import memory_estimate
from polystage.placement.profile_run import profile_run
from polystage.platforms.nvidia import launch, platform
from polystage.platforms.nvidia.kernels import triton_kernels
from polystage.platforms.reference.matrix import Matrix
from tests.support.plans import LLAMA_8B, config_only

ROOT = Path(__file__).parents[2]
SHARED_KIB = {70: 96, 75: 64, 86: 99, 90: 227}  # the most for a block of threads
H100 = platform.NvidiaPlatform().cards()["nvidia-h100"]


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("capability", "work"),
    [
        (75, "usual"),
        (90, "usual"),
        *(pytest.param(*each, marks=pytest.mark.drill) for each in [(70, "usual"), (75, "largest"), (86, "largest")]),
        pytest.param(86, "latents", marks=pytest.mark.drill),
    ],
)
def test_the_programs_compile_and_fit_in_shared_memory(tmp_path, capability, work):
    pytest.importorskip("triton")
    output = python("-m", "tests.support.triton_targets", capability, work, TRITON_CACHE_DIR=str(tmp_path))
    made = [json.loads(line) for line in output.splitlines()]
    assert made and [each for each in made if each["shared"] > SHARED_KIB[capability] << 10] == []
    if work == "latents":
        assert {each["name"] for each in made if each["tensor_cores"]} == {
            "latent_attention.attend",
            "latent_attention.score",
        }
    if work == "usual":
        sources = (ROOT / "platforms/nvidia/programs").glob("*.py")
        sources = [each for each in sources if each.stem != "latent_attention"]
        public = {
            f"{path.stem}.{name}" for path in sources for name in re.findall(r"def ([a-z]\w*)\(", path.read_text())
        }
        assert {each["name"] for each in made} == public
        products = {"attention.attend", "matmul.multiply"} if capability >= 80 else set()
        assert {each["name"] for each in made if each["tensor_cores"]} == products


def test_a_plan_needs_no_triton_and_has_room_for_graphs_and_for_the_references(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(launch, "program", None)
    stage, limits = open_model(str(config_only(tmp_path, LLAMA_8B))).language, EngineConfig(4096, 64, 64, 16, 1)
    sizes = memory_estimate.MemoryEstimate(stage, H100, "bfloat16", "expanded")
    planned = memory_estimate._activations.__wrapped__(stage, sizes._settings, limits)
    monkeypatch.setattr(platform, "triton_kernels", lambda card: replace(triton_kernels(card), capture=None))
    eager = memory_estimate._activations.__wrapped__(stage, sizes._settings, limits)
    # A graph holds at least the gate, the up projection and their product for 64 rows, and not a great deal more.
    assert 1 < (planned - eager) / (64 * 3 * 14_336 * 2) < 2
    assert eager >= profile_run(*sizes.build(0, (0, 0), ends=True, fast=False), limits)


def test_the_benchmark_counts_the_bytes_that_the_real_modules_hold(tmp_path):
    _, builder = open_model(str(config_only(tmp_path, LLAMA_8B))).language.build(
        ModelContext(torch.device("meta"), torch.half)
    )
    _, *read = (each.value.nbytes for each in builder.parameters if isinstance(each.value, Matrix))
    position = sum(2 * each.kv_heads * each.head_size * 2 for each in builder.states)
    assert gpu.Workload(gpu.FULL, 100, 20, 1).step_bytes(torch.half) == sum(read) + 110 * position


@pytest.mark.drill
def test_the_benchmark_runs_at_a_tiny_size_without_ray():
    script = "import sys; sys.modules['ray'] = None; from benchmarks.gpu import main; sys.exit(main(sys.argv[1:]))"
    output = python("-c", script, "--tiny", "--skip-tests", "--bandwidth", 0.1, CUDA_VISIBLE_DEVICES="")
    _, alone, share, ours, theirs, ratio = map(float, re.findall(r"\| ([\d.]+)%? \|$", output, re.MULTILINE))
    step = gpu.Workload(gpu.TINY, 8, 6, 1).step_bytes(torch.float32)
    assert share == pytest.approx(100 * alone * step / 1e8, abs=0.1) and share > 0
    assert ratio == pytest.approx(ours / theirs, rel=0.01, abs=0.01)
