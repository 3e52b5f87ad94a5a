"""Placing all of a model's stages on one fleet: the main one where it runs best, and the small ones around it."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from polystage.models.model import Model
from polystage.models.stage import BatchStage, TokenStage
from polystage.placement.batch_sizing import size_batch
from polystage.placement.chunk_sizing import choose_split
from polystage.placement.fleet import Fleet
from polystage.placement.layouts import Choice, Seat, pools
from polystage.placement.options import Options
from polystage.placement.plan import RankPlan, StagePlan
from polystage.placement.refusals import impossible, shortfall
from polystage.placement.search import choose
from polystage.platforms.cards import Device


@dataclass
class Arrangement:
    stages: dict[str, StagePlan] = field(default_factory=dict)
    choice: Choice | None = None  # the main stage's
    problems: list[str] = field(default_factory=list)


class _Way(NamedTuple):
    """What the small stages give up to make room."""

    on_host: frozenset[str]
    tile: int
    apart: bool  # they go beside different ranks of the main stage, rather than all beside its last


def arrange(model: Model, fleet: Fleet, wanted: dict[str, Options]) -> Arrangement:
    """For the stages in ``wanted``, each with its own options. With problems, it shows the nearest miss."""
    if problems := [each for name in wanted for each in impossible(model.stages[name], fleet, wanted[name])]:
        return Arrangement(problems=problems)
    small = [stage for name in wanted if isinstance(stage := model.stages[name], BatchStage)]
    small.sort(key=lambda stage: not wanted[stage.name].pin.places)
    main = wanted.get(model.main.name)
    alone = _choose(model, fleet, main) if main and small else None
    movable = [each for each in small if wanted[each.name].device == "auto" and not wanted[each.name].pin.places]
    ways = _ways(small, movable if any(node.cards for node in fleet) else [], alone)
    attempts = (_attempt(model, small, fleet, wanted, alone, way) for way in ways)
    first = next(attempts)
    return next((each for each in attempts if not each.problems), first) if first.problems else first


def _choose(model: Model, fleet: Fleet, options: Options) -> Choice | None:
    stage = model.main
    return choose(stage, fleet, options) if isinstance(stage, TokenStage) else choose_split(stage, fleet, options)


def _ways(small: list[BatchStage], movable: list[BatchStage], main: Choice | None) -> Iterator[_Way]:
    """Cheapest first. Tiles change a picture slightly, but a stage with much to do is far slower on the CPU."""
    bulky = frozenset(each.name for each in movable if each.bulky)
    busy = [each.name for each in movable if not each.bulky]
    tiles = [0, *sorted({tile for each in small for tile in each.tiles}, reverse=True)]
    spreads = (False, True) if main and len(main.layout.seats) > 1 < len(small) else (False,)
    for count, tile in itertools.product(range(len(busy) + 1), tiles):
        for moved, apart in itertools.product(dict.fromkeys((frozenset[str](), bulky)), spreads):
            yield _Way(moved | frozenset(busy[:count]), tile, apart)


def _attempt(
    model: Model, small: list[BatchStage], fleet: Fleet, wanted: dict[str, Options], alone: Choice | None, way: _Way
) -> Arrangement:
    """The small stages go beside where the main one would be ``alone``, and it is then fitted into what is left."""
    made, left = Arrangement(), fleet
    for stage in small:
        options = wanted[stage.name]
        if stage.name in way.on_host:
            options = dataclasses.replace(options, device="cpu")
        plans = [size_batch(stage, seats, options, way.tile) for seats in _choices(left, options, alone, way.apart)]
        if not plans:
            return Arrangement(problems=[f"No device is left for stage {stage.name}."])
        made.stages[stage.name] = plan = next((each for each in plans if each.fits), plans[0])
        left = occupied(left, plan.ranks)
    if (main := wanted.get(model.main.name)) and (choice := _choose(model, left, main)):
        made.choice, made.stages[model.main.name] = choice, choice.plan
    made.stages = {name: made.stages[name] for name in wanted if name in made.stages}
    count_neighbours(list(made.stages.values()))
    short = [each for each in made.stages.values() if not each.fits and each.name != model.main.name]
    if made.choice and not made.choice.fits:
        short = [made.stages[model.main.name]]
    made.problems = [shortfall(each) for each in short]
    return made


def _choices(fleet: Fleet, options: Options, main: Choice | None, apart: bool) -> Iterator[list[Seat]]:
    """Sets of seats for a small stage's replicas, best first: idle cards, then the last of each main replica's."""
    busy = [seat.place for seat in main.layout.seats] if main else []
    replicas = main.layout.degrees.data if main else 1
    size = max(1, len(busy) // replicas)
    found = list(pools(fleet, options))
    named = sum(map(len, options.pin.places.values()))
    asked = options.data_parallel_size or named

    def order(seat: Seat) -> tuple[bool, int, int]:
        shared = seat.place in busy
        last = -(busy.index(seat.place) % size) if shared and not apart else 0
        return shared, last, seat.device.taken - seat.device.capacity

    for pool in sorted(found, key=lambda pool: all(seat.place in busy for seat in pool.seats)):
        seats = sorted(pool.seats, key=order)
        if pool.card.host:
            near = sorted(pool.seats, key=lambda seat: seat.place not in busy)
            yield [near[number % len(near)] for number in range(asked or 1)]
        elif len(seats) >= (asked or 1):
            idle = sum(seat.place not in busy for seat in seats)
            yield seats[: asked or min(replicas, idle or len(seats))]


def occupied(fleet: Fleet, ranks: Iterable[RankPlan]) -> Fleet:
    """The fleet with these ranks' memory spoken for."""
    taken: Counter[tuple[str, str]] = Counter()
    for rank in ranks:
        taken[rank.place] += rank.claim
    return spoken_for(fleet, taken)


def spoken_for(fleet: Fleet, taken: Counter[tuple[str, str]], barring: bool = False) -> Fleet:
    """With ``barring``, a device that has nothing left is not even tried."""

    def less(node: str, device: Device) -> Device:
        more = taken[node, "cpu" if device.card.host else device.id]
        barred = device.barred or (barring and more >= device.capacity)
        return dataclasses.replace(device, taken=device.taken + more, barred=barred)

    return [
        dataclasses.replace(node, host=less(node.name, node.host), cards=tuple(less(node.name, c) for c in node.cards))
        for node in fleet
    ]


def count_neighbours(stages: list[StagePlan], afresh: bool = False) -> None:
    """A stage was sized knowing only of those placed before it. Tell each of all the others on its devices.

    Unless this is done ``afresh``, there may be more that are not among ``stages``.
    """
    claims = [(stage, rank) for stage in stages for rank in stage.ranks]
    for stage, rank in claims:
        here = [(other, each.claim) for other, each in claims if each.place == rank.place]
        rank.shares_with = list(dict.fromkeys(other.called_by(stage) for other, _ in here if other is not stage))
        theirs = sum(claim for other, claim in here if other is not stage) // sum(other is stage for other, _ in here)
        rank.beside = theirs if afresh else max(rank.beside, theirs)
