"""What a rank hears from and says to the supervisor and the ingresses, besides the engine's requests and outputs."""

from dataclasses import dataclass, field
from typing import Any

from polystage.engine.request import KVEndpoint
from polystage.placement.plan import StagePlan

NAMESPACE = "polystage"  # of the supervisors' and ranks' actor names


@dataclass
class Assignment:
    """A rank's first message: what it is to load."""

    origin: tuple[str, str | None, bool, str, Any]  # as ``Plan.origin``
    stage: StagePlan  # one replica
    rank: int
    simulated: bool
    hang_timeout: int


@dataclass
class Rendezvous:
    """Where rank 0 waits for its peers."""

    address: str
    store_port: int
    step_port: int
    key: bytes


@dataclass
class StepLimit:
    """A token engine's steps may grow to so many rows."""

    rows: int


@dataclass
class Progress:
    doing: str
    fraction: float | None = None


FETCHING = Progress("fetching weights")
JOINING = Progress("joining ranks")


@dataclass
class Loaded:
    notes: list[str]
    weights: str  # their fingerprint


@dataclass
class Load:
    """How full an engine is, and its running totals."""

    running: int = 0
    waiting: int = 0
    blocks_used: int = 0
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    drafts: int = 0
    accepted_per_position: list[int] = field(default_factory=list)  # by place in the draft
    # Of KV cache that a decode engine has pulled from prefill engines.
    kv_transfers: int = 0  # that have ended
    kv_failures: int = 0  # those whose rest was recomputed
    kv_tokens: int = 0
    kv_bytes: int = 0


@dataclass
class Failed:
    cause: str
    remedy: str = ""
    log: str | None = None  # where the traceback is, on the rank's node
    severity: str = "process"  # a value of platforms.base.Severity
    raised: bool = False  # an error, rather than a death or a silence
    cut_off: bool = False  # it only lost touch with a peer


@dataclass
class RankStatus:
    """All that the supervisor needs to know of a rank. It is sent whole, so a restarted supervisor misses nothing."""

    serial: int = 0  # rises with each change that is worth a reply at once
    pid: int | None = None
    state: str = "starting"  # then "loading" and "ready". The supervisor adds "failed", "stopped" and "asleep"
    progress: Progress | None = None
    rendezvous: Rendezvous | None = None
    loaded: Loaded | None = None
    warmed_up: bool = False  # a first request has gone through every rank
    served: bool = False  # a client's request has made progress here
    failed: Failed | None = None
    load: Load = field(default_factory=Load)
    memory: int = 0  # bytes in use
    kv_endpoint: KVEndpoint | None = None  # a prefill engine's driver has one


@dataclass
class StageExpertLoad:
    """The ``ExpertLoad`` of all of a stage's replicas, past and present, which an ingress asks the supervisor for."""

    model: str
    stage: str
    rows: dict[str, list[int]] = field(default_factory=dict)
    moves: int = 0
    failures: int = 0
    # By the number of a replica, and the first rank of one of its pipeline stages.
    shares: dict[tuple[int, int], list[float]] = field(default_factory=dict)
    balancedness: dict[tuple[int, int], float] = field(default_factory=dict)


# The rest pass between an ingress and a driver. Each id is the ingress's session, a slash, and a number.


@dataclass
class Abort:
    id: str


@dataclass
class Isolate:
    """Asks that the request with this id, once it is sent, has the engine to itself."""

    id: str


@dataclass
class Isolated:
    """The engine is empty, and takes nothing else until that request has ended."""

    id: str


@dataclass
class Evicted:
    """A request was aborted so that another could be isolated, and should be sent again."""

    id: str


@dataclass
class JobResult:
    """A job's result, on its way from the engine's thread to the object store."""

    id: str
    result: bytes


@dataclass
class Done:
    """A job's result can be collected."""

    id: str
    size: int


@dataclass
class Lost:
    """A request cannot run, because a payload that it refers to has gone with its node."""

    id: str


@dataclass
class Expired:
    """The rank does not know this session: it was silent for too long, and its requests were aborted."""


@dataclass
class Transcript:
    """The tokens that a rank has generated for one streamed answer."""

    tokens: list[int]
    cached: int = 0  # as ``Output.cached``
