"""Finding a new place for one replica of a running deployment."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from polystage.models.registry import open_model
from polystage.placement.fleet import Fleet, Node
from polystage.placement.options import COPIES, DEGREES, Options, parallel_flags
from polystage.placement.pin import Pin
from polystage.placement.plan import Cards, Plan, StagePlan
from polystage.placement.stage_placement import place_stages, stage_options, with_ranks_placed
from polystage.platforms.errors import PolystageError

_ONE_COPY: dict[str, Any] = dict.fromkeys(COPIES, 1)


class Occupancy(NamedTuple):
    """How the rest of a deployment stands."""

    placed: tuple[StagePlan, ...] = ()  # the other replicas that have a place, of every stage and model
    displaced: frozenset[str] = frozenset()  # small stages that are about to look for one too
    reserved: Cards = frozenset()  # cards that Ray has given to this deployment, in use or not
    faulty: Cards = frozenset()


def replan(plan: Plan, stage: StagePlan, fleet: Fleet, standing: Occupancy) -> StagePlan:
    """Where a deployment file put a stage no longer counts, since that place is what was lost."""
    model, first = open_model(*plan.origin), stage.ranks[0]
    own = frozenset(card for each in standing.placed if _kept_apart(each, stage) for card in each.cards)
    neighbours = [rank for each in standing.placed for rank in each.ranks if rank.place in each.cards - own]
    # What is free on a card now leaves out a neighbour's weights but not its activations, so its plan is used instead.
    capacities = {rank.place: rank.capacity for rank in neighbours} | dict.fromkeys(own | standing.faulty, 0)
    free = with_ranks_placed([as_left(node, capacities, standing.reserved) for node in fleet], neighbours)

    asked = stage_options(model, plan.options)

    def options(name: str, **changes: Any) -> Options:
        return dataclasses.replace(asked[name], pin=Pin(asked[name].pin.settings), **changes)

    company = {name: options(name, **_ONE_COPY) for name in standing.displaced if stage.name == plan.main.name}
    for changes in _ways(stage):
        made = place_stages(model, free, company | {stage.name: options(stage.name, **changes)})
        if not made.problems and stage.kind != "batch" and made.stages[stage.name].dtype != stage.dtype:
            made.problems.append(f"Stage {stage.name} needs cards that compute in {stage.dtype}.")
        if not made.problems:
            found = made.stages[stage.name].replica(0)
            for rank in found.ranks:
                rank.threads = min(rank.threads, first.threads)  # the others still have their share of cores
            turns = stage.turns if found.ranks[0].card.host else None
            return dataclasses.replace(found, turns=turns, model=stage.model, role=stage.role)
    raise PolystageError(" ".join(made.problems))


def _kept_apart(placed: StagePlan, stage: StagePlan) -> bool:
    """A stage's replicas never share a card. Prefill and decode do only if they were planned to."""
    name, together = placed.called_by(stage), {each for rank in stage.ranks for each in rank.shares_with}
    other_role = placed.model == stage.model and {placed.role, stage.role} == {"prefill", "decode"}
    return name == stage.name or (other_role and name not in together)


def _ways(stage: StagePlan) -> Iterator[dict[str, Any]]:
    """The same split if it fits, and otherwise any. A small stage may also change its kind of device."""
    same = {"device": stage.ranks[0].card.platform, "dtype": stage.dtype} | _ONE_COPY
    if stage.kind == "batch":
        yield from (same, same | {"device": "auto"}, same | {"device": "cpu"})
        return
    # What clients see stays.
    if stage.kind == "token":
        same |= {"max_model_len": stage.limits.max_model_len, "max_num_seqs": stage.limits.max_num_seqs}
    yield same | parallel_flags(stage.parallel, replicas=1)
    yield same | dict.fromkeys(DEGREES)


def as_left(node: Node, capacities: dict[tuple[str, str], int], reserved: Cards) -> Node:
    """With these capacities in place of those measured. A card with none stays, as busy, so a shortfall counts it."""
    cards = tuple(
        dataclasses.replace(each, capacity=capacities.get((node.name, each.id), each.capacity)) for each in node.cards
    )
    ours = sum((node.name, each.id) in reserved for each in cards)
    gone = sum(capacities.get((node.name, each.id)) == 0 for each in cards)
    host = dataclasses.replace(node.host, capacity=capacities.get((node.name, "cpu"), node.host.capacity))
    return dataclasses.replace(node, host=host, cards=cards, busy=max(0, node.busy - ours) + gone)
