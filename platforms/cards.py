"""Descriptions of device types and devices. Code asks these about capabilities, never about the vendor."""

from dataclasses import dataclass, replace
from typing import Any

GIB = 1 << 30


@dataclass(frozen=True)
class CardSpeed:
    """Rated figures, and the share of them that kernels reach. Links are those of one card, one way."""

    memory_gb_s: float
    tflops_32: float
    tflops_16: float
    link_gb_s: float  # to the other cards of its node together
    network_gb_s: float  # to other nodes, unless the fleet says
    tflops_8: float = 0.0
    formats_8: tuple[str, ...] = ()  # of the weights that our kernels multiply in 8 bits
    experts_8: bool = True  # they do so for experts too
    full_mesh: bool = False  # it has a link to each other card and no switch, so a smaller group gets fewer of them
    memory_efficiency: float = 0.6
    matmul_efficiency: float = 0.7
    attention_efficiency: float = 0.5

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "CardSpeed":
        return replace(cls(**fields), formats_8=tuple(fields.get("formats_8", ())))


@dataclass(frozen=True)
class Card:
    name: str
    platform: str
    memory: int  # usable bytes
    reserve: int  # kept free, per rank, for kernel workspace, communicators and fragmentation
    dtypes: tuple[str, ...]  # what it computes in natively, best first
    per_node: int = 8  # how many a node usually has
    island: int = 0  # if not 0, ranks that split a layer must lie within, or fill, runs of this many cards
    block_size: int = 16  # positions in a page of the cache
    cache_values: int = 0  # if not 0, its fused attention takes no layer's keys that have more values than this
    batch_tokens: int = 2048  # rows in a step, unless the user says
    batch_sequences: int = 256
    host: bool = False  # its memory is the node's own, shared with everything else and taken only when touched
    speed: CardSpeed | None = None  # None if it is not known

    def answers_to(self, device: str) -> bool:
        """Whether this value of ``--device`` selects it."""
        return device in ("auto", self.platform, self.name)


@dataclass(frozen=True)
class Device:
    """One card in one node."""

    card: Card
    id: str  # as visibility masks and Ray know it
    capacity: int  # bytes free to be used
    taken: int = 0  # bytes of those that a plan has given to other stages
    barred: bool = False  # all of it is other models'
