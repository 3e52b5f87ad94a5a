"""Checks that a stage can be placed as asked, and the messages for when it cannot."""

from dataclasses import replace
from typing import Any

from polystage.models.model import Model
from polystage.models.stage import DiffusionStage, Stage, TokenStage
from polystage.placement.fleet import Fleet
from polystage.placement.memory_estimate import cache_traits
from polystage.placement.options import COPIES, MAIN_ONLY, Options, flag
from polystage.placement.pin import Pin
from polystage.placement.plan import PREFILL, StagePlan, size_text
from polystage.placement.rank_layout import pools
from polystage.placement.yaml_file import nearest
from polystage.platforms.parallel_config import ParallelConfig


def check_pins(model: Model, options: Options) -> None:
    """Refuse what a deployment file says of stages that this model does not have, or that cannot do it."""
    for name, pin in options.pins.items():
        if name == PREFILL and model.task != "text":
            raise pin.refuse("", f"a model that gives {model.task} cannot have a stage {PREFILL}. Remove it.")
        if name not in (known := [*model.stages, *[PREFILL] * (model.task == "text")]):
            raise pin.refuse("", f"this model has no stage {name}. {nearest(name, known)}")
        for key in MAIN_ONLY if name not in (model.main.name, PREFILL) else ():
            allowed = key in (*COPIES, "min_replicas", "quantization")
            if not allowed and pin.settings.get(key) not in (None, 1):
                raise pin.refuse(key, f"stage {name} runs whole on one device. Replace {key} with replicas.")


def config_problems(stage: Stage[Any], fleet: Fleet, options: Options, name: str = "") -> list[str]:
    """Problems that more memory would not fix. A setting that came from a file is given with its line."""
    problems = list(_pin_problems(options.pin, fleet, options.device))
    if isinstance(stage, TokenStage):
        problems += _token_problems(stage, options)
    if isinstance(stage, DiffusionStage):
        problems += _diffusion_problems(stage, options)
    if not problems:
        problems += _device_problems(name or stage.name, fleet, options)
    lines = {flag(key): line for key, line in options.pin.lines.items()}
    return [f"{lines[first]}: {each}" if (first := each.split()[0]) in lines else each for each in problems]


def _pin_problems(pin: Pin, fleet: Fleet, device: str) -> list[str]:
    for name, ids in pin.places.items():
        key, nodes = "cards" if ids else "node", [node for node in fleet if name in ("", node.name)]
        if not nodes:
            why = f"the fleet has no node {name}. {nearest(name, [node.name for node in fleet])}"
            return [str(pin.refuse("node" if "node" in pin.lines else key, why))]
        have = {node.name: [each.id for each in node.cards if each.card.answers_to(device)] for node in nodes}
        holders = [each for each in have if set(ids) <= set(have[each])]
        if not holders:
            kind = "" if device == "auto" else f" of {device}"
            found = "; ".join(f"{each} has {', '.join(have[each]) or 'none'}" for each in have)
            return [str(pin.refuse(key, f"no node has the cards {', '.join(ids)}{kind}: {found}. Name some of those."))]
        if len(holders) > 1:
            return [str(pin.refuse(key, f"both {' and '.join(holders[:2])} have those cards. Add node to say which."))]
    return []


def _token_problems(stage: TokenStage, options: Options) -> list[str]:
    problems, layers = [], len(stage.cuts) - 1
    parallel = options.parallel(stage.experts is not None)[0]
    if options.max_model_len and options.max_model_len > stage.context:
        problems.append(f"--max-model-len is {options.max_model_len}, but the model has {stage.context} positions.")
    if stage.caveat and layers == 1 < parallel.pipeline:
        return [*problems, f"{stage.caveat} Use --tensor-parallel-size."]
    if options.eplb_settings().num_redundant_experts and not options.enable_eplb:
        problems.append("--eplb-config has redundant experts, and so needs --enable-eplb. Add that.")
    if stage.experts and parallel.redundant_experts > (most := stage.experts.experts * (parallel.expert - 1)):
        problems.append(
            f"--eplb-config has {parallel.redundant_experts} redundant experts, but with {most} each of the "
            f"{parallel.expert} ranks holds all {stage.experts.experts}. Lower num_redundant_experts."
        )
    elif not stage.splits(parallel):
        problems.append(_uneven(stage, parallel, options))
    if parallel.pipeline > layers:
        why = "its layers" if layers == len(stage.layer_kinds) else "since some of its layers must stay together"
        problems.append(
            f"--pipeline-parallel-size is {parallel.pipeline}, but the valid sizes are 1 to {layers}, {why}."
        )
    if options.kv_cache_dtype != "auto" and not cache_traits(stage).quantizable:
        problems.append(
            f"--kv-cache-dtype {options.kv_cache_dtype} is not for this model's kind of cache. Leave it out."
        )
    if parallel.sequence > 1:
        problems.append("--sequence-parallel-size is for video models. Use --tensor-parallel-size.")
    return problems


