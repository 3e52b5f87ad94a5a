"""The nodes and devices that a plan may use: found on this machine, or described by a shorthand or a file."""

import dataclasses
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from polystage.placement.yaml_file import Value, nearest
from polystage.platforms.accelerator import Accelerator
from polystage.platforms.cards import GIB, Card, Device
from polystage.platforms.cpu.platform import CPU, cores
from polystage.platforms.errors import PolystageError
from polystage.platforms.registry import catalogue, discover, get_platform, platforms

FORMAT = 1
NODE_LABEL = "polystage/node"
MOST_CARDS = 1024
# What a described node is taken to have, unless it says. Only ranks on the CPU depend on these.
_CORES, _MEMORY = 32, 256 * GIB


@dataclass(frozen=True)
class Node:
    name: str
    cores: int
    host: Device
    cards: tuple[Device, ...] = ()
    selector: dict[str, str] = field(default_factory=dict)  # Ray labels that pick it out
    local: bool = False  # it shares the launcher's files
    busy: int = 0  # cards that Ray has given to other work
    found: bool = False  # it was measured, not described
    mismatches: tuple[str, ...] = ()  # what is known to be wrong with its cards' software
    network: float | None = None  # bytes a second to other nodes, for all of its cards together, if a file says

    @property
    def free_cards(self) -> list[Device]:
        """Ray does not say which cards it has given away, but they are the fullest."""
        given = sorted(self.cards, key=lambda each: each.capacity)[: self.busy]
        return [each for each in self.cards if each not in given]


Fleet = list[Node]


def this_node() -> Node:
    (host,) = get_platform("cpu").discover()
    cards = tuple(discover())
    # A mask that names cards and yields none must not send a model to the CPU without a word.
    masked = [each for each in platforms() if isinstance(each, Accelerator) and each.masked_ids()]
    asked = [get_platform(cards[0].card.platform)] if cards else masked
    mismatches = [text for each in asked for text in each.mismatches()]
    return Node("local", cores(), host, cards, local=True, found=True, mismatches=tuple(mismatches))


def read_fleet(description: str) -> Fleet:
    """From a shorthand such as ``2xascend-910b+1xnvidia-t4``, or from a YAML file."""
    path = Path(description).expanduser()
    if path.is_file() or path.suffix in (".yaml", ".yml") or "/" in description:
        return _read_file(path)
    fleet: Fleet = []
    for part in description.split("+"):
        match = re.fullmatch(r"(?:([0-9]{1,9})\s*x\s*)?(\S+)", part.strip().lower())
        if not match or not 1 <= int(match[1] or 1) <= MOST_CARDS:
            raise PolystageError(f"{description!r} is not a fleet. Give a YAML file, or cards such as 2xascend-910b.")
        count, card = int(match[1] or 1), _card(match[2], PolystageError)
        per_node = 1 if card.host else card.per_node
        for first in range(0, count, per_node):
            ids = [] if card.host else [str(number) for number in range(min(per_node, count - first))]
            cards = tuple(Device(card, each, card.memory) for each in ids)
            fleet.append(Node(f"node-{len(fleet)}", _CORES, Device(CPU, "0", _MEMORY), cards))
    return fleet


def on_this_machine(fleet: Fleet) -> Fleet:
    """A described fleet as the simulator runs it: each node is a Ray node here, with a share of this host."""
    (host,) = get_platform("cpu").discover()
    return [
        dataclasses.replace(
            node,
            cores=max(1, cores() // len(fleet)),
            host=dataclasses.replace(host, capacity=min(node.host.capacity, host.capacity // len(fleet))),
            selector={NODE_LABEL: str(number)},
            local=True,
        )
        for number, node in enumerate(fleet)
    ]


def _card(name: str, refuse: Callable[[str], PolystageError]) -> Card:
    cards = catalogue() | {CPU.name: CPU}
    if name.lower() not in cards:
        raise refuse(f"The card {name} is not in the catalogue. {nearest(name, cards)}")
    return cards[name.lower()]


def _read_file(path: Path) -> Fleet:
    fleet: Fleet = []
    for item in Value.read(path).versioned(FORMAT, "nodes")[1].items():
        keys = item.mapping([], ["card", "cards", "card_memory", "name", "count", "cores", "memory", "network"])
        host = Device(CPU, "0", keys["memory"].size() if "memory" in keys else _MEMORY)
        node = Node("", keys["cores"].count() if "cores" in keys else _CORES, host, _read_cards(item, keys))
        node = dataclasses.replace(node, network=_read_rate(keys["network"])) if "network" in keys else node
        count = keys["count"].count() if "count" in keys else 1
        for number in range(count):
            name = keys["name"].text() + f"-{number}" * (count > 1) if "name" in keys else f"node-{len(fleet)}"
            if any(other.name == name for other in fleet):
                raise keys.get("name", item).refuse(f"two nodes are named {name}. Rename one.")
            fleet.append(dataclasses.replace(node, name=name))
    return fleet


def _read_rate(value: Value) -> float:
    """Bytes a second. The case of the B tells bytes from bits."""
    match = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]{1,6})?)\s*G([bB])(?:/s|ps)", value.text())
    if not match or not float(match[1]):
        raise value.refuse(
            f"{value.key} must be a rate with its unit, such as 200 Gb/s or 25 GB/s, not {value.text()}."
        )
    return float(match[1]) * 1e9 / (8 if match[2] == "b" else 1)


def _read_cards(item: Value, keys: dict[str, Value]) -> tuple[Device, ...]:
    card = _card(keys["card"].text(), keys["card"].refuse) if "card" in keys else CPU
    if card.host:
        if stray := keys.get("cards") or keys.get("card_memory"):
            raise stray.refuse(f"{stray.key} needs a card to go with it, such as card: ascend-910b.")
        return ()
    if "cards" not in keys:
        raise item.refuse("this node does not say how many cards it has. Add cards: 8, or a list of their ids.")
    given = keys["cards"]
    ids = given.ids() if given.is_list else range(given.count())
    memory = keys["card_memory"].size() if "card_memory" in keys else card.memory
    return tuple(Device(card, str(each), memory) for each in ids)
