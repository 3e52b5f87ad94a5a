"""Planning several models on one fleet. Each gets a share of its own, and is then planned alone in that."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from polystage.models.model import Model
from polystage.placement.fleet import Fleet
from polystage.placement.options import Options
from polystage.placement.plan import Place, Plan, StagePlan
from polystage.placement.planner import make_plan, share_cores
from polystage.placement.stage_placement import note_colocated_stages, place_stages, stage_options, with_memory_taken
from polystage.platforms.cards import Card

_FAIR_CONTEXT = 8192  # what a model is sure of before the rest of a device is divided, unless it asks for more


class PlanRequest(NamedTuple):
    name: str
    model: Model
    options: Options


class _Share(NamedTuple):
    needs: Counter[Place]  # the least that it can run in
    group: int = 0  # the cards in one more replica, if it may have more
    kind: str = ""


def plan_together(requests: list[PlanRequest], fleet: Fleet, fleet_flag: tuple[str, str] | None = None) -> list[Plan]:
    alone = [make_plan(name, model, fleet, options, fleet_flag) for name, model, options in requests]
    if len(requests) == 1 or not all(plan.fits for plan in alone):
        return alone
    parts: dict[int, _Share] = {}
    for at in sorted(range(len(requests)), key=lambda at: _placement_priority(alone[at]), reverse=True):
        taken = sum((part.needs for part in parts.values()), Counter[Place]())
        if not (part := _smallest_share(requests[at], fleet, taken)):
            return [_crowded_out(requests[at], fleet, taken, [alone[each].model for each in parts])]
        parts[at] = part
    _assign_idle_cards(fleet, list(parts.values()))
    plans = []
    for at, (name, model, options) in enumerate(requests):
        plans.append(make_plan(name, model, _fleet_for(fleet, parts[at], list(parts.values())), options, cores=False))
    stages = [stage for plan in plans for stage in plan.stages]
    note_colocated_stages(stages, afresh=True)
    plans[0].notes += share_cores(stages)
    return plans


def _placement_priority(plan: Plan) -> tuple[bool, int]:
    """Models with pinned cards are placed first, and then the largest."""
    pinned = any(pin.places for pin in plan.options.pins.values())
    return pinned, sum(rank.weights for stage in plan.stages for rank in stage.replica(0).ranks)


def _capacities(fleet: Fleet) -> dict[Place, int]:
    """What is left of the hosts, and of the cards that Ray has not given to other work."""
    hosts = {(node.name, "cpu"): node.host.capacity - node.host.taken for node in fleet}
    return hosts | {(node.name, each.id): each.capacity - each.taken for node in fleet for each in node.free_cards}


def _smallest_share(request: PlanRequest, fleet: Fleet, taken: Counter[Place]) -> _Share | None:
    """On as few cards as will do, and the emptiest."""
    options, room = request.options, _capacities(fleet)
    wanted, main = stage_options(request.model, options), request.model.main.name
    suited = {(node.name, each.id) for node in fleet for each in node.free_cards if _suits(each.card, wanted)}
    cards = sorted((each for each in room if each in suited), key=lambda each: (taken[each] - room[each]) >> 30)
    pinned = any(pin.places for pin in options.pins.values())
    for count in [len(cards)] if pinned else _counts(len(cards)):
        barred = Counter({each: room[each] for each in room.keys() - cards[:count] if each[1] != "cpu"})
        made = place_stages(request.model, with_memory_taken(fleet, taken | barred, barring=True), wanted)
        if made.problems:
            continue
        stage = made.stages[main]
        context = wanted[main].max_model_len or _FAIR_CONTEXT
        if stage.limits.max_model_len < min(context, getattr(request.model.main, "context", 0)) and count < len(cards):
            continue
        needs = sum((_needs(each, context) for each in made.stages.values()), Counter[Place]())
        grows = not wanted[main].sizes_given and not pinned and not stage.ranks[0].card.host
        return _Share(needs, len(stage.replica(0).ranks) * grows, stage.ranks[0].card.name)
    return None


def _suits(card: Card, wanted: dict[str, Options]) -> bool:
    return any(card.answers_to(each.device) for each in wanted.values())


def _counts(most: int) -> Iterator[int]:
    count = min(1, most)
    while count < most:
        yield count
        count += 1 + count // 8 * 7
    yield most


def _needs(stage: StagePlan, context: int) -> Counter[Place]:
    needs: Counter[Place] = Counter()
    tokens = min(context, stage.limits.max_model_len) + stage.limits.block_size
    for rank in stage.ranks:
        spare = max(0, rank.paged * (stage.cache_tokens - tokens) // max(1, stage.cache_tokens))
        needs[rank.place] += dataclasses.replace(rank, cache=rank.cache - spare).claim
    return needs


def _assign_idle_cards(fleet: Fleet, parts: list[_Share]) -> None:
    """In turn, a replica's worth at a time."""
    idle = [(node.name, each) for node in fleet for each in node.free_cards]
    idle = [(node, each) for node, each in idle if not any((node, each.id) in part.needs for part in parts)]
    while takers := [part for part in parts if 0 < part.group <= sum(each.card.name == part.kind for _, each in idle)]:
        part = min(takers, key=lambda each: len(each.needs) / each.group)
        for node, each in [slot for slot in idle if slot[1].card.name == part.kind][: part.group]:
            part.needs[node, each.id] = 1
            idle.remove((node, each))


def _fleet_for(fleet: Fleet, mine: _Share, parts: list[_Share]) -> Fleet:
    """The fleet as one model may see it. What nobody needs of a device is divided evenly among those that are on it."""
    taken: Counter[Place] = Counter()
    for place, capacity in _capacities(fleet).items():
        here = [part.needs[place] for part in parts if place in part.needs]
        own = mine.needs[place] + (capacity - sum(here)) // len(here) if place in mine.needs else 0
        taken[place] = capacity - own
    return with_memory_taken(fleet, taken, barring=True)


def _crowded_out(request: PlanRequest, fleet: Fleet, taken: Counter[Place], others: list[str]) -> Plan:
    plan = make_plan(request.name, request.model, with_memory_taken(fleet, taken), request.options)
    plan.problems.insert(0, f"{plan.model} fits alone, but not beside {' and '.join(others)}.")
    return plan
