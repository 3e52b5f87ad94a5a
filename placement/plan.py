"""A plan: which ranks go on which devices, and with how much memory. Serving executes it and decides nothing else."""

from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from polystage.engine.request import EngineConfig
from polystage.placement.options import Options
from polystage.platforms.cards import GIB, Card, Device
from polystage.platforms.parallel_config import ParallelConfig

if TYPE_CHECKING:
    from polystage.models.model import Model
    from polystage.models.stage import Stage

Place = tuple[str, str]  # a node, and a card's id or "cpu"
Cards = frozenset[Place]
PREFILL = "prefill"  # the stage that computes prompts for the main one, if a deployment file asks for it


@dataclass
class RankPlan:
    """Sizes are bytes."""

    node: str
    device: str  # the card's id on its node
    card: Card
    capacity: int
    weights: int
    load_peak: int
    cache: int
    activations: int
    threads: int
    selector: dict[str, str]  # the Ray labels of its node
    node_cards: tuple[Device, ...]  # all that its node has
    budget: int  # the most that its tensors may take
    beside: int  # what other stages have on its device, with their reserves
    layers: tuple[int, ...] = ()  # in a token stage: its first, and the one after its last
    shares_with: list[str] = field(default_factory=list)  # those stages, as ``StagePlan.called_by``
    paged: int = 0  # the part of the cache that grows with its tokens

    @property
    def place(self) -> tuple[str, str]:
        return self.node, "cpu" if self.card.host else self.device

    @property
    def device_name(self) -> str:
        return "cpu" if self.card.host else f"{self.card.platform}:{self.device}"

    @property
    def peak(self) -> int:
        """The cache is made after the weights have loaded."""
        return max(self.load_peak, self.weights + self.cache + self.activations)

    @property
    def claim(self) -> int:
        return self.peak + self.card.reserve

    @property
    def headroom(self) -> int:
        return self.capacity - self.claim - self.beside


