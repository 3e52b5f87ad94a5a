"""The state of a simulated node: its cards, which of them this process sees, and what each holds."""

import dataclasses
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from polystage.platforms import catalogue
from polystage.platforms.accelerator import Accelerator, split_mask
from polystage.platforms.cards import Device
from polystage.platforms.memory_tracker import MemoryTracker
from polystage.platforms.simulator.rules import RULES


class SimulatedCard:
    """One card. Its tracker knows this process's tensors only."""

    def __init__(self, device: Device) -> None:
        card = device.card
        self.id, self.card, self.capacity = device.id, card, device.capacity
        self.tracker = MemoryTracker()
        self.missing = RULES[card.platform].missing(card)
        entry = catalogue.entries(card.platform).get(card.name)
        self.model = entry.model if entry else card.name.removeprefix(f"{card.platform}-")
        self.capability = entry.capability if entry else "8.0" if "bfloat16" in card.dtypes else "7.5"

    @property
    def free(self) -> int:
        return self.capacity - self.tracker.live

    @property
    def total(self) -> int:
        return max(self.card.memory, self.capacity)


class SimulatedNode:
    def __init__(self, platform: Accelerator, devices: Sequence[Device]) -> None:
        self.platform = platform
        self.rules = RULES[platform.name]
        # Torch's CPU build cannot make a tensor that calls itself cuda, so such cards go by another name inside it.
        self.private_type = "simulated" if platform.device_type == "cuda" else platform.device_type
        self.host_reads = 0  # how often the host has had to wait for a card
        self.unpinned_copies = 0  # to a card, each of which waits for all that is queued there
        self.queued = self.reached = 0  # marks in the queue of work: the last, and the last that the host knows is done
        self._in_flight: deque[tuple[int, Callable[[], None]]] = deque()
        self.fused_calls: Counter[str] = Counter()  # how often the host has launched each of the vendor's operators
        self.recorder: Callable[..., Any] | None = None  # that of the graph being captured
        if all(device.id.isdigit() for device in devices):
            # Ids such as 4-7 mean that the node has other cards, which are somebody else's.
            given, taken = {int(device.id): device for device in devices}, dataclasses.replace(devices[0], capacity=0)
            devices = [given.get(n, dataclasses.replace(taken, id=str(n))) for n in range(max(given) + 1)]
        self.slots = [SimulatedCard(device) for device in devices]
        self._visible: list[SimulatedCard] | None = None
        self._thread = threading.local()
        self._waiting = threading.RLock()  # any thread may wait for an event

    def visible(self) -> list[SimulatedCard]:
        """As a driver does, this follows the mask until a card is first used, and never after."""
        if self._visible is not None:
            return self._visible
        ids = split_mask(self.platform.mask)
        if ids is None:
            return self.slots
        by_id, found = {slot.id: slot for slot in self.slots}, []
        for id_ in ids:
            if id_ not in by_id:
                break
            found.append(by_id[id_])
        if self.platform.name == "ascend" and found != [slot for slot in self.slots if slot in found]:
            return []
        return found

    def slot(self, index: int) -> SimulatedCard:
        visible = self.visible()
        if not 0 <= index < len(visible):
            raise RuntimeError(self.rules.bad_index.format(index=index))
        self._visible = visible
        return visible[index]

    def mark(self, arrive: Callable[[], None] | None = None) -> int:
        """The present end of the queue. ``arrive`` is called once the host has waited for it."""
        self.queued += 1
        if arrive:
            self._in_flight.append((self.queued, arrive))
        return self.queued

    def wait(self, mark: int | None = None) -> None:
        """The host needs a card to have reached a mark, or else to have finished."""
        if self.recorder:
            raise RuntimeError("Not allow to synchronize captured-stream, error code is 107027")
        with self._waiting:
            self.host_reads += 1
            reached = mark or self.queued
            while self._in_flight and self._in_flight[0][0] <= reached:
                self._in_flight.popleft()[1]()
            self.reached = max(self.reached, reached)

    def current(self) -> int:
        return getattr(self._thread, "index", 0)

    def bind(self, device: torch.device | str | int) -> None:
        index = self.index(device)
        self.slot(index)
        self._thread.index = index

    def index(self, device: torch.device | str | int | None) -> int:
        """The card that a caller means."""
        index = torch.device(device).index if isinstance(device, str | torch.device) else device
        return self.current() if index is None else index

    def public(self, index: int) -> torch.device:
        return torch.device(self.platform.device_type, index)
