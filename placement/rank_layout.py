"""Mapping ranks to devices for given parallel sizes. This knows nothing of the model."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from polystage.placement.fleet import Fleet, Node
from polystage.placement.options import Options
from polystage.placement.plan import RankPlan, StagePlan
from polystage.platforms.cards import Card, Device
from polystage.platforms.parallel_config import ParallelConfig

_SPARE_CORE = 8  # a host with so many cores leaves one to Ray and HTTP


class DeviceSlot(NamedTuple):
    node: Node
    device: Device

    @property
    def place(self) -> tuple[str, str]:
        return self.node.name, "cpu" if self.device.card.host else self.device.id


@dataclass(frozen=True)
class RankLayout:
    card: Card
    parallel: ParallelConfig
    replicas: int
    slots: list[DeviceSlot]  # by replica, then as ``parallel`` numbers them
    splits_island: bool = False

    @functools.cached_property
    def crosses_nodes(self) -> bool:
        """Whether some tensor-parallel or sequence-parallel group spans nodes."""
        size = _group_size(self.parallel)
        return any(slot.node is not self.slots[at - at % size].node for at, slot in enumerate(self.slots))


def _group_size(parallel: ParallelConfig) -> int:
    """The ranks that split each row's work, and so need the fastest links."""
    return parallel.layer_size // parallel.data


class MainStageChoice(NamedTuple):
    """How a model's main stage is to run."""

    plan: StagePlan  # the nearest miss, if nothing fits
    layout: RankLayout
    options: Options
    fits: bool


