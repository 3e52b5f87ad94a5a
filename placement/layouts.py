"""Laying ranks out on devices. A layout knows nothing of the model."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from polystage.placement.fleet import Fleet, Node
from polystage.platforms.cards import Card, Device


class Seat(NamedTuple):
    node: Node
    device: Device


class Degrees(NamedTuple):
    tensor: int = 1
    pipeline: int = 1
    data: int = 1

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline * self.data


@dataclass(frozen=True)
class Layout:
    card: Card
    degrees: Degrees
    seats: list[Seat]  # by replica, then part of the pipeline, then tensor rank
    splits_island: bool = False

    @property
    def crosses_nodes(self) -> bool:
        """Whether some tensor-parallel group does."""
        size = self.degrees.tensor
        return any(seat.node is not self.seats[at - at % size].node for at, seat in enumerate(self.seats))

    def sharing(self) -> Counter[str]:
        """The number of ranks on each node."""
        return Counter(seat.node.name for seat in self.seats)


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
        size, free, splits_island = degrees.tensor, list(self.seats), False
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
                self.seats, key=lambda seat: (used[seat.node.name] / seat.node.cores, idle(seat) < degrees.tensor)
            )
            stays = rank % degrees.tensor and (idle(seats[-1]) > 0 or idle(emptiest) <= 0)
            seats.append(seats[-1] if stays else emptiest)
            used[seats[-1].node.name] += 1
        return seats


def pools(fleet: Fleet, device: str) -> Iterator[Pool]:
    """The choices for ``--device``, most memory first. The CPU is one only if asked for, or if all there is."""
    kinds: dict[str, list[Seat]] = {}
    for node in fleet:
        # Ray does not say which cards it has given away, but they are the fullest.
        taken = sorted(node.cards, key=lambda each: each.capacity)[: node.busy]
        for each in node.cards:
            if device in ("auto", each.card.platform, each.card.name):
                kinds.setdefault(each.card.name, []).extend([] if each in taken else [Seat(node, each)])
    if device == "cpu" or (device == "auto" and not kinds):
        hosts = sorted(fleet, key=lambda node: (not node.local, -node.host.capacity))
        yield Pool(fleet[0].host.card, [Seat(node, node.host) for node in hosts])
    cards = {each.card.name: each.card for node in fleet for each in node.cards}
    for name, seats in sorted(kinds.items(), key=lambda kind: -sum(seat.device.capacity for seat in kind[1])):
        # A card that other work has partly filled would hold back every rank beside it, so it is the last resort.
        most = max((seat.device.capacity for seat in seats), default=0)
        roomy = [seat for seat in seats if seat.device.capacity >= 0.9 * most]
        if len(roomy) < len(seats):
            yield Pool(cards[name], roomy)
        yield Pool(cards[name], seats)