def _uneven(stage: TokenStage, parallel: ParallelConfig, options: Options) -> str:
    if stage.experts and stage.splits(replace(parallel, data=1)):
        return (
            f"--data-parallel-size {parallel.data} spreads {stage.experts.experts} experts over {parallel.expert} "
            "ranks, which leaves some with none. Lower it, and use --replicas for the other cards. Or add "
            f"--enable-eplb --eplb-config.num_redundant_experts {parallel.expert - stage.experts.experts}."
        )
    others = (replace(options, tensor_parallel_size=size).parallel(bool(stage.experts))[0] for size in range(1, 129))
    what = "experts" if stage.splits(ParallelConfig(parallel.tensor)) else "attention heads"
    return (
        f"--tensor-parallel-size {parallel.tensor} cannot divide this model's {what}. "
        f"The valid sizes are {', '.join(str(each.tensor) for each in others if stage.splits(each))}."
    )


def _diffusion_problems(stage: DiffusionStage, options: Options) -> list[str]:
    problems, parallel = [], options.parallel()[0]
    if parallel.tensor > stage.heads:
        problems.append(f"--tensor-parallel-size is {parallel.tensor}, but the valid sizes are 1 to {stage.heads}.")
    if parallel.pipeline > 1:
        problems.append("--pipeline-parallel-size is not for video models. Use --tensor-parallel-size.")
    if options.max_model_len:
        problems.append("--max-model-len is not for video models. Use --max-video-size.")
    if options.kv_cache_dtype != "auto":
        problems.append("--kv-cache-dtype is not for video models. Leave it out.")
    return problems


def _device_problems(stage: str, fleet: Fleet, options: Options) -> list[str]:
    found, (parallel, replicas) = list(pools(fleet, options)), options.parallel()
    if not found:
        nodes = [node for node in fleet if options.pin.admits(node.name)] or fleet
        kinds = sorted({each.card.name for node in nodes for each in node.cards} | {"cpu"})
        where = "the fleet" if len(nodes) == len(fleet) else nodes[0].name
        return [f"--device is {options.device}, but {where} has only {', '.join(kinds)}."]
    named = sum(map(len, options.pin.places.values()))
    if len({pool.card.name for pool in found}) > 1 and named:
        return [str(options.pin.refuse("cards", "these cards are of different kinds. Give a stage one kind."))]
    if any(pool.layout(parallel, replicas) and len(pool.slots) >= named for pool in found):
        return []
    free, count = {pool.card.name: len(pool.slots) for pool in found}, max(parallel.world_size * replicas, named)
    available, busy = " and ".join(f"{n} {card}" for card, n in free.items()), sum(node.busy for node in fleet)
    return [
        f"Stage {stage} needs {count} card{'s of one kind' if count > 1 else ''}; "
        f"available: {available}{f', with {busy} more in use or faulty' if busy else ''}."
    ]


def describe_shortfall(stage: StagePlan) -> str:
    rank = max(stage.ranks, key=lambda each: each.peak - each.budget)
    cache = f", {size_text(rank.cache)} of cache for {stage.limits.max_model_len} tokens" * bool(rank.cache)
    others = f", beside {size_text(rank.beside)} for stage {' and '.join(rank.shares_with)}" * bool(rank.shares_with)
    return (
        f"Stage {stage.name} needs {size_text(rank.peak)} on {rank.device_name} of {rank.node} ({rank.card.name}): "
        f"{size_text(rank.weights)} of weights{cache} and {size_text(rank.activations)} of activations. "
        f"It may use {size_text(max(0, rank.budget))} of the {size_text(rank.capacity)} free there{others}."
    )
