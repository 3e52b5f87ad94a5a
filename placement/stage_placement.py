"""Placing a model's stages on a fleet. Encoders and codecs go first, and the main stage gets the memory left."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from polystage.models.model import Model
from polystage.models.stage import BatchStage, TokenStage
from polystage.placement.batch_sizing import size_batch
from polystage.placement.diffusion_sizing import choose_diffusion_split
from polystage.placement.feasibility import config_problems, describe_shortfall
from polystage.placement.fleet import Fleet
from polystage.placement.options import Options
from polystage.placement.parallel_search import choose_token_split
from polystage.placement.plan import PREFILL, RankPlan, StagePlan
from polystage.placement.prefill_placement import choose_prefill_split, decode_shares, mismatches, prefill_shares
from polystage.placement.rank_layout import DeviceSlot, MainStageChoice, pools
from polystage.platforms.cards import Device


@dataclass
class Placement:
    stages: dict[str, StagePlan] = field(default_factory=dict)
    choice: MainStageChoice | None = None  # the main stage's
    problems: list[str] = field(default_factory=list)


class _Fallback(NamedTuple):
    """What the encoders and codecs give up to make room."""

    on_host: frozenset[str]
    tile: int
    apart: bool  # they go beside different ranks of the main stage, rather than all beside its last


def stage_options(model: Model, options: Options) -> dict[str, Options]:
    """For each stage that is to be planned, in the order that a request goes through them."""
    found = {}
    for name, stage in model.stages.items():
        if stage is model.main and PREFILL in options.pins:
            found[PREFILL] = options.for_stage(PREFILL, main=False, bulky=True)
        found[name] = options.for_stage(name, stage is model.main, stage.bulky)
    return found


def place_stages(model: Model, fleet: Fleet, wanted: dict[str, Options]) -> Placement:
    """For the stages in ``wanted``, each with its own options. With problems, it shows the nearest miss."""
    if PREFILL in wanted:
        return _place_both_roles(model, fleet, wanted)
    if problems := [each for name in wanted for each in config_problems(model.stages[name], fleet, wanted[name])]:
        return Placement(problems=problems)
    small = [stage for name in wanted if isinstance(stage := model.stages[name], BatchStage)]
    small.sort(key=lambda stage: not wanted[stage.name].pin.places)
    main = wanted.get(model.main.name)
    alone = _choose(model, fleet, main) if main and small else None
    movable = [each for each in small if wanted[each.name].device == "auto" and not wanted[each.name].pin.places]
    fallbacks = _fallbacks(small, movable if any(node.cards for node in fleet) else [], alone)
    return _first_that_fits(_attempt(model, small, fleet, wanted, alone, fallback) for fallback in fallbacks)


def _first_that_fits(attempts: Iterator[Placement]) -> Placement:
    first = next(attempts)
    return next((each for each in attempts if not each.problems), first) if first.problems else first


def _place_both_roles(model: Model, fleet: Fleet, wanted: dict[str, Options]) -> Placement:
    """Prefill takes its share of the fleet, and the other stages are placed in the rest. Both get one context."""
    stage, main = model.language, model.main.name
    if main not in wanted:
        return _place_prefill(stage, fleet, wanted[PREFILL], single=False)
    problems = config_problems(stage, fleet, wanted[PREFILL], PREFILL) + config_problems(stage, fleet, wanted[main])
    if problems:
        return Placement(problems=list(dict.fromkeys(problems)))
    made = _first_that_fits(_role_attempts(model, fleet, wanted))
    if made.problems:
        return made
    if len(contexts := {made.stages[name].limits.max_model_len for name in (PREFILL, main)}) > 1:
        shorter = {name: dataclasses.replace(wanted[name], max_model_len=min(contexts)) for name in (PREFILL, main)}
        made = _first_that_fits(_role_attempts(model, fleet, wanted | shorter))
        made.choice = made.choice and made.choice._replace(options=wanted[main])  # for the note that says why
    made.problems = made.problems or mismatches(made.stages[PREFILL], made.stages[main])
    return made


def _role_attempts(model: Model, fleet: Fleet, wanted: dict[str, Options]) -> Iterator[Placement]:
    stage, main = model.language, model.main.name
    others = {name: own for name, own in wanted.items() if name != PREFILL}
    for share, single in prefill_shares(stage, fleet, wanted[PREFILL], wanted[main]):
        first = _place_prefill(stage, share, wanted[PREFILL], single)
        if first.problems:
            yield first
            continue
        prefill = first.stages[PREFILL]
        for left in decode_shares(with_ranks_placed(fleet, prefill.ranks), prefill, wanted[main]):
            made = place_stages(model, left, others)
            if made.choice:
                made.choice.plan.role = "decode"
            elif made.problems:
                made.problems.append(f"Stage {PREFILL} has {len(prefill.ranks)} x {prefill.ranks[0].card.name}.")
            stages = made.stages | first.stages
            made.stages = {name: stages[name] for name in wanted if name in stages}
            note_colocated_stages(list(made.stages.values()))
            yield made


def _place_prefill(stage: TokenStage, fleet: Fleet, options: Options, single: bool) -> Placement:
    problems = config_problems(stage, fleet, options, PREFILL)
    if problems or not (choice := choose_prefill_split(stage, fleet, options, single)):
        return Placement(problems=problems or [f"No device is left for stage {PREFILL}."])
    remedy = "The parallel and batching flags do not apply to it: give it more cards or smaller steps in the file."
    return Placement({PREFILL: choice.plan}, problems=[] if choice.fits else [describe_shortfall(choice.plan), remedy])


def _choose(model: Model, fleet: Fleet, options: Options) -> MainStageChoice | None:
    stage = model.main
    return (
        choose_token_split(stage, fleet, options)
        if isinstance(stage, TokenStage)
        else choose_diffusion_split(stage, fleet, options)
    )


def _fallbacks(small: list[BatchStage], movable: list[BatchStage], main: MainStageChoice | None) -> Iterator[_Fallback]:
    """Cheapest first. Tiling changes an image slightly, but a compute-heavy stage is far slower on the CPU."""
    bulky = frozenset(each.name for each in movable if each.bulky)
    busy = [each.name for each in movable if not each.bulky]
    tiles = [0, *sorted({tile for each in small for tile in each.tiles}, reverse=True)]
    spreads = (False, True) if main and len(main.layout.slots) > 1 < len(small) else (False,)
    for count, tile in itertools.product(range(len(busy) + 1), tiles):
        for moved, apart in itertools.product(dict.fromkeys((frozenset[str](), bulky)), spreads):
            yield _Fallback(moved | frozenset(busy[:count]), tile, apart)


def _attempt(
    model: Model,
    small: list[BatchStage],
    fleet: Fleet,
    wanted: dict[str, Options],
    alone: MainStageChoice | None,
    fallback: _Fallback,
) -> Placement:
    """The small stages go beside where the main one would be ``alone``, and it is then fitted into what is left."""
    made, left = Placement(), fleet
    for stage in small:
        options = wanted[stage.name]
        if stage.name in fallback.on_host:
            options = dataclasses.replace(options, device="cpu")
        plans = [
            size_batch(stage, slots, options, fallback.tile)
            for slots in _slot_sets(left, options, alone, fallback.apart)
        ]
        if not plans:
            return Placement(problems=[f"No device is left for stage {stage.name}."])
        made.stages[stage.name] = plan = next((each for each in plans if each.fits), plans[0])
        left = with_ranks_placed(left, plan.ranks)
    if (main := wanted.get(model.main.name)) and (choice := _choose(model, left, main)):
        made.choice, made.stages[model.main.name] = choice, choice.plan
    made.stages = {name: made.stages[name] for name in wanted if name in made.stages}
    note_colocated_stages(list(made.stages.values()))
    short = [each for each in made.stages.values() if not each.fits and each.name != model.main.name]
    if made.choice and not made.choice.fits:
        short = [made.stages[model.main.name]]
    made.problems = [describe_shortfall(each) for each in short]
    return made


def _slot_sets(fleet: Fleet, options: Options, main: MainStageChoice | None, apart: bool) -> Iterator[list[DeviceSlot]]:
    """Sets of slots for a small stage's replicas, best first: idle cards, then the last of each main replica's."""
    busy = [slot.place for slot in main.layout.slots] if main else []
    replicas = main.layout.replicas if main else 1
    size = max(1, len(busy) // replicas)
    found = list(pools(fleet, options))
    named = sum(map(len, options.pin.places.values()))
    asked = options.parallel()[1] if options.data_parallel_size or options.replicas else named

    def order(slot: DeviceSlot) -> tuple[bool, int, int]:
        shared = slot.place in busy
        last = -(busy.index(slot.place) % size) if shared and not apart else 0
        return shared, last, slot.device.taken - slot.device.capacity

    for pool in sorted(found, key=lambda pool: all(slot.place in busy for slot in pool.slots)):
        slots = sorted(pool.slots, key=order)
        if pool.card.host:
            near = sorted(pool.slots, key=lambda slot: slot.place not in busy)
            yield [near[number % len(near)] for number in range(asked or 1)]
        elif len(slots) >= (asked or 1):
            idle = sum(slot.place not in busy for slot in slots)
            yield slots[: asked or min(replicas, idle or len(slots))]


def with_ranks_placed(fleet: Fleet, ranks: Iterable[RankPlan]) -> Fleet:
    """The fleet with these ranks' memory taken."""
    taken: Counter[tuple[str, str]] = Counter()
    for rank in ranks:
        taken[rank.place] += rank.claim
    return with_memory_taken(fleet, taken)


