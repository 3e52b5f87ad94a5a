"""Getting from Ray the cards that a plan names."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from polystage.actors.ray_env import nodes
from polystage.placement.plan import Cards, RankPlan
from polystage.platforms.errors import PolystageError

TIMEOUT = 30.0
_SETTLE = 2.0  # Ray grants a free card well within this
# The plan divides a node's cores among its ranks, which may outnumber them; Ray only needs to know they are there.
_CPU = 0.01
_SHARE = 0.05  # a rank of each stage, their spares, and their predecessors while Ray reaps them
_IDENTIFYING = 120.0


def given_card(resource: str) -> str:
    """The id of the card that Ray gave this process."""
    return str(ray.get_runtime_context().get_accelerator_ids()[resource][0])


class Bundle(NamedTuple):
    """A bundle of a placement group, and the card that it holds."""

    placement: PlacementGroup
    number: int
    card: str


def in_bundle(placement: PlacementGroup, bundle: int, resource: str | None) -> dict[str, Any]:
    """Ray's options for a task or actor that runs in a bundle. It takes a share, leaving room for others."""
    options: dict[str, Any] = {
        "num_cpus": _CPU * _SHARE,
        "scheduling_strategy": PlacementGroupSchedulingStrategy(placement, bundle),
    }
    if resource:
        options |= {"num_gpus": _SHARE} if resource == "GPU" else {"resources": {resource: _SHARE}}
    return options


async def reserve(
    name: str, stage: str, ranks: list[RankPlan], resource: str | None, held: Cards, barred: Cards
) -> list[Bundle]:
    """A bundle for each rank, on its node, all in one detached placement group of this ``name``.

    ``held`` is the cards we already have. None that is ``barred`` stands in for one that other work has.
    """
    async with contextlib.AsyncExitStack() as stack:
        for node in dict.fromkeys(rank.node for rank in ranks):
            here = [rank for rank in ranks if rank.node == node]
            await stack.enter_async_context(_steered(here, resource, held, barred))
        placement = _request(ranks, resource, name=name, lifetime="detached")
        try:
            try:
                await asyncio.wait_for(placement.ready(), TIMEOUT)
            except asyncio.TimeoutError:
                raise PolystageError(_shortfall(stage, ranks, resource)) from None
            cards = await _cards([(placement, bundle) for bundle in range(len(ranks))], resource)
        except BaseException:
            remove_placement_group(placement)
            raise
    # Ray pairs bundles with cards in any order. Neighbouring ranks must get neighbouring cards, as planned.
    bundles = [Bundle(placement, bundle, card) for bundle, card in enumerate(cards)]
    bundles.sort(key=lambda each: (len(each.card), each.card), reverse=True)
    by_node = {rank.node: [each for each in bundles if ranks[each.number].node == rank.node] for rank in ranks}
    return [by_node[rank.node].pop() for rank in ranks]


async def _cards(bundles: list[tuple[PlacementGroup, int]], resource: str | None) -> list[str]:
    """Only a process in a bundle can see which card that has."""
    if resource is None:
        return ["0"] * len(bundles)
    asked = (_identify.options(**in_bundle(*each, resource)).remote(resource) for each in bundles)
    return await asyncio.wait_for(asyncio.gather(*asked), _IDENTIFYING)


def _request(ranks: list[RankPlan], resource: str | None, **options: Any) -> PlacementGroup:
    bundle = {"CPU": _CPU} | ({resource: 1.0} if resource else {})
    return placement_group([bundle] * len(ranks), bundle_label_selector=[rank.selector for rank in ranks], **options)


_identify = ray.remote(max_calls=1)(given_card)


@contextlib.asynccontextmanager
async def _steered(ranks: list[RankPlan], resource: str | None, ours: Cards, barred: Cards) -> AsyncIterator[None]:
    """While this lasts, Ray has only the wanted cards of their node left to give.

    Ray cannot be asked for a card by id, and gives the first that are free. Where the plan passes over one, say
    because another program has filled it, every free card is taken singly and the wanted ones are given back.
    """
    ids = [each.id for each in ranks[0].node_cards if (ranks[0].node, each.id) not in ours]
    wanted = {rank.device for rank in ranks}
    unfit = {card for node, card in barred if node == ranks[0].node and card in ids}
    if resource is None or (wanted == set(ids[: len(wanted)]) and not unfit):
        yield
        return
    held = [_request(ranks[:1], resource) for _ in ids]
    try:
        grants = [asyncio.ensure_future(each.ready()) for each in held]
        await asyncio.wait(grants, timeout=TIMEOUT, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait(grants, timeout=_SETTLE)
        for each, grant in zip(list(held), grants, strict=True):
            if grant.cancel():
                remove_placement_group(each)
                held.remove(each)
        cards = await _cards([(each, 0) for each in held], resource)
        # If Ray has given a wanted card to other work, the roomiest of the rest stands in.
        room = {each.id: each.capacity for each in ranks[0].node_cards if each.id not in unfit}
        order = sorted(zip(cards, held, strict=True), key=lambda pair: (pair[0] not in wanted, -room.get(pair[0], 0)))
        for each in [each for card, each in order if room.get(card)][: len(ranks)]:
            remove_placement_group(each)
            held.remove(each)
        yield
    finally:
        for each in held:
            remove_placement_group(each)


def _shortfall(stage: str, ranks: list[RankPlan], card: str | None) -> str:
    resource, alive, needs, parts = card or "CPU", nodes.alive(), Counter(rank.node for rank in ranks), []
    for name, rank in {rank.node: rank for rank in ranks}.items():
        matching = [node.available for node in alive if node.matches(rank.selector)]
        available = sum(each.get(resource, 0) for each in matching)
        no_cpu = card and sum(each.get("CPU", 0) for each in matching) < _CPU * needs[name]
        parts.append(
            f"{needs[name]} {resource} on {name}, which has {available:g} available{' and no CPU' * bool(no_cpu)}"
        )
    return f"Stage {stage} needs {'; '.join(parts)}. Stop the other work there, or add a node."
