"""Finding a new place for one replica of a running deployment."""

import dataclasses

from polystage.models.registry import open_model
from polystage.placement.fleet import Fleet, Node
from polystage.placement.options import DEGREES
from polystage.placement.plan import Plan, StagePlan
from polystage.placement.planner import make_plan
from polystage.platforms.errors import PolystageError

Cards = set[tuple[str, str]]  # nodes and ids


def replan(plan: Plan, stage: StagePlan, fleet: Fleet, held: Cards, faulty: Cards) -> StagePlan:
    """The same split if it fits, and otherwise any. What clients see stays: the context, the dtype and the platform."""
    model, first = open_model(plan.source, plan.revision), stage.ranks[0]
    kept = dataclasses.replace(
        plan.options,
        dtype=stage.dtype,
        device=first.card.platform,
        max_model_len=stage.limits.max_model_len,
        max_num_seqs=stage.limits.max_num_seqs,
    )
    same = dict(zip(DEGREES, (stage.tensor_parallel, stage.pipeline_parallel, 1), strict=True))
    free = [_without(node, held, faulty) for node in fleet]
    for split in (same | {"enable_expert_parallel": stage.expert_parallel > 1}, dict.fromkeys(DEGREES)):
        made = make_plan(plan.model, model, free, dataclasses.replace(kept, **split), fixes=False)
        if made.fits and made.stages[0].dtype != stage.dtype:
            made.problems.append(f"Stage {stage.name} needs cards that compute in {stage.dtype}.")
        if made.fits:
            found = made.stages[0].replica(0)
            for rank in found.ranks:
                rank.threads = min(rank.threads, first.threads)  # the other replicas still have their share of cores
            return found
    raise PolystageError(" ".join(made.problems))


def _without(node: Node, held: Cards, faulty: Cards) -> Node:
    """Faulty and held cards stay in the list as busy, so that a shortfall counts them."""
    gone = [each for each in node.cards if (node.name, each.id) in held | faulty]
    ours = sum((node.name, each.id) in held for each in gone)
    cards = tuple(dataclasses.replace(each, capacity=0) if each in gone else each for each in node.cards)
    return dataclasses.replace(node, cards=cards, busy=max(0, node.busy - ours) + len(gone))
