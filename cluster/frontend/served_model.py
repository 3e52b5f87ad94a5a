"""One served model: its intake and its pipeline, and whether they can take a request now."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from polystage.actors.protocol.messages import Progress
from polystage.actors.supervisor.placer import Placer
from polystage.cluster.client.metrics import Metrics
from polystage.cluster.client.pipeline import Pipeline
from polystage.cluster.core.errors import InternalError, RequestError, ServerError, Unavailable
from polystage.cluster.frontend.admission import Admission
from polystage.cluster.protocols.openai.generate_schema import CompletionRequest, TextRequest
from polystage.cluster.protocols.openai.speech_schema import SpeechRequest
from polystage.cluster.protocols.openai.video_schema import VideoRequest
from polystage.cluster.storage.job_store import Job
from polystage.cluster.storage.provenance import fingerprint_of
from polystage.cluster.tasks.generate.choices import Answers
from polystage.placement.plan import Plan
from polystage.platforms.errors import PolystageError

if TYPE_CHECKING:
    from polystage.cluster.tasks.generate.input_processor import InputProcessor
    from polystage.cluster.tasks.speech.service import SpeechService
    from polystage.cluster.tasks.speech.utterance import Utterance
    from polystage.cluster.tasks.video.service import VideoService

_FIRST_QUESTION = "What is the capital of France?"
_PROVE_AGAIN = 30  # seconds
_ROUTES = {"text": "chat/completions", "speech": "audio/speech", "video": "videos"}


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


def _intake(pipeline: Pipeline) -> "InputProcessor | SpeechService | VideoService":
    # Torch is imported while the ranks start, not before.
    from polystage.models.registry import open_model
    from polystage.platforms.cpu.mkl import warm_up_mkl

    warm_up_mkl()
    model = open_model(*pipeline.plan.origin)
    pipeline.fingerprint = fingerprint_of(model, pipeline.plan.options)
    if model.speech:
        from polystage.cluster.tasks.speech.service import SpeechService

        return SpeechService(pipeline, model.speech)
    if model.video_pipeline:
        from polystage.cluster.tasks.video.service import VideoService

        return VideoService(pipeline, model.video_pipeline)
    from polystage.cluster.tasks.generate.input_processor import InputProcessor

    return InputProcessor(pipeline, model)


# One at a time: transformers imports its parts lazily, and that is not safe on two threads at once.
_OPENING = ThreadPoolExecutor(1)


class ServedModel:
    def __init__(self, plan: Plan, placer: Placer, metrics: Metrics) -> None:
        stage = plan.main
        self.name, self.task, self.route = plan.model, plan.task, _ROUTES[plan.task]
        self.created = int(time.time())
        self.max_model_len = stage.limits.max_model_len if stage.kind == "token" else None
        self.at_once = stage.limits.max_num_seqs * stage.data_parallel
        self.pipeline = Pipeline(plan, placer, metrics)
        self.admission = Admission(self.at_once + plan.options.max_queued_requests)
        self.intake = asyncio.get_running_loop().run_in_executor(_OPENING, _intake, self.pipeline)
        self._proof: Proof | None = None
        self._failure: str | None = None
        self._life = asyncio.create_task(self._live())

    @property
    def status(self) -> Status:
        pipeline = self.pipeline
        state, detail = pipeline.weakest().state, pipeline.weakest().detail
        if self._failure:
            state, detail = "failed", self._failure
        elif self._proof is None and state == "ready":
            state = "starting"
        # A launch needs every replica and has someone watching, where a running service needs one and keeps trying.
        obstacle = self._failure or next((each.obstacle for each in pipeline.replicas if each.obstacle), None)
        news = list(pipeline.news)
        return Status(self.name, state, detail, obstacle, pipeline.progress, self._proof, pipeline.notes, news)

    def describe(self) -> dict[str, Any]:
        status = self.status
        first = status.proof and {"prompt": status.proof.question, "answer": status.proof.answer}
        live = {"state": status.state, "detail": status.detail, "route": f"/v1/{self.route}", "first_request": first}
        return self.pipeline.describe() | live

    def stop(self) -> None:
        self._life.cancel()
        self.pipeline.stop()

    async def accept(self, body: TextRequest) -> Answers:
        """Check a request in full. Whatever is wrong with it is raised here, before any reply has begun."""
        await self._served_by(self.text.stages(body))
        return await self.text.prepare(body)

    @property
    def text(self) -> "InputProcessor":
        return cast("InputProcessor", self._opened(proven=True))

    async def speak(self, body: SpeechRequest) -> "Utterance":
        """The same, for speech."""
        await self._served_by(self.speaker.stages(body))
        return await self.speaker.prepare(body)

    @property
    def speaker(self) -> "SpeechService":
        return cast("SpeechService", self._opened(proven=True))

    async def video_pipeline(
        self, body: VideoRequest, name: str | None = None, owner: contextlib.ExitStack | None = None
    ) -> Job:
        """Check a request in full, and queue it. A job can wait for as long as a start or a restart takes."""
        if self._is_away:
            raise self._unavailable()
        return await self.studio.create(body, name, owner)

    async def filmed(self, job: Job) -> Job:
        """Wait for it to be completed, and as any request in flight does, for a model that is away."""
        last_up = time.monotonic()
        while not (job := await self.studio.jobs.get(job.id)).ended:
            if not self._is_away:
                last_up = time.monotonic()
            elif time.monotonic() - last_up > self.pipeline.plan.options.recovery_timeout:
                raise self._unavailable()
            await asyncio.sleep(0.1)
        if job.error:
            raise InternalError(job.error["message"], code=job.error["code"])
        return job

    @property
    def _is_away(self) -> bool:
        return self.status.state in ("failed", "unplaced")

    @property
    def studio(self) -> "VideoService":
        """Stored videos can be asked about while the model is still loading."""
        return cast("VideoService", self._opened(proven=False))

    @property
    def opened(self) -> bool:
        return self.intake.done() and not self.intake.cancelled() and not self.intake.exception()

    def _opened(self, proven: bool) -> "InputProcessor | SpeechService | VideoService":
        if not self.opened or (proven and self._proof is None):
            raise self._unavailable()
        return self.intake.result()

    def _unavailable(self) -> RequestError:
        status = self.status
        return Unavailable(f"{self.name} is {status.state}. {status.detail or 'Try again shortly.'}")

    async def _served_by(self, stages: list[str]) -> None:
        """Wait for those of them that are restarting. The others' troubles are not this request's."""

        async def recovery() -> None:
            while self.pipeline.weakest(stages).state == "restarting":
                await self.pipeline.next_change()

        if self.pipeline.weakest(stages).state == "restarting":
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(recovery(), self.pipeline.plan.options.recovery_timeout)
        if (weakest := self.pipeline.weakest(stages)).state != "ready":
            raise Unavailable(f"{self.name} is {weakest.state}. {weakest.detail or 'Try again shortly.'}")

    async def _prove(self, intake: "InputProcessor | SpeechService | VideoService") -> None:
        """A first request that the ranks fail is an obstacle to a launch, but a server that stays up tries again."""
        pipeline = self.pipeline
        while self._proof is None:
            while pipeline.weakest().state != "ready" or any(each.state == "starting" for each in pipeline.replicas):
                await pipeline.next_change()
            try:
                self._proof, self._failure = Proof(_FIRST_QUESTION, await intake.prove(_FIRST_QUESTION)), None
            except ServerError as error:
                self._failure = str(error)
                await asyncio.sleep(_PROVE_AGAIN)

    async def _live(self) -> None:
        pipeline = self.pipeline
        try:
            intake = await self.intake
            if isinstance(intake.ask("a"), CompletionRequest):
                self.route = "completions"
            await self._prove(intake)
            if self.task == "video":
                await self.studio.jobs.run()
        except Exception as error:
            self._failure = str(error) if isinstance(error, PolystageError) else f"{type(error).__name__}: {error}"
            pipeline.stop()
