"""One served model: its handler and its pipeline, and whether they can take a request now."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from polystage.actors.protocol.messages import Progress
from polystage.actors.supervisor.placer import Placer
from polystage.cluster.client.metrics import Metrics
from polystage.cluster.client.pipeline import Pipeline
from polystage.cluster.core.errors import ServerError
from polystage.cluster.frontend.admission import Admission
from polystage.cluster.tasks.handler import Handler
from polystage.cluster.tasks.registry import open_handler
from polystage.placement.plan import Plan
from polystage.platforms.errors import PolystageError

_FIRST_QUESTION = "What is the capital of France?"
_PROVE_AGAIN = 30  # seconds
RouteOf = Callable[[str, Handler[Any] | None], str]  # where a model with this task and handler is asked


class Proof(NamedTuple):
    """The first request that went all the way through."""

    question: str
    answer: str


class Status(NamedTuple):
    model: str
    state: str  # a replica's
    detail: str | None  # why it is not ready
    obstacle: str | None  # why a launch should give up
    progress: Progress
    proof: Proof | None
    notes: list[str]
    news: list[tuple[float, str]]

    @property
    def settled(self) -> bool:
        return self.state == "ready" or bool(self.obstacle)


# One at a time: transformers imports its parts lazily, and that is not safe on two threads at once.
_OPENING = ThreadPoolExecutor(1)


class ServedModel:
    def __init__(self, plan: Plan, placer: Placer, metrics: Metrics, route_of: RouteOf) -> None:
        stage = plan.main
        self.name, self.task, self._route_of = plan.model, plan.task, route_of
        self.created = int(time.time())
        self.max_model_len = stage.limits.max_model_len if stage.kind == "token" else None
        self.at_once = stage.limits.max_num_seqs * stage.data_parallel
        self.pipeline = Pipeline(plan, placer, metrics)
        self.admission = Admission(self.at_once + plan.options.max_queued_requests)
        self.opening = asyncio.get_running_loop().run_in_executor(_OPENING, open_handler, self.pipeline)
        self._proof: Proof | None = None
        self._life = asyncio.create_task(self._live())

    @property
    def status(self) -> Status:
        pipeline = self.pipeline
        state, detail = pipeline.weakest().state, pipeline.weakest().detail
        if pipeline.failure:
            state, detail = "failed", pipeline.failure
        elif self._proof is None and state == "ready":
            state = "starting"
        # A launch needs every replica and has someone watching, where a running service needs one and keeps trying.
        obstacle = pipeline.failure or next((each.obstacle for each in pipeline.replicas if each.obstacle), None)
        news = list(pipeline.news)
        return Status(self.name, state, detail, obstacle, pipeline.progress, self._proof, pipeline.notes, news)

    def describe(self) -> dict[str, Any]:
        status = self.status
        first = status.proof and {"prompt": status.proof.question, "answer": status.proof.answer}
        live = {"state": status.state, "detail": status.detail, "route": self.route, "first_request": first}
        return self.pipeline.describe() | live

    def stop(self) -> None:
        self._life.cancel()
        self.pipeline.stop()

    @property
    def route(self) -> str:
        return self._route_of(self.task, self.opening.result() if self.opened else None)

    @property
    def opened(self) -> bool:
        return self.opening.done() and not self.opening.cancelled() and not self.opening.exception()

    @property
    def handler(self) -> Any:
        """Of the class that its task has in the registry. Jobs can be made and asked about before it is proven."""
        if not self.opened or not (self._proof or self.opening.result().has_jobs):
            status = self.status
            raise self.pipeline.unavailable(status.state, status.detail)
        return self.opening.result()

    async def _prove(self, handler: Handler[Any]) -> None:
        """A first request that the ranks fail is an obstacle to a launch, but a server that stays up tries again."""
        pipeline = self.pipeline
        while self._proof is None:
            while pipeline.weakest().state != "ready" or any(each.state == "starting" for each in pipeline.replicas):
                await pipeline.next_change()
            try:
                self._proof, pipeline.failure = Proof(_FIRST_QUESTION, await handler.prove(_FIRST_QUESTION)), None
            except ServerError as error:
                pipeline.failure = str(error)
                await asyncio.sleep(_PROVE_AGAIN)

    async def _live(self) -> None:
        pipeline = self.pipeline
        try:
            handler = await self.opening
            await self._prove(handler)
            await handler.run_jobs()
        except Exception as error:
            pipeline.failure = str(error) if isinstance(error, PolystageError) else f"{type(error).__name__}: {error}"
            pipeline.stop()
