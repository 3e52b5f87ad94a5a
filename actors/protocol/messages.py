"""What a pipeline and its ranks say to each other, besides the engine's requests and outputs."""

from dataclasses import dataclass

from polystage.placement.plan import StagePlan


@dataclass
class Assignment:
    """A rank's first message: what it is to be."""

    origin: tuple[str, str | None, bool]  # as ``Plan.origin``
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
class Abort:
    id: str


@dataclass
class StepLimit:
    """A token engine's steps may grow to so many rows."""

    rows: int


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
    """A request cannot run, because a parcel in it has gone with its node."""

    id: str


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
    """How full an engine is."""

    running: int = 0
    waiting: int = 0
    blocks_used: int = 0
    preemptions: int = 0
    guessed: int = 0  # tokens, of which so many were right
    kept: int = 0


@dataclass
class Usage:
    memory: int  # bytes


@dataclass
class Failed:
    cause: str
    remedy: str = ""
    log: str | None = None  # where the traceback is, on the rank's node
    damage: str = "process"  # a value of platforms.base.Severity
    raised: bool = False  # an error, rather than a death or a silence
    cut_off: bool = False  # it only lost touch with a peer