class RankBudgets:
    """What each of a stage's ranks gets of its device and its node's cores."""

    def __init__(self, slots: list[DeviceSlot], options: Options) -> None:
        self._options, self._card = options, slots[0].device.card
        self._ranks = Counter(slot.node.name for slot in slots)
        self.crowded = self._card.host and any(slot.node.cores < _SPARE_CORE for slot in slots)

    def budget(self, slot: DeviceSlot) -> int:
        """The bytes that a rank's tensors may take."""
        capacity, card = self._part(slot, slot.device.capacity), slot.device.card
        allowed = int(
            (capacity if card.host else max(card.memory, capacity)) * (self._options.gpu_memory_utilization or 1)
        )
        taken = self._part(slot, slot.device.taken)
        # As a flag, that share is for all the stages on a device together.
        own = "gpu_memory_utilization" in self._options.pin.settings
        return min(capacity - card.reserve - taken, allowed if own else allowed - taken)

    def activations(self, profiled: int, load_overhead: int) -> int:
        # A host's allocator does not reuse memory perfectly, and may keep what the loader's threads freed.
        return 2 * profiled + load_overhead if self._card.host else profiled

    def rank(self, slot: DeviceSlot, weights: int, load_overhead: int, cache: int, activations: int) -> RankPlan:
        cores = slot.node.cores - (slot.node.cores >= _SPARE_CORE)
        return RankPlan(
            node=slot.node.name,
            device=slot.device.id,
            card=self._card,
            capacity=self._part(slot, slot.device.capacity),
            weights=weights,
            load_peak=weights + (load_overhead if self._card.host else 0),
            cache=cache,
            activations=activations,
            threads=self._options.threads_per_rank or max(1, cores // self._ranks[slot.node.name]),
            selector=slot.node.selector,
            node_cards=slot.node.cards,
            budget=self.budget(slot),
            beside=self._part(slot, slot.device.taken),
        )

    def _part(self, slot: DeviceSlot, size: int) -> int:
        return size // self._ranks[slot.node.name] if self._card.host else size


@dataclass(frozen=True)
class DevicePool:
    """Devices of one kind. Ranks that work together all come from one pool."""

    card: Card
    slots: list[DeviceSlot]

    def layout(self, parallel: ParallelConfig, replicas: int) -> RankLayout | None:
        """None if there are too few cards."""
        ranks, size = parallel.world_size * replicas, _group_size(parallel)
        if self.card.host:
            return RankLayout(self.card, parallel, replicas, self._share_hosts(ranks, size))
        if ranks > len(self.slots):
            return None
        slots = self._in_order(size, parallel.data)[:ranks]
        straddles = (
            self._straddles(slots[at : at + n]) for n in {size, parallel.layer_size} for at in range(0, ranks, n)
        )
        return RankLayout(self.card, parallel, replicas, slots, bool(self.card.island) and any(straddles))

    def _in_order(self, size: int, data: int) -> list[DeviceSlot]:
        """As ranks take them, with so many in an attention group, and so many of those sharing experts."""
        if (size, data) not in self._orders:
            groups = self._runs([[slot] for slot in self.slots], size)
            if data > 1:
                # The fullest nodes come first, so that the groups that share experts span as few as they can.
                counts = Counter(group[0].node.name for group in groups)
                groups = self._runs(sorted(groups, key=lambda group: -counts[group[0].node.name]), data)
            self._orders[size, data] = [slot for group in groups for slot in group]
        return self._orders[size, data]

    @functools.cached_property
    def _orders(self) -> dict[tuple[int, int], list[DeviceSlot]]:
        return {}

    def _runs(self, parts: list[list[DeviceSlot]], count: int) -> list[list[DeviceSlot]]:
        """Join so many parts at a time, from the closest sets of cards that can still supply them."""
        runs: list[list[DeviceSlot]] = []
        for reach in (self._island, lambda slot: slot.node.name, lambda slot: None):
            near: dict[object, list[list[DeviceSlot]]] = {}
            for part in parts:
                near.setdefault(reach(part[0]), []).append(part)
            parts = []
            for each in near.values():
                whole = len(each) - len(each) % count
                runs += [[slot for part in each[at : at + count] for slot in part] for at in range(0, whole, count)]
                parts += each[whole:]
        return runs

    def _straddles(self, group: list[DeviceSlot]) -> bool:
        islands = Counter(map(self._island, group))
        return len(islands) > 1 and min(islands.values()) < self.card.island

    def _island(self, slot: DeviceSlot) -> tuple[str, int]:
        number = int(slot.device.id) if slot.device.id.isdigit() else 0
        return slot.node.name, number // self.card.island if self.card.island else 0

    def _share_hosts(self, ranks: int, size: int) -> list[DeviceSlot]:
        """Each tensor-parallel group goes to the emptiest node, and spills over only onto idle cores."""
        used: Counter[str] = Counter()
        slots: list[DeviceSlot] = []

        def idle(slot: DeviceSlot) -> int:
            return slot.node.cores - used[slot.node.name]

        for rank in range(ranks):
            emptiest = min(self.slots, key=lambda slot: (used[slot.node.name] / slot.node.cores, idle(slot) < size))
            stays = rank % size and (idle(slots[-1]) > 0 or idle(emptiest) <= 0)
            slots.append(slots[-1] if stays else emptiest)
            used[slots[-1].node.name] += 1
        return slots


def pools(fleet: Fleet, options: Options) -> Iterator[DevicePool]:
    """The choices for ``--device``, most memory first. The CPU is one only if asked for, or if all there is."""
    kinds: dict[str, list[DeviceSlot]] = {}
    device, pin = options.device, options.pin
    for node in fleet:
        free = [each for each in node.free_cards if not each.barred]
        for each in node.cards:
            if each.card.answers_to(device) and pin.admits(node.name, each.id):
                kinds.setdefault(each.card.name, []).extend([DeviceSlot(node, each)] * (each in free))
    hosts = [node for node in fleet if pin.admits(node.name) and not node.host.barred]
    hosts.sort(key=lambda node: (not node.local, node.host.taken - node.host.capacity))
    if hosts and (device == "cpu" or (device == "auto" and not kinds)):
        yield DevicePool(fleet[0].host.card, [DeviceSlot(node, node.host) for node in hosts])
    cards = {each.card.name: each.card for node in fleet for each in node.cards}
    for name, slots in sorted(kinds.items(), key=lambda kind: -sum(slot.device.capacity for slot in kind[1])):
        # A card that other work has partly filled would hold back every rank beside it, so it is the last resort.
        most = max((slot.device.capacity for slot in slots), default=0)
        roomy = [slot for slot in slots if slot.device.capacity >= 0.9 * most]
        # Where the number of cards is settled, so is one that has another stage.
        roomy = [slot for slot in roomy if not (slot.device.taken and options.sizes_given)]
        if 0 < len(roomy) < len(slots) and not any(pin.places.values()):
            yield DevicePool(cards[name], roomy)
        yield DevicePool(cards[name], slots)
