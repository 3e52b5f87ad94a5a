"""Laying ranks out on devices. A layout knows nothing of the model."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from polystage.placement.fleet import Fleet, Node
from polystage.placement.options import Options
from polystage.placement.plan import RankPlan, StagePlan
from polystage.platforms.cards import Card, Device

_SPARE_CORE = 8  # a host with so many cores leaves one to Ray and HTTP


class Seat(NamedTuple):
    node: Node
    device: Device

    @property
    def place(self) -> tuple[str, str]:
        return self.node.name, "cpu" if self.device.card.host else self.device.id


class Degrees(NamedTuple):
    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    sequence: int = 1

    @property
    def width(self) -> int:
        """The ranks that wait for each other in every layer."""
        return self.tensor * self.sequence

    @property
    def ranks(self) -> int:
        return self.width * self.pipeline * self.data


@dataclass(frozen=True)
class Layout:
    card: Card
    degrees: Degrees
    seats: list[Seat]  # by replica, then part of the pipeline or of the sequence, then tensor rank
    splits_island: bool = False

    @property
    def crosses_nodes(self) -> bool:
        """Whether some group of ranks that wait for each other in every layer does."""
        size = self.degrees.width
        return any(seat.node is not self.seats[at - at % size].node for at, seat in enumerate(self.seats))


class Choice(NamedTuple):
    """How a model's main stage is to run."""

    plan: StagePlan  # the nearest miss, if nothing fits
    layout: Layout
    options: Options
    fits: bool


class Shares:
    """What each of a stage's ranks gets of its device and its node's cores."""

    def __init__(self, seats: list[Seat], options: Options) -> None:
        self._options, self._card = options, seats[0].device.card
        self._ranks = Counter(seat.node.name for seat in seats)
        self.crowded = self._card.host and any(seat.node.cores < _SPARE_CORE for seat in seats)

    def budget(self, seat: Seat) -> int:
        """The bytes that a rank's tensors may take."""
        capacity, card = self._part(seat, seat.device.capacity), seat.device.card
        allowed = int(
            (capacity if card.host else max(card.memory, capacity)) * (self._options.gpu_memory_utilization or 1)
        )
        taken = self._part(seat, seat.device.taken)
        # As a flag, that share is for all the stages on a device together.
        own = "gpu_memory_utilization" in self._options.pin.settings
        return min(capacity - card.reserve - taken, allowed if own else allowed - taken)

    def activations(self, rehearsed: int, load_overhead: int) -> int:
        # A host's allocator does not reuse memory perfectly, and may keep what the loader's threads freed.
        return 2 * rehearsed + load_overhead if self._card.host else rehearsed

    def rank(self, seat: Seat, weights: int, load_overhead: int, cache: int, activations: int) -> RankPlan:
        cores = seat.node.cores - (seat.node.cores >= _SPARE_CORE)
        return RankPlan(
            node=seat.node.name,
            device=seat.device.id,
            card=self._card,
            capacity=self._part(seat, seat.device.capacity),
            weights=weights,
            load_peak=weights + (load_overhead if self._card.host else 0),
            cache=cache,
            activations=activations,
            threads=self._options.threads_per_rank or max(1, cores // self._ranks[seat.node.name]),
            selector=seat.node.selector,
            node_cards=seat.node.cards,
            budget=self.budget(seat),
            beside=self._part(seat, seat.device.taken),
        )

    def _part(self, seat: Seat, size: int) -> int:
        return size // self._ranks[seat.node.name] if self._card.host else size


@dataclass(frozen=True)
class Pool:
    """Devices of one kind. Ranks that work together all come from one pool."""

    card: Card
    seats: list[Seat]

    def arrange(self, degrees: Degrees) -> Layout | None:
        """None if there are too few cards."""
        if self.card.host:
            return Layout(self.card, degrees, self._share_hosts(degrees))
        if degrees.ranks > len(self.seats):
            return None
        # Tensor-parallel groups are cut from the closest sets of cards that can still supply one.
        size, free, splits_island = degrees.width, list(self.seats), False
        groups: list[list[Seat]] = []
        for reach in ("island", "node", "fleet"):
            for near in self._neighbourhoods(free, reach):
                while len(near) >= size and len(groups) * size < degrees.ranks:
                    group, near = near[:size], near[size:]
                    groups.append(group)
                    free = [seat for seat in free if seat not in group]
                    islands = Counter(map(self._island, group))
                    splits_island |= (
                        bool(self.card.island) and len(islands) > 1 and min(islands.values()) < self.card.island
                    )
        return Layout(self.card, degrees, [seat for group in groups for seat in group], splits_island)

    def _island(self, seat: Seat) -> tuple[str, int]:
        number = int(seat.device.id) if seat.device.id.isdigit() else 0
        return seat.node.name, number // self.card.island if self.card.island else 0

    def _neighbourhoods(self, seats: list[Seat], reach: str) -> list[list[Seat]]:
        found: dict[object, list[Seat]] = {}
        for seat in seats:
            found.setdefault({"island": self._island(seat), "node": seat.node.name}.get(reach), []).append(seat)
        return list(found.values())

    def _share_hosts(self, degrees: Degrees) -> list[Seat]:
        """Each tensor-parallel group goes to the emptiest node, and spills over only onto idle cores."""
        used: Counter[str] = Counter()
        seats: list[Seat] = []

        def idle(seat: Seat) -> int:
            return seat.node.cores - used[seat.node.name]

        for rank in range(degrees.ranks):
            emptiest = min(
                self.seats, key=lambda seat: (used[seat.node.name] / seat.node.cores, idle(seat) < degrees.width)
            )
            stays = rank % degrees.width and (idle(seats[-1]) > 0 or idle(emptiest) <= 0)
            seats.append(seats[-1] if stays else emptiest)
            used[seats[-1].node.name] += 1
        return seats


def pools(fleet: Fleet, options: Options) -> Iterator[Pool]:
    """The choices for ``--device``, most memory first. The CPU is one only if asked for, or if all there is."""
    kinds: dict[str, list[Seat]] = {}
    device, pin = options.device, options.pin
    for node in fleet:
        free = [each for each in node.free_cards if not each.barred]
        for each in node.cards:
            if each.card.answers_to(device) and pin.admits(node.name, each.id):
                kinds.setdefault(each.card.name, []).extend([Seat(node, each)] * (each in free))
    hosts = [node for node in fleet if pin.admits(node.name) and not node.host.barred]
    hosts.sort(key=lambda node: (not node.local, node.host.taken - node.host.capacity))
    if hosts and (device == "cpu" or (device == "auto" and not kinds)):
        yield Pool(fleet[0].host.card, [Seat(node, node.host) for node in hosts])
    cards = {each.card.name: each.card for node in fleet for each in node.cards}
    for name, seats in sorted(kinds.items(), key=lambda kind: -sum(seat.device.capacity for seat in kind[1])):
        # A card that other work has partly filled would hold back every rank beside it, so it is the last resort.
        most = max((seat.device.capacity for seat in seats), default=0)
        roomy = [seat for seat in seats if seat.device.capacity >= 0.9 * most]
        # Where the number of cards is settled, so is one that has another stage.
        roomy = [seat for seat in roomy if not (seat.device.taken and options.degrees)]
        if 0 < len(roomy) < len(seats) and not any(pin.places.values()):
            yield Pool(cards[name], roomy)
        yield Pool(cards[name], seats)
