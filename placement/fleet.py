"""The nodes and devices that a plan may use."""

from dataclasses import dataclass, field

from polystage.platforms.cards import Device
from polystage.platforms.cpu.platform import cores
from polystage.platforms.registry import get_platform


@dataclass(frozen=True)
class Node:
    name: str
    cores: int
    host: Device
    cards: tuple[Device, ...] = ()
    selector: dict[str, str] = field(default_factory=dict)  # Ray labels that pick it out
    local: bool = False  # it shares the launcher's files


Fleet = list[Node]


def this_node() -> Node:
    (host,) = get_platform("cpu").discover()
    return Node("local", cores(), host, local=True)
