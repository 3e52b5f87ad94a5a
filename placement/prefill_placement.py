"""Dividing a fleet between a model's prefill and decode replicas, and what the two must have in common."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator

from polystage.models.stage import TokenStage
from polystage.placement.fleet import Fleet
from polystage.placement.options import Options, parallel_flags
from polystage.placement.parallel_search import choose_token_split
from polystage.placement.plan import PREFILL, Place, StagePlan
from polystage.placement.rank_layout import MainStageChoice, pools
from polystage.platforms.cards import Device


def choose_prefill_split(stage: TokenStage, fleet: Fleet, options: Options, single: bool) -> MainStageChoice | None:
    """With ``single``, it gets one replica however many would fit."""
    prompts = dataclasses.replace(options.load, output_tokens=1)
    options = dataclasses.replace(options, load=prompts, enforce_eager=True)  # graphs are only of decode steps
    choice = choose_token_split(stage, fleet, options)
    if choice and single and choice.plan.replicas > 1:
        flags = parallel_flags(choice.plan.parallel, replicas=1)
        choice = choose_token_split(stage, fleet, dataclasses.replace(options, **flags))
    return choice and choice._replace(plan=dataclasses.replace(choice.plan, name=PREFILL, role="prefill"))


def prefill_shares(stage: TokenStage, fleet: Fleet, prefill: Options, decode: Options) -> Iterator[tuple[Fleet, bool]]:
    """Parts of the fleet that prefill might have, best first, each with whether it gets a single replica there."""
    own, other = _cards(fleet, prefill), _cards(fleet, decode)
    if _settled(decode) and not _names_cards(prefill) and own & other:
        if alone := choose_token_split(stage, fleet, decode):
            yield without(fleet, alone.plan.cards, prefill), False
    elif own - other and own & other:
        yield without(fleet, other, prefill), False
    if _settled(prefill) or other - own or not own & other:
        yield fleet, False
    yield _half(fleet, own & other, prefill), not (_settled(prefill) or prefill.min_replicas)


def decode_shares(fleet: Fleet, prefill: StagePlan, decode: Options) -> Iterator[Fleet]:
    """What prefill leaves. On CPUs, other nodes are tried before its own."""
    places = {rank.place for rank in prefill.ranks}
    hosts = {slot.place for pool in pools(fleet, decode) if pool.card.host for slot in pool.slots}
    if hosts & places and hosts - places:
        yield without(fleet, places, decode)
    yield without(fleet, prefill.cards, decode)


def mismatches(prefill: StagePlan, decode: StagePlan) -> list[str]:
    if prefill.dtype == decode.dtype:
        return []
    common = next(each for each in decode.ranks[0].card.dtypes if each in prefill.ranks[0].card.dtypes)
    return [
        f"Stage {PREFILL} computes in {prefill.dtype} and stage {decode.name} in {decode.dtype}, which may not hold "
        f"the other's KV cache. Give both the same dtype, such as {common}."
    ]


def prefill_notes(prefill: StagePlan, decode: StagePlan) -> Iterator[str]:
    yield (
        f"Stage {PREFILL} computes long prompts and sends their KV cache to stage {decode.name}, "
        f"which decodes. Each of its engines caches {prefill.cache_tokens:,} tokens."
    )
    if prefill.weight_format != decode.weight_format:
        yield (
            f"The two hold their weights in {prefill.weight_format} and {decode.weight_format}, "
            "so an answer may depend on which of them computed its prompt."
        )


def without(fleet: Fleet, places: Iterable[Place], options: Options) -> Fleet:
    """The fleet with these devices barred, but for any card that the ``options`` name."""
    barred = {each for each in places if not (_names_cards(options) and options.pin.admits(*each))}

    def marked(device: Device, place: Place) -> Device:
        return dataclasses.replace(device, barred=True) if place in barred else device

    return [
        dataclasses.replace(
            node,
            host=marked(node.host, (node.name, "cpu")),
            cards=tuple(marked(each, (node.name, each.id)) for each in node.cards),
        )
        for node in fleet
    ]


def _half(fleet: Fleet, shared: set[Place], options: Options) -> Fleet:
    """Half of each kind of the ``shared`` cards, and half of each host's memory."""
    kinds: defaultdict[str, list[Place]] = defaultdict(list)
    for node in fleet:
        for each in (each for each in node.cards if (node.name, each.id) in shared):
            kinds[each.card.name].append((node.name, each.id))
    barred = [place for places in kinds.values() for place in places[max(1, len(places) // 2) :]]

    def halved(host: Device) -> Device:
        return dataclasses.replace(host, taken=(host.capacity + host.taken) // 2)

    return [dataclasses.replace(node, host=halved(node.host)) for node in without(fleet, barred, options)]


def _cards(fleet: Fleet, options: Options) -> set[Place]:
    return {slot.place for pool in pools(fleet, options) if not pool.card.host for slot in pool.slots}


def _names_cards(options: Options) -> bool:
    return any(options.pin.places.values())


def _settled(options: Options) -> bool:
    """Whether the number of its cards has been given."""
    return options.sizes_given or _names_cards(options)