def with_memory_taken(fleet: Fleet, taken: Counter[tuple[str, str]], barring: bool = False) -> Fleet:
    """With ``barring``, a device that has nothing left is not even tried."""

    def less(node: str, device: Device) -> Device:
        more = taken[node, "cpu" if device.card.host else device.id]
        barred = device.barred or (barring and device.taken + more >= device.capacity)
        return dataclasses.replace(device, taken=device.taken + more, barred=barred)

    return [
        dataclasses.replace(node, host=less(node.name, node.host), cards=tuple(less(node.name, c) for c in node.cards))
        for node in fleet
    ]


def note_colocated_stages(stages: list[StagePlan], afresh: bool = False) -> None:
    """A stage was sized knowing only of those placed before it. Tell each of all the others on its devices.

    Unless this is done ``afresh``, there may be more that are not among ``stages``.
    """
    claims = [(stage, rank) for stage in stages for rank in stage.ranks]
    for stage, rank in claims:
        here = [(other, each.claim) for other, each in claims if each.place == rank.place]
        rank.shares_with = list(dict.fromkeys(other.called_by(stage) for other, _ in here if other is not stage))
        theirs = sum(claim for other, claim in here if other is not stage) // sum(other is stage for other, _ in here)
        rank.beside = theirs if afresh else max(rank.beside, theirs)
