"""A plan: which ranks go on which devices, and with how much memory. Serving executes it and decides nothing else."""

from dataclasses import asdict, dataclass, field
from typing import Any

from polystage.engine.request import Limits
from polystage.platforms.cards import Card


@dataclass
class RankPlan:
    """Sizes are bytes."""

    node: str
    device: str  # such as "npu:4"
    card: Card
    capacity: int
    weights: int
    load_peak: int
    cache: int
    activations: int
    threads: int
    selector: dict[str, str]  # the Ray labels of its node

    @property
    def index(self) -> int:
        return int(self.device.partition(":")[2])


@dataclass
class StagePlan:
    name: str
    kind: str
    dtype: str
    weight_format: str
    limits: Limits
    ranks: list[RankPlan]
    tensor_parallel: int = 1
    expert_parallel: int = 1
    pipeline_parallel: int = 1
    stream_interval: float = 0.0  # the least seconds between deliveries of a request's tokens, its first and last aside


@dataclass
class Fix:
    why: str
    args: list[str]


@dataclass
class Plan:
    model: str  # the name that clients ask for
    source: str  # a hub id or a folder
    revision: str | None
    stages: list[StagePlan] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    fixes: list[Fix] = field(default_factory=list)

    @property
    def fits(self) -> bool:
        return not self.problems

    def as_json(self) -> dict[str, Any]:
        whole = {"model": self.model, "fits": self.fits} | asdict(self)
        for stage in whole["stages"]:
            for rank in stage["ranks"]:
                rank["reserve"], rank["card"] = rank["card"]["reserve"], rank["card"]["name"]
                del rank["selector"]
        return whole
