"""The planner's predictions beside other servers' published figures for cards: ``python -m benchmarks.published``.

It needs no card and no weights. docs/speed.md gives the source of each figure, and what had to be assumed.
"""

import functools
import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from polystage.models.registry import open_model
from polystage.models.stage import TokenStage
from polystage.placement.load import Load
from polystage.placement.memory_estimate import MemoryEstimate
from polystage.placement.prediction import Engines, predict, predict_decode
from polystage.placement.step_time import Spread, StepTimer
from polystage.placement.step_work import stage_work
from polystage.platforms.cards import Card
from polystage.platforms.dispatch import DispatchConfig
from polystage.platforms.parallel_config import ParallelConfig
from polystage.platforms.registry import catalogue

DEEPSEEK_V3: dict[str, Any] = {"model_type": "deepseek_v3", "torch_dtype": "bfloat16", "vocab_size": 129_280}
DEEPSEEK_V3 |= {"hidden_size": 7168, "intermediate_size": 18_432, "num_hidden_layers": 61, "first_k_dense_replace": 3}
DEEPSEEK_V3 |= {"num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512}
DEEPSEEK_V3 |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "max_position_embeddings": 163_840}
DEEPSEEK_V3 |= {"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
DEEPSEEK_V3 |= {"moe_intermediate_size": 2048, "num_nextn_predict_layers": 1}
DEEPSEEK_V3["quantization_config"] = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
DEEPSEEK_V32 = DEEPSEEK_V3 | {
    "model_type": "deepseek_v32",
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}
QWEN3_NEXT: dict[str, Any] = {"model_type": "qwen3_next", "torch_dtype": "bfloat16", "vocab_size": 151_936}
QWEN3_NEXT |= {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 16, "num_experts": 512}
QWEN3_NEXT |= {"num_experts_per_tok": 10, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}


def opened(config: dict[str, Any]) -> TokenStage:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        stage = open_model(folder).language
        stage.check()
        return stage


def laid_out(
    dispatch: DispatchConfig | None,
    stage: TokenStage,
    card: Card,
    weights: str,
    parallel: ParallelConfig,
    rows: int,
    drafts: int = 0,
    replicas: int = 1,
) -> Engines:
    """As the publisher did, with room for any number of requests."""
    assert card.speed
    spread = Spread.of([str(rank // card.per_node) for rank in range(parallel.world_size)], parallel)
    work = stage_work(MemoryEstimate(stage, card, "bfloat16", weights, parallel))
    work = replace(work, dispatch=dispatch or work.dispatch)
    return Engines(StepTimer(stage, work, card, card.speed, "bfloat16", parallel, spread), replicas, rows, rows, drafts)


def groups(data: int, tensor: int = 1) -> ParallelConfig:
    return ParallelConfig(tensor, data=data, expert_parallel=True)


def prompt_tokens_a_second(prefill: Engines, length: int) -> float:
    load = Load(prefill.count * prefill.step_rows // length, length, 1)
    return length * predict(prefill, load).tokens_per_second


def decode_throughput(decode: Engines, load: Load) -> float:
    return predict_decode(decode, load).tokens_per_second


def rows(dispatch: DispatchConfig | None) -> Iterator[tuple[str, str, float, float]]:
    """A deployment, a figure, its published value and its predicted one, with this ``dispatch`` or else ours."""
    engines = functools.partial(laid_out, dispatch)
    a3, h100 = catalogue()["ascend-910c"], catalogue()["nvidia-h100"]
    assert h100.speed
    h800 = replace(h100, speed=replace(h100.speed, link_gb_s=200))
    h20 = replace(h100, speed=replace(h100.speed, memory_gb_s=4000, tflops_16=148, tflops_8=296, network_gb_s=25))
    v3, v32, qwen = map(opened, (DEEPSEEK_V3, DEEPSEEK_V32, QWEN3_NEXT))

    name, decode = "DeepSeek V3.1, four A3 nodes", engines(v3, a3, "w8a8", groups(32), 256, drafts=1)
    both = predict(decode, Load(810, 3500, 1500), engines(v3, a3, "w8a8", groups(2, 8), 16_384, replicas=2))
    yield name, "Tokens/s a card", 478, both.tokens_per_second / 32
    yield name, "Each token, ms", 48.8, 1e3 * both.tpot
    yield name, "First token, ms", 6160, 1e3 * both.ttft
    decode = engines(v32, a3, "w8a8", groups(8, 4), 256, drafts=2)
    yield (
        "DeepSeek V3.2, four A3 nodes",
        "Each token, ms",
        32,
        1e3 * predict_decode(decode, Load(17, 64_000, 3000)).tpot,
    )
    alone = predict(engines(qwen, a3, "expanded", ParallelConfig(4), 4096), Load(32, 2000, 2000))
    yield "Qwen3-Next, A3", "Tokens/s", 580, alone.tokens_per_second

    name, prefill = "DeepSeek R1, CloudMatrix384", engines(v3, a3, "w8a8", groups(32), 8192)
    yield name, "Prefill tokens/s an NPU", 6688, prompt_tokens_a_second(prefill, 4096) / 16
    decode = engines(v3, a3, "w8a8", groups(256), 256, drafts=1)
    yield name, "Decode tokens/s an NPU", 1943, decode_throughput(decode, Load(48 * 256, 4096, 256)) / 128

    name, prefill = "DeepSeek V3, H800", engines(v3, h800, "packed", groups(32), 16_384)
    yield name, "Prefill tokens/s a node", 73_700 * (1 - 0.563), prompt_tokens_a_second(prefill, 4096) / 4
    decode = engines(v3, h800, "packed", groups(144), 256)
    yield name, "Decode tokens/s a node", 14_800, decode_throughput(decode, Load(88 * 144, 4861, 256)) / 18

    name, prefill = "DeepSeek R1, H20", engines(v3, h20, "packed", ParallelConfig(8), 8192)
    yield name, "Prefill tokens/s a node", 16_500, prompt_tokens_a_second(prefill, 4096)
    decode, load = engines(v3, h20, "packed", groups(16), 256, drafts=1), Load(768, 4096, 1536, draft_acceptance=0.85)
    yield name, "Decode tokens/s a node", 5700, decode_throughput(decode, load) / 2


def main() -> None:
    print("| Deployment | Figure | Published | Predicted | With all-to-all in every step |\n|---|---|--:|--:|--:|")
    theirs = rows(DispatchConfig(all_to_all=True, small_step=0))
    for (name, figure, published, ours), (*_, alike) in zip(rows(None), theirs, strict=True):
        cells = (f"{each:,.0f} ({each / published - 1:+.0%})" for each in (ours, alike))
        print(f"| {name} | {figure} | {published:,.0f} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
