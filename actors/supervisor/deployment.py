"""All that the supervisor knows: each version of each model, its stages, and their places. It is checkpointed whole."""

import asyncio
import copy
import dataclasses
import functools
import time
import uuid
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field

from polystage.actors.protocol.state import DeploymentState, FirstRequest, IngressInfo, IngressReport, ModelInfo, Update
from polystage.actors.supervisor.ingresses import Ingresses
from polystage.actors.supervisor.placer import Placer
from polystage.actors.supervisor.replica import Replica
from polystage.actors.supervisor.stage import Stage
from polystage.placement.plan import Plan
from polystage.placement.version import ModelVersion

_REFRESH = 1.0  # seconds, after which an ingress's or a rank's last word will do


@dataclass(eq=False)
class Model:
    """One version of a model. One that differs only in what ingresses do has the stages of the version before."""

    version: ModelVersion
    stages: dict[str, Stage]
    replaces: bool
    created: int
    first_request: FirstRequest | None = None
    failure: str | None = None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def plan(self) -> Plan:
        return self.version.plan


class Deployment:
    def __init__(self, supervisor: str) -> None:
        """``supervisor`` is its actor's name."""
        self.current: list[Model] = []
        self.outgoing: list[Model] = []
        self.stable: list[Model] = []  # what the latest rollout that ended left, and so what a failed one goes back to
        self.update: Update | None = None
        self.revisions: set[str] = set()  # all that have been applied or refused
        self.launched = False
        self.drain_deadline: float | None = None
        self.job_changes = 0
        self.placer, self.ingresses = Placer(supervisor), Ingresses()
        self.serial = 0
        self.unsaved = asyncio.Event()
        self._core_lock = uuid.uuid4().hex
        self._events: dict[str, deque[tuple[float, str]]] = {}  # by model name
        self._stored_names: set[str] = set()  # of every model that it has had
        self._retired: dict[tuple[str, str], Counter[str]] = {}  # by model and stage: the totals of replaced replicas
        self._woken = asyncio.Event()

    @property
    def models(self) -> list[Model]:
        return self.current + self.outgoing

    @property
    def replicas(self) -> list[Replica]:
        return [replica for stage in stages_of(self.models) for replica in stage.replicas]

    @property
    def outgoing_stages(self) -> list[Stage]:
        kept = stages_of(self.current)
        return [each for each in stages_of(self.outgoing) if each not in kept]

    def changed(self, model: str = "", event: str | None = None) -> None:
        """Ingresses hear of it, and it is checkpointed."""
        if event:
            self._events.setdefault(model, deque(maxlen=50)).append((time.time(), event))
        self.serial = max(self.serial + 1, time.time_ns())  # so it still rises after a restart from a checkpoint
        self.unsaved.set()
        self._wake()

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        """It is tested again at each change and each report. It need not hold if there is a ``timeout``."""

        async def wait() -> None:
            while not condition():
                await self._woken.wait()

        waiting = asyncio.ensure_future(wait())
        try:
            await asyncio.wait([waiting], timeout=timeout)
        finally:
            waiting.cancel()

    async def refresh(self) -> None:
        """Have every ingress act on the present state and report again, and read every engine's load."""
        self.changed()
        serial, ingresses = self.serial, self.ingresses
        reported = self.until(lambda: all(each.serial >= serial for each in ingresses.live.values()))
        loads = (each.group.refresh() for each in self.replicas if each.group)
        everything = asyncio.ensure_future(_all(reported, *loads))
        try:
            await asyncio.wait([everything], timeout=_REFRESH)
        finally:
            everything.cancel()
        self.unsaved.set()

    def on_report(self, ingress: IngressInfo, report: IngressReport) -> None:
        self.ingresses.add(ingress, report)
        for model in (each for each in self.models if not each.first_request):
            before = model.failure
            if first := report.first_requests.get(model.id):
                model.first_request, model.failure = first, None
                for stage in model.stages.values():
                    stage.answered = True
            else:
                model.failure = report.failures.get(model.id, before)
            if first or model.failure != before:
                self.changed()
            if model.id in report.failures and model.id not in report.opened and not self.can_roll_back(model):
                self._stop(model.stages.values())  # it can never answer, so its cards are given back
        self._wake()

    def can_roll_back(self, model: Model) -> bool:
        """Whether there is something better to go back to if this version fails."""
        tried_again = any(each.failure and each.version == model.version for each in self.stable)
        return self.launched and model not in self.stable and not tried_again

    def versions(self) -> list[ModelVersion]:
        """For the planner, with each replica where it now is or would go."""
        found = []
        for model in self.models:
            replicas = (each for stage in model.stages.values() for each in stage.replicas)
            places = [self.placer.as_actual(r.allocation.planned if r.allocation else r.planned) for r in replicas]
            found.append(dataclasses.replace(model.version, replicas=places))
        return found

    def set_target(self, versions: list[ModelVersion]) -> list[str]:
        """Make these the current versions, for a rollout to bring up. Returns what that means for each model."""
        summary = self.summary(versions)
        self.switch_to([self._model(each) for each in versions])
        return summary

    def summary(self, versions: list[ModelVersion]) -> list[str]:
        running, lines = {each.plan.model: each.version for each in self.current}, []
        for version in versions:
            before = running.pop(name := version.plan.model, None)
            if before is None:
                lines.append(f"{name} is added.")
            elif before.ranks != version.ranks:
                lines.append(f"{name} has its ranks replaced, a replica at a time.")
            else:
                lines.append(f"{name} {'is unchanged' if before == version else 'changes, and keeps its ranks'}.")
        return lines + [f"{name} is removed." for name in running]

    def switch_to(self, models: list[Model]) -> None:
        self.current, self.outgoing = models, [each for each in self.models if each not in models]
        self._stored_names |= {each.plan.stored_name for each in models}
        for stage in self.outgoing_stages:
            stage.active = False
        for model in models:
            for stage in model.stages.values():
                stage.autoscaler.delay = model.plan.options.scale_down_delay
        self.placer.allow_sharing(each.planned for stage in stages_of(models) for each in stage.replicas)
        self.changed()

    def drop_outgoing(self) -> None:
        for stage in self.outgoing_stages:
            for replica in stage.replicas:
                self._retired.setdefault((stage.plan.model, stage.plan.name), Counter()).update(replica.totals)
        self.stable, self.outgoing = self.current, []

    def stop(self) -> None:
        self._stop(stages_of(self.models))

    def tick(self) -> None:
        for stage in stages_of(self.current):
            if stage.active and stage.scales:
                stage.autoscale()
        self.ingresses.forget_dead()

    def state(self) -> DeploymentState:
        outgoing, totals = self.outgoing_stages, defaultdict(Counter, copy.deepcopy(self._retired))
        for stage in stages_of(self.models):
            for replica in stage.replicas:
                totals[stage.plan.model, stage.plan.name].update(replica.totals)

        def info(model: Model) -> ModelInfo:
            name = model.plan.model
            return ModelInfo(
                version=model.id,
                plan=model.plan,
                files=model.version.files,
                stages={key: each.info(each in outgoing, totals[name, key]) for key, each in model.stages.items()},
                current=model in self.current,
                replaces=model.replaces,
                created=model.created,
                first_request=model.first_request,
                failure=model.failure,
                events=list(self._events.get(name, ())),
            )

        first = [each.plan.stored_name for each in (self.stable or self.current)[:1]]  # an update may yet be undone
        state = DeploymentState(
            serial=self.serial,
            models=list(map(info, self.models)),
            launched=self.launched,
            update=self.update,
            ingresses=self.ingresses.serving,
            clients=len(self.ingresses.live),
            drain_seconds=None if self.drain_deadline is None else max(0, self.drain_deadline - time.time()),
            job_changes=self.job_changes,
            stored_names=[*first, *self._stored_names.difference(first)],
        )
        if not self.launched and all(each.settled for each in state.statuses):
            self.launched = state.launched = any(each.state == "ready" for each in state.statuses)
        return state

    def _model(self, version: ModelVersion) -> Model:
        plan = version.plan
        earlier = [each for each in self.models if each.plan.model == plan.model]
        usable = [each for each in earlier if version.replicas and not each.failure]
        if same := next((each for each in usable if each.version == version), None):
            return same
        stages = next((each.stages for each in usable if each.version.ranks == version.ranks), None)
        replaces = any(each.first_request or each.replaces for each in earlier)
        created = earlier[0].created if earlier else int(time.time())
        return Model(version, stages or self._new_stages(version, earlier), replaces, created)

    def _new_stages(self, version: ModelVersion, earlier: list[Model]) -> dict[str, Stage]:
        plan, stages = version.plan, {}
        changed = functools.partial(self.changed, plan.model)
        # The main stage reserves its cards first, and the others then find theirs among them.
        for each in sorted(plan.stages, key=lambda stage: stage is not plan.main):
            each.turns = each.turns and self._core_lock  # those of every update take turns with each other
            stage = stages[each.name] = Stage(version.keys[each.name], plan, each, self.placer, self.ingresses, changed)
            if earlier and (before := earlier[0].stages.get(each.name)) and stage.scales:
                stage.autoscaler.start_at(before.autoscaler.count, time.time())
        return stages

    def _stop(self, stages: Iterable[Stage]) -> None:
        for stage in stages:
            stage.active = False
            for replica in (each for each in stage.replicas if each.state != "asleep"):
                replica.sleep()

    def _wake(self) -> None:
        self._woken.set()
        self._woken = asyncio.Event()


async def _all(*work: Awaitable[None]) -> None:
    await asyncio.gather(*work, return_exceptions=True)


def stages_of(models: Iterable[Model]) -> list[Stage]:
    return list(dict.fromkeys(stage for model in models for stage in model.stages.values()))
