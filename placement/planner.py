"""Turning a model, a fleet and the user's options into a plan."""

import torch

from polystage.engine.request import Limits
from polystage.engine.runner import Runner
from polystage.models.registry import Model
from polystage.models.scope import Site
from polystage.placement.fleet import Fleet
from polystage.placement.options import Options
from polystage.placement.plan import Plan, RankPlan, StagePlan
from polystage.platforms.cards import GIB
from polystage.platforms.registry import get_platform


def make_plan(name: str, model: Model, fleet: Fleet, options: Options) -> Plan:
    plan = Plan(options.served_model_name or name, model.source.name, model.source.revision)
    node = max(fleet, key=lambda each: (each.local, each.host.capacity))
    card = node.host.card
    for stage in model.stages.values():
        stage.check()
        if options.dtype not in ("auto", "float32"):
            plan.notes.append(f"The CPU computes in float32, not {options.dtype}; the weights stay as they are stored.")
        site = Site(torch.device("meta"), torch.float32, get_platform(card.platform).kernels(card))
        decoder, scope = stage.build(site)
        block = Runner(decoder, scope, Limits(2, 1, 1, card.block_size, blocks=1)).cache_bytes
        room = max(0, node.host.capacity - card.reserve - scope.nbytes) // block
        context = stage.spec.rotary.context
        length = options.max_model_len or max(2, min(context, room * card.block_size))
        sequences, needed = options.max_num_seqs or card.batch_sequences, -(-length // card.block_size)
        if length > context:
            plan.problems.append(f"The model has {context} positions. Use --max-model-len {context} or less.")
        elif room < needed:
            plan.problems.append(
                f"The weights and {length} tokens of cache do not fit in memory. Lower --max-model-len."
            )
        blocks = min(max(needed, room // 2), sequences * length // card.block_size) or needed
        batch = options.max_num_batched_tokens or card.batch_tokens
        limits = Limits(
            length, sequences, batch, card.block_size, max(blocks, needed), options.enable_prefix_caching, GIB // block
        )
        sizes = (node.host.capacity, scope.nbytes, scope.nbytes, limits.blocks * block, 0)
        rank = RankPlan(node.name, "cpu:0", card, *sizes, options.threads_per_rank or node.cores, node.selector)
        stored = str(stage.stored_dtype).removeprefix("torch.")
        plan.stages.append(StagePlan(stage.name, stage.kind, "float32", stored, limits, [rank], stream_interval=0.1))
    return plan
