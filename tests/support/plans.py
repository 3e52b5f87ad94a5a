"""Planning in the test's own process."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from polystage.cluster.cli.main import app
from polystage.cluster.launch.planning import plan_or_problem
from polystage.models.registry import open_model
from polystage.placement.fleet import Node
from polystage.placement.options import Options
from polystage.placement.planner import make_plan
from polystage.platforms.cards import GIB, Device
from polystage.platforms.cpu.platform import CPU

SHARED = Path(__file__).parents[3] / "shared" / "reference" / "configs"
# Llama 3.1's published sizes.
LLAMA = {"model_type": "llama", "vocab_size": 128_256, "num_key_value_heads": 8, "max_position_embeddings": 131_072}
LLAMA |= {"torch_dtype": "bfloat16"}
LLAMA_8B = LLAMA | {
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
LLAMA_70B = LLAMA | {
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}


def real_config(name):
    if not (SHARED / name).is_dir():
        pytest.skip(f"needs the publisher's config for {name}, which is not part of this repository")
    return SHARED / name


def config_only(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def hosts(*cores, memory=16 * GIB):
    return [Node(f"host-{number}", count, Device(CPU, "0", memory)) for number, count in enumerate(cores)]


def plan_on(folder, fleet, **options):
    """``fleet`` is a description, a list of nodes, or None with ``simulate``."""
    if isinstance(fleet, list):
        given = Options(**options)
        return make_plan(str(folder), open_model(str(folder), drafter=given.drafter), fleet, given)
    return plan_or_problem(str(folder), Options().with_flags(**options), None, fleet and str(fleet)).plans[0]


def command(*arguments):
    result = CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, result.stdout


def with_flags(options, args):
    """The options that appending ``args`` to the command gives."""
    changed, words = dict(options), iter(args)
    for word in words:
        name = word.removeprefix("--").replace("-", "_")
        if name.endswith("enable_expert_parallel"):
            changed["enable_expert_parallel"] = not name.startswith("no_")
        else:
            changed[name] = int(value) if (value := next(words)).isdigit() else value
    return changed
