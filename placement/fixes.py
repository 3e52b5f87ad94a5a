"""Finding the smallest changes that make a refused deployment fit. Each is planned before it is offered."""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from polystage.models.model import Model
from polystage.models.stage import TokenStage
from polystage.placement.fleet import Fleet, on_this_machine, read_fleet
from polystage.placement.memory_estimate import cache_traits
from polystage.placement.options import DEGREES, Options, flag, parallel_flags
from polystage.placement.plan import Fix
from polystage.placement.rank_layout import MainStageChoice

Solver = Callable[
    [Fleet, dict[str, Any]], MainStageChoice | None
]  # the main stage's choice, if all fit with these flags added

_MOST_FIXES = 4
_ANY_SPLIT: dict[str, Any] = dict.fromkeys((*DEGREES, "enable_expert_parallel"))
_SMALL_STEP = {"max_num_batched_tokens": 256, "max_num_seqs": 16}


class _Move(NamedTuple):
    """One kind of change. A value of None hands that option to the planner, and the fix names what it chose."""

    why: str
    changes: dict[str, Any]


def find_fixes(
    model: Model, fleet: Fleet, options: Options, fleet_flag: tuple[str, str] | None, solve: Solver
) -> list[Fix]:
    """``options`` are the main stage's."""
    moves = list(_moves(model, fleet, options))
    fixes: list[Fix] = []
    enough: list[set[str]] = []  # sets of moves that work, and so need no more added
    for size in (1, 2, 3):
        for chosen in itertools.combinations(moves, size):
            changes = {key: value for move in chosen for key, value in move.changes.items()}
            whys = {move.why for move in chosen}
            clashes = len(changes) < sum(len(move.changes) for move in chosen)
            if len(fixes) == _MOST_FIXES or clashes or any(found <= whys for found in enough):
                continue
            if (args := _verified(fleet, options, changes, solve)) is not None:
                enough.append(whys)
                fixes.append(Fix(", and ".join(move.why for move in chosen), args))
    return fixes + list(_more_cards(options, fleet_flag, solve))


def _moves(model: Model, fleet: Fleet, options: Options) -> Iterator[_Move]:
    """Those that cost the user least come first."""
    if options.gpu_memory_utilization not in (None, 1):
        yield _Move("use all of the memory", {"gpu_memory_utilization": 1.0})
    if options.sizes_given:
        yield _Move("split the model differently", _ANY_SPLIT)
    if options.device != "auto":
        yield _Move("let the planner choose the device", {"device": "auto"})
    if options.quantization == "none":
        yield _Move("keep the checkpoint's weights packed, which loses nothing", {"quantization": "auto"})
    if options.max_model_len is not None:
        yield _Move("shorten the context", {"max_model_len": None})
    if options.dtype == "float32":
        yield _Move("compute in 16 bits", {"dtype": "auto"})
    if model.video_pipeline:
        if math.prod(options.video_size) > math.prod(trained := model.video_pipeline.trained):
            yield _Move("allow only the size that it was trained on", {"max_video_size": f"{trained[0]}x{trained[1]}"})
    elif smaller := {key: most for key, most in _SMALL_STEP.items() if (getattr(options, key) or most + 1) > most}:
        yield _Move("take smaller steps, which is slower under load", smaller)
    quantizable = isinstance(model.main, TokenStage) and cache_traits(model.main).quantizable
    if quantizable and options.kv_cache_dtype == "auto":
        yield _Move(
            "keep the KV cache in 8 bits, which loses a little precision and may be slower", {"kv_cache_dtype": "int8"}
        )
    if not quantizable and options.kv_cache_dtype != "auto":
        yield _Move("leave the KV cache as it is", {"kv_cache_dtype": "auto"})
    if options.quantization in ("auto", "none", "packed"):
        yield _Move("convert the weights to 8 bits, which loses a little precision", {"quantization": "int8"})
    if options.quantization != "int4":
        yield _Move("convert the weights to 4 bits, which loses noticeable precision", {"quantization": "int4"})
    # The hosts of a described fleet are a guess, and a simulated one has no more memory on its CPU.
    if options.device != "cpu" and any(node.cards and node.found for node in fleet):
        yield _Move("run on the CPU, which is far slower", {"device": "cpu"})


def _verified(fleet: Fleet, options: Options, changes: dict[str, Any], solve: Solver) -> list[str] | None:
    """The flags for these changes, with the planner's choices spelled out, if exactly those flags fit."""
    choice = solve(fleet, changes)
    if choice is None:
        return None
    plan = choice.plan
    chosen = parallel_flags(plan.parallel, plan.replicas) | {"max_model_len": plan.limits.max_model_len}
    if options.data_parallel_size and not options.replicas and not plan.parallel.expert_parallel:
        chosen |= {"data_parallel_size": plan.replicas, "replicas": 1}  # as the user spelled it
    changes = {key: chosen[key] if value is None else value for key, value in changes.items()}
    changes = {key: value for key, value in changes.items() if value != _now(options, key, value)}
    return flag_words(changes) if solve(fleet, changes) else None


def _now(options: Options, key: str, like: Any) -> Any:
    value = getattr(options, key)
    return bool(value) if isinstance(like, bool) else value or 1 if key in DEGREES else value


def flag_words(flags: dict[str, Any]) -> list[str]:
    return [word for each in flags.items() for word in _words(*each)]


def _words(key: str, value: Any) -> list[str]:
    return [flag(key if value else f"no_{key}")] if isinstance(value, bool) else [flag(key), str(value)]


def _more_cards(options: Options, fleet_flag: tuple[str, str] | None, solve: Solver) -> Iterator[Fix]:
    """The smallest larger fleet of the same cards, where the fleet is a plain shorthand."""
    match = fleet_flag and re.fullmatch(r"([0-9]+)x([\w-]+)", fleet_flag[1])
    if not fleet_flag or not match:
        return
    for count in (count for count in (2, 3, 4, 6, 8, 16, 24, 32) if count > int(match[1])):
        fleet = read_fleet(f"{count}x{match[2]}")
        fleet = on_this_machine(fleet) if fleet_flag[0] == "--simulate" else fleet
        for changes in ({}, _ANY_SPLIT) if options.sizes_given else ({},):
            if (args := _verified(fleet, options, changes, solve)) is not None:
                yield Fix(f"use {count} of them", [fleet_flag[0], f"{count}x{match[2]}", *args])
                return