@dataclass
class StagePlan:
    name: str
    kind: str
    dtype: str
    weights: str  # what the loader does with them: "expanded", "packed", or one of the conversions of --quantization
    weight_format: str  # how most of them are then held
    limits: EngineConfig
    ranks: list[RankPlan]  # by replica, then as ``parallel`` numbers them
    resource: str | None  # Ray's name for its cards
    environment: dict[str, str]  # what a rank's process starts with
    parallel: ParallelConfig = field(default_factory=ParallelConfig)  # of each replica
    replicas: int = 1
    role: str = ""  # "prefill" or "decode", if the model's main stage is planned once for each
    tile: int = 0  # as ``FrameLimits.tile``
    stream_interval: float = 0.0  # the least seconds between deliveries of a request's tokens, its first and last aside
    turns: str | None = None  # names a lock, with which stages on one CPU take turns to use all of its cores
    model: str = ""  # whose it is, by the name that clients ask for
    least_replicas: int | None = None  # if it scales. ``replicas`` is then the most
    fixed_threads: bool = False  # the user has said how many
    enforce_eager: bool = False
    all2all_backend: str = "auto"  # as the flag
    dispatch: str | None = None  # with attention groups: how rows reach their experts in steps of each size, in words
    video_size: tuple[int, int] = (0, 0)  # the largest frames that it is sized for
    # These two are found once it is known to fit on cards.
    unfused: list[str] | None = None  # the operations that run as plain torch
    why_eager: str | None = None  # unless decode steps are replayed as graphs

    @property
    def fits(self) -> bool:
        return all(rank.peak <= rank.budget for rank in self.ranks)

    @property
    def required(self) -> bool:
        """Whether the model needs it in order to answer. Decode engines can compute their own prompts."""
        return self.role != "prefill"

    @property
    def first_replicas(self) -> int:
        return self.least_replicas or self.replicas

    @property
    def engines(self) -> int:
        """Each has its own queue and cache: a replica has one for each of its data-parallel groups."""
        return self.replicas * self.parallel.data

    @property
    def queue_depth(self) -> int:
        """The work that fills an engine. A batch stage has one step's jobs running, and the next step's at hand."""
        return {"batch": 2 * self.limits.max_num_seqs, "chunk": 1}.get(self.kind, self.limits.max_num_seqs)

    @property
    def cache_tokens(self) -> int:
        """In each engine."""
        return self.limits.blocks * self.limits.block_size

    @property
    def cards(self) -> Cards:
        return frozenset(rank.place for rank in self.ranks if not rank.card.host)

    def stage_of(self, model: "Model") -> "Stage[Any]":
        """What its ranks load."""
        return model.main if self.role else model.stages[self.name]

    def called_by(self, other: "StagePlan") -> str:
        """Its name, as another stage knows it."""
        return self.name if other.model == self.model else f"{self.name} of {self.model}"

    def replica(self, number: int) -> "StagePlan":
        """One replica, as a stage of its own."""
        size = self.parallel.world_size
        ranks = [replace(rank) for rank in self.ranks[number * size : (number + 1) * size]]
        return replace(self, ranks=ranks, replicas=1)

    def as_json(self) -> dict[str, Any]:
        axes = ("tensor", "expert", "pipeline", "sequence")
        degrees = {f"{axis}_parallel": getattr(self.parallel, axis) for axis in axes}
        degrees |= {"data_parallel": self.engines, "replicas": self.replicas}
        sizes = ("capacity", "weights", "load_peak", "cache", "activations", "claim", "headroom", "shares_with")
        ranks = [
            {"node": rank.node, "device": rank.device_name, "card": rank.card.name, "layers": list(rank.layers)}
            | {"replica": number // self.parallel.world_size, "reserve": rank.card.reserve}
            | _pick(rank, *sizes)
            for number, rank in enumerate(self.ranks)
        ]
        limits = _pick(self.limits, "max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_dtype")
        context = {"cache_tokens": self.cache_tokens} | limits if self.kind == "token" else {}
        context |= {"min_replicas": self.least_replicas} if self.least_replicas else {}
        context |= {"role": self.role} if self.role else {}
        context |= {"tile": self.tile} if self.tile else {}
        context |= {"unfused": list(self.unfused), "graphs": not self.why_eager} if self.unfused is not None else {}
        return _pick(self, "name", "kind", "dtype", "weight_format") | degrees | context | {"ranks": ranks}


@dataclass
class Fix:
    why: str
    args: list[str]


@dataclass
class Plan:
    model: str  # the name that clients ask for
    source: str  # a hub id or a folder
    revision: str | None
    options: Options
    task: str = "text"  # or "speech" or "video"
    stages: list[StagePlan] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    fixes: list[Fix] = field(default_factory=list)
    # As ``Options.drafter``, with its method and commit found.
    drafter: tuple[str, str | None, str | None] | None = None

    @property
    def main(self) -> StagePlan:
        return next(stage for stage in self.stages if stage.kind != "batch" and stage.role != "prefill")

    @property
    def prefill(self) -> StagePlan | None:
        return next((stage for stage in self.stages if stage.role == "prefill"), None)

    @property
    def origin(self) -> tuple[str, str | None, bool, str, Any]:
        """What opens the same model on any node."""
        return self.source, self.revision, self.options.trust_remote_code, self.options.config_overrides, self.drafter

    @property
    def stored_name(self) -> str:
        """What its jobs are stored under. It is not ``model``, since a folder has many spellings."""
        return self.options.served_model_name or self.source

    @property
    def simulated(self) -> bool:
        return bool(self.options.simulate)

    @property
    def fits(self) -> bool:
        return not self.problems

    def as_json(self) -> dict[str, Any]:
        """The public form. It may gain keys, and never loses one."""
        return {
            "model": self.model,
            "gives": self.task,
            "fits": self.fits,
            "simulated": self.simulated,
            "notes": list(self.notes),
            "problems": list(self.problems),
            "fixes": [asdict(fix) for fix in self.fixes],
            "stages": [stage.as_json() for stage in self.stages],
        }


def _pick(record: object, *names: str) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}


def size_text(size: int) -> str:
    return (
        f"{size / GIB:.1f} GiB" if abs(size) >= GIB else f"{size / (1 << 20):.{0 if abs(size) >= 10 << 20 else 1}f} MiB"
    )
