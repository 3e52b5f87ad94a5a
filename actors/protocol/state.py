"""What the supervisor publishes of a deployment, and what each ingress reports back. Neither holds a request."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from polystage.actors.protocol.messages import Load, Progress, RankStatus
from polystage.placement.plan import Plan, StagePlan

BEST_FIRST = ("ready", "starting", "restarting", "unplaced", "asleep", "failed")  # a replica's states
Counters = dict[tuple[str, tuple[tuple[str, str], ...]], float]  # by a Prometheus sample's name and labels


def driver_ranks(stage: StagePlan) -> range:
    """In one replica, the rank that runs each engine: the first of each attention group."""
    size = stage.parallel.layer_size
    return range(0, size, size // stage.parallel.data)


def total_load(ranks: Iterable[RankStatus]) -> Load:
    total, accepted = Counter[str](), []
    for rank in ranks:
        total.update(vars(rank.load) | {"accepted_per_position": 0})
        accepted.append(rank.load.accepted_per_position)
    by_position = list(map(sum, itertools.zip_longest(*accepted, fillvalue=0)))
    return Load(**dict[str, Any](total, accepted_per_position=by_position))


def load_totals(load: Load) -> Counter[str]:
    """Its numbers by name, as in ``StageInfo.totals``."""
    numbers = dict(vars(load))
    return Counter({f"accepted_at_{at}": n for at, n in enumerate(numbers.pop("accepted_per_position"))} | numbers)


class FirstRequest(NamedTuple):
    """The request that showed a model to work, through all of its stages."""

    question: str
    answer: str


class Crash(NamedTuple):
    epoch: str
    cause: str | None  # None if no request can have caused it


@dataclass
class ReplicaInfo:
    id: str
    stage: StagePlan  # as it runs now
    state: str
    wanted: bool  # one that is not gets no more work, and sleeps once it has none
    outgoing: bool  # an update is replacing or removing it
    scales: bool  # its stage may grow
    detail: str | None  # why it is not ready
    startup_error: str | None  # why nobody should wait for it to start
    restarts: int
    ranks: list[RankStatus]
    epoch: str | None  # names its group of ranks, while that is ready
    actors: list[Any]  # that group's drivers, one for each engine
    responsive: bool  # every rank has answered its latest heartbeat in time
    crash: Crash | None  # the latest

    @property
    def drivers(self) -> list[RankStatus]:
        """By engine."""
        return [self.ranks[number] for number in driver_ranks(self.stage)]

    @property
    def load(self) -> Load:
        """Of all its engines."""
        return total_load(self.drivers)

    @property
    def shown_state(self) -> str:
        return "draining" if self.state == "ready" and not self.wanted else self.state


@dataclass
class StageInfo:
    key: str  # replicas of stages that have the same one can take over each other's work
    plan: StagePlan
    replicas: list[ReplicaInfo]
    totals: dict[str, int]  # of restarts and of ``Load``'s fields, over every version that the model has had


@dataclass
class ModelInfo:
    """One version of a model. During an update there are two of one name."""

    version: str
    plan: Plan
    files: str  # their fingerprint, as they were when it was planned
    stages: dict[str, StageInfo]
    current: bool  # it is not being replaced or removed
    replaces: bool  # an earlier version has served under its name
    created: int
    first_request: FirstRequest | None
    failure: str | None  # why it has none
    events: list[tuple[float, str]]  # what the operator should hear of, and when

    @property
    def replicas(self) -> list[ReplicaInfo]:
        return [replica for stage in self.stages.values() for replica in stage.replicas]

    @property
    def required(self) -> dict[str, StageInfo]:
        return {name: stage for name, stage in self.stages.items() if stage.plan.required}

    @property
    def notes(self) -> list[str]:
        found = (note for each in self.replicas for rank in each.ranks if rank.loaded for note in rank.loaded.notes)
        return [*self.plan.notes, *dict.fromkeys(found)]

    @property
    def progress(self) -> Progress:
        """That of the rank furthest behind."""
        ranks = [rank for replica in self.replicas if replica.wanted for rank in replica.ranks]
        loading = [rank.progress or Progress("starting ranks") for rank in ranks if rank.state != "ready"]
        return min(loading, key=lambda each: each.fraction or 0, default=Progress("answering a first request"))


class Status(NamedTuple):
    model: ModelInfo
    state: str  # a replica's
    detail: str | None  # why it is not ready
    startup_error: str | None  # why a launch should give up
    stages_state: str  # the same as ``state``, but whatever came of the model's first request

    @property
    def name(self) -> str:
        return self.model.plan.model

    @property
    def settled(self) -> bool:
        return self.state == "ready" or bool(self.startup_error)


class Update(NamedTuple):
    """How the latest change of configuration stands."""

    revision: str
    state: str  # "rolling out", "done", "rolling back", "rolled back", "failed" or "refused"
    detail: str | None = None

    @property
    def ended(self) -> bool:
        return not self.state.startswith("rolling")


class IngressInfo(NamedTuple):
    id: str
    node: str  # Ray's id for it
    pid: int


@dataclass
class DeploymentState:
    serial: int
    models: list[ModelInfo]  # the current versions first
    launched: bool  # each model has once answered, or failed to while another did
    update: Update | None
    ingresses: list[IngressInfo]  # those that take requests, oldest first. The first runs the jobs and batches
    clients: int  # those, and any that are starting or leaving
    drain_seconds: float | None  # left for requests in flight, if the deployment is stopping
    job_changes: int  # how often an ingress has changed the job store
    # Of every model that it has had, so that no update hides a file or a batch. New ones are stored under the first.
    stored_names: list[str] = field(default_factory=list)

    @property
    def updating(self) -> bool:
        return bool(self.update and not self.update.ended)

    def replicas(self, key: str) -> list[ReplicaInfo]:
        """Of every version."""
        stages = (stage for model in self.models for stage in model.stages.values() if stage.key == key)
        return list({replica.id: replica for stage in stages for replica in stage.replicas}.values())

    def status(self, model: ModelInfo, stages: Iterable[str] = ()) -> Status:
        """By the best replica of the stage that is furthest from answering, among these or else all that it needs."""
        groups = [self.replicas(model.stages[name].key) for name in stages or model.required]
        if not all(groups):
            return Status(model, "failed", "It has been replaced or removed.", None, "failed")
        weakest = max((min(each, key=_rank) for each in groups), key=_rank)
        state, detail = weakest.state, weakest.detail
        if state in ("starting", "asleep"):
            state = "restarting" if model.replaces else "starting"
            detail = detail or ("An update is replacing its ranks." if model.replaces else None)
        stages_state = state
        if state == "ready" and not (model.first_request or model.replaces):
            state = "starting"
        if model.failure:
            state, detail = "failed", model.failure
        # A launch needs every replica and has someone watching, where a running server needs one and keeps trying.
        startup_error = model.failure or next(
            (each.startup_error for each in model.replicas if each.startup_error), None
        )
        return Status(model, state, detail, startup_error, stages_state)

    def serving(self) -> dict[str, list[ModelInfo]]:
        """By name, the versions that new requests may go to, newest first. If none can answer, they wait for that."""
        found: dict[str, list[ModelInfo]] = {}
        for name in dict.fromkeys(each.plan.model for each in self.models):
            versions = [each for each in self.models if each.plan.model == name]
            if able := [each for each in versions if self._can_answer(each)] or [v for v in versions if v.current]:
                found[name] = able
        return found

    @property
    def statuses(self) -> list[Status]:
        return [self.status(versions[0]) for versions in self.serving().values()]

    def _can_answer(self, model: ModelInfo) -> bool:
        def ready(stage: StageInfo) -> bool:
            return any(each.shown_state == "ready" for each in self.replicas(stage.key))

        return bool(model.first_request) and all(map(ready, model.required.values()))


def _rank(replica: ReplicaInfo) -> int:
    return BEST_FIRST.index(replica.state)


@dataclass
class IngressReport:
    """Counts are of this ingress's own work."""

    serial: int = 0  # of the latest state that it has acted on
    started: bool = False  # Serve has begun to send it requests
    leaving: bool = False  # Serve is stopping it, and sends it no more requests
    drained: bool = False
    opened: set[str] = field(default_factory=set)  # the versions whose tokenizers and so on it has loaded
    failures: dict[str, str] = field(default_factory=dict)  # by version
    first_requests: dict[str, FirstRequest] = field(default_factory=dict)  # by version
    open_requests: dict[str, int] = field(default_factory=dict)  # by version
    waiting: dict[str, int] = field(default_factory=dict)  # by stage key: work that no replica has
    backlog: dict[str, int] = field(default_factory=dict)  # by stage key: stored jobs that lack only a replica
    replaying: set[str] = field(default_factory=set)  # the stage keys that have interrupted requests
    in_flight: dict[str, int] = field(default_factory=dict)  # by replica
    counters: Counters = field(default_factory=dict)


class Totals(NamedTuple):
    """The reports of all ingresses together."""

    waiting: dict[str, int]
    backlog: dict[str, int]
    in_flight: dict[str, int]
    counters: Counters  # with those of ingresses that have gone
