"""One served model: its intake and its pipeline, and whether they can take a request now."""

import asyncio
import contextlib
import time
from typing import TYPE_CHECKING, NamedTuple, cast

from polystage.actors.messages import Progress
from polystage.cluster.admission import Admission
from polystage.cluster.api.errors import ApiError
from polystage.cluster.api.schema import ChatRequest, CompletionRequest, TextRequest
from polystage.cluster.api.speech_schema import SpeechRequest
from polystage.cluster.api.video_schema import VideoRequest
from polystage.cluster.jobs.store import Job
from polystage.cluster.pipeline import Pipeline
from polystage.cluster.text.answer import Answers
from polystage.placement.plan import Plan
from polystage.platforms.errors import PolystageError

if TYPE_CHECKING:
    from polystage.cluster.speech.speaker import Speaker
    from polystage.cluster.speech.utterance import Utterance
    from polystage.cluster.text.intake import Intake
    from polystage.cluster.video.studio import Studio

_FIRST_QUESTION = "What is the capital of France?"
_ROUTES = {
    ChatRequest: "chat/completions",
    CompletionRequest: "completions",
    SpeechRequest: "audio/speech",
    VideoRequest: "videos",
}
_GIVES = {"audio/speech": "speech", "videos": "video"}  # the other routes give text


class Proof(NamedTuple):
    """The first request that went all the way through."""

    question: str
    answer: str
    route: str  # under /v1


class Status(NamedTuple):
    state: str  # a replica's, or "draining"
    detail: str | None  # why it is not ready
    obstacle: str | None  # why a launch should give up
    progress: Progress
    proof: Proof | None
    notes: list[str]
    news: list[tuple[float, str]]


def _intake(pipeline: Pipeline) -> "Intake | Speaker | Studio":
    # Torch is imported while the ranks start, not before.
    from polystage.models.registry import open_model
    from polystage.platforms.cpu.mkl import settle_mkl

    settle_mkl()
    model = open_model(*pipeline.plan.origin)
    if model.speech:
        from polystage.cluster.speech.speaker import Speaker

        return Speaker(pipeline, model.speech)
    if model.film:
        from polystage.cluster.video.studio import Studio

        return Studio(pipeline, model.film)
    from polystage.cluster.text.intake import Intake

    return Intake(pipeline, model)


class Service:
    def __init__(self, plan: Plan) -> None:
        stage = plan.main
        self.name = plan.model
        self.created = int(time.time())
        self.max_model_len = stage.limits.max_model_len if stage.kind == "token" else None
        self.pipeline = Pipeline(plan)
        self.admission = Admission(stage.limits.max_num_seqs * stage.data_parallel + plan.options.max_queued_requests)
        self.intake = asyncio.create_task(asyncio.to_thread(_intake, self.pipeline))
        self._route: str | None = None
        self._proof: Proof | None = None
        self._failure: str | None = None
        self._life = asyncio.create_task(self._live())

    @property
    def status(self) -> Status:
        pipeline = self.pipeline
        state, detail = pipeline.weakest().state, pipeline.weakest().detail
        if self._failure:
            state, detail = "failed", self._failure
        elif self.admission.draining:
            state, detail = "draining", None
        elif self._proof is None and state == "ready":
            state = "starting"
        # A launch needs every replica and has someone watching, where a running service needs one and keeps trying.
        obstacle = self._failure or next((each.obstacle for each in pipeline.replicas if each.obstacle), None)
        return Status(state, detail, obstacle, pipeline.progress, self._proof, pipeline.notes, list(pipeline.news))

    def stop(self) -> None:
        self._life.cancel()
        self.pipeline.stop()

    def check_name(self, name: str) -> None:
        if name != self.name:
            message = f"The model {name[:200]} does not exist. This server has {self.name}."
            raise ApiError(message, "model", 404, "model_not_found")

    async def accept(self, body: TextRequest) -> Answers:
        """Check a request in full. Whatever is wrong with it is raised here, before any reply has begun."""
        intake = self.text(body.model)
        await self._served_by(intake.stages(body))
        return await intake.prepare(body)

    def text(self, name: str | None) -> "Intake":
        self.check_name(name or self.name)
        return cast("Intake", self._giving("text"))

    async def speak(self, body: SpeechRequest) -> "Utterance":
        """The same, for speech."""
        self.check_name(body.model or self.name)
        await self._served_by(self.speaker.stages(body))
        return await self.speaker.prepare(body)

    @property
    def speaker(self) -> "Speaker":
        return cast("Speaker", self._giving("speech"))

    async def film(self, body: VideoRequest) -> Job:
        """Check a request in full, and queue it. A job can wait for as long as a start or a restart takes."""
        self.check_name(body.model or self.name)
        self.check_prospects()
        return await self.studio.create(body)

    def check_prospects(self) -> None:
        if self.status.state in ("failed", "unplaced"):
            raise self._unavailable()

    @property
    def studio(self) -> "Studio":
        return cast("Studio", self._giving("video"))

    def _giving(self, wanted: str) -> "Intake | Speaker | Studio":
        """Stored videos can be asked about while the model is still loading."""
        if self._route is None or (self._proof is None and wanted != "video"):
            raise self._unavailable()
        if wanted != (gives := _GIVES.get(self._route, "text")):
            raise ApiError(f"{self.name} gives {gives}, not {wanted}. Use /v1/{self._route}.", "model")
        return self.intake.result()

    def _unavailable(self) -> ApiError:
        status = self.status
        return ApiError(f"{self.name} is {status.state}. {status.detail or 'Try again shortly.'}", status=503)

    async def _served_by(self, stages: list[str]) -> None:
        """Wait for those of them that are restarting. The others' troubles are not this request's."""

        async def recovery() -> None:
            while self.pipeline.weakest(stages).state == "restarting":
                await self.pipeline.next_change()

        if self.pipeline.weakest(stages).state == "restarting":
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(recovery(), self.pipeline.plan.options.recovery_timeout)
        if (weakest := self.pipeline.weakest(stages)).state != "ready":
            raise ApiError(f"{self.name} is {weakest.state}. {weakest.detail or 'Try again shortly.'}", status=503)

    async def _live(self) -> None:
        pipeline = self.pipeline
        try:
            intake = await self.intake
            self._route = route = _ROUTES[type(intake.ask("a"))]
            while pipeline.weakest().state != "ready" or any(each.state == "starting" for each in pipeline.replicas):
                await pipeline.next_change()
            self._proof = Proof(_FIRST_QUESTION, await intake.prove(_FIRST_QUESTION), route)
            if route == _ROUTES[VideoRequest]:
                await self.studio.jobs.run()
        except Exception as error:
            self._failure = str(error) if isinstance(error, PolystageError) else f"{type(error).__name__}: {error}"
            pipeline.stop()
