"""One version of a served model in one ingress: its handler, its pipeline, and its share of the queue."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from polystage.actors.protocol.state import FirstRequest, ModelInfo
from polystage.cluster.client.deployment_client import DeploymentClient
from polystage.cluster.client.pipeline import Pipeline, unavailable
from polystage.cluster.core.errors import ServerError, Unavailable
from polystage.cluster.frontend.admission import Admission
from polystage.cluster.tasks.handler import Handler
from polystage.cluster.tasks.registry import open_handler
from polystage.platforms.errors import PolystageError

_FIRST_QUESTION = "What is the capital of France?"
_RETRY = 30  # seconds
RouteOf = Callable[[str, Handler[Any] | None], str]  # where a model with this task and handler is asked
# One at a time: transformers imports its parts lazily, and that is not safe on two threads at once.
_OPENING = ThreadPoolExecutor(1)


class ServedModel:
    def __init__(
        self, info: ModelInfo, deployment: DeploymentClient, route_of: RouteOf, report: Callable[[], None]
    ) -> None:
        """``report`` tells the supervisor of a change."""
        plan, stage = info.plan, info.plan.main
        self.name, self.task, self.created = plan.model, plan.task, info.created
        self.max_model_len = stage.limits.max_model_len if stage.kind == "token" else None
        self.at_once = stage.limits.max_num_seqs * stage.engines
        self.pipeline = Pipeline(info, deployment)
        self.admission = Admission(self.at_once + plan.options.max_queued_requests)
        self.opening = self._open()
        self.first_request: FirstRequest | None = None  # if it was this ingress that made it
        self.failure: str | None = None  # why it could not be opened, or did not answer that request
        self._route_of, self._report = route_of, report
        self._starting = asyncio.create_task(self._start())
        self._jobs: asyncio.Task[None] | None = None

    @property
    def route(self) -> str:
        return self._route_of(self.task, self.opening.result() if self.opened else None)

    @property
    def opened(self) -> bool:
        return self.opening.done() and not self.opening.cancelled() and not self.opening.exception()

    @property
    def open_requests(self) -> int:
        """Those that need this version's ranks. One that waits for a stored job does not: the next version runs it."""
        return 0 if self.opened and self.opening.result().has_jobs else self.admission.count

    @property
    def handler(self) -> Any:
        """Of the class that its task has in the registry. Jobs can be made and asked about while the ranks load."""
        info = self.pipeline.info
        if not self.opened:
            state = "failed" if self.failure else "starting"
            raise Unavailable(f"{self.name} is {state}. {self.failure or 'Try again shortly.'}")
        if not (info.first_request or info.replaces or self.opening.result().has_jobs):
            raise unavailable(self.pipeline.status())
        return self.opening.result()

    def run_jobs(self, wanted: bool) -> None:
        """Those that it stops are left in the store, for another version or another ingress."""
        if wanted and not self._jobs and self.opened and self.pipeline.info.first_request:
            self._jobs = asyncio.create_task(self.handler.run_jobs())
        elif not wanted and self._jobs:
            self._jobs.cancel()
            self._jobs = None

    def stop(self) -> None:
        self._starting.cancel()
        self.run_jobs(False)

    def _open(self) -> "asyncio.Future[Handler[Any]]":
        return asyncio.get_running_loop().run_in_executor(_OPENING, open_handler, self.pipeline)

    async def _start(self) -> None:
        """A model that has answered before is opened again and again, since what is wrong may be a passing outage."""
        while True:
            try:
                handler, self.failure = await self.opening, None
                self._report()
                await self._make_first_request(handler)
            except Exception as error:
                self.failure = str(error) if isinstance(error, PolystageError) else f"{type(error).__name__}: {error}"
            self._report()
            if self.opened or not self.pipeline.info.first_request:
                return
            await asyncio.sleep(_RETRY)
            self.opening = self._open()

    async def _make_first_request(self, handler: Handler[Any]) -> None:
        """One that the ranks fail is an obstacle to a launch, but a server that stays up tries again."""
        pipeline = self.pipeline
        while not (pipeline.info.first_request or self.first_request):
            starting = any(each.state == "starting" for each in pipeline.info.replicas)
            if starting or pipeline.status().stages_state != "ready" or not pipeline.deployment.is_first:
                await pipeline.deployment.next_change()
                continue
            try:
                answer = await handler.warm_up(_FIRST_QUESTION)
                self.first_request, self.failure = FirstRequest(_FIRST_QUESTION, answer), None
            except ServerError as error:
                self.failure = str(error)
                self._report()
                await asyncio.sleep(_RETRY)
