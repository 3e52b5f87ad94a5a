"""The task of a video model: it takes requests as jobs, runs them, and says how they stand."""

import asyncio
import contextlib
import dataclasses
import io
import tempfile
import time
from pathlib import Path
from typing import IO

from PIL import Image

from polystage.cluster.client.pipeline import Pipeline
from polystage.cluster.core.errors import Conflict, InternalError, InvalidRequest, RequestError, Unavailable
from polystage.cluster.core.request_context import current_request, log
from polystage.cluster.media.fetch import Fetcher
from polystage.cluster.storage.database import on_disk
from polystage.cluster.storage.job_queue import JobQueue
from polystage.cluster.storage.job_store import Job, JobStore
from polystage.cluster.storage.provenance import CHANGED, outdated
from polystage.cluster.storage.threads import closed_on_a_thread, run_to_completion
from polystage.cluster.tasks.handler import Handler
from polystage.cluster.tasks.run_input import Reporter, RunInput, as_url
from polystage.cluster.tasks.video.inputs import MOST_REFERENCE_BYTES, REFERENCES, VideoInput
from polystage.cluster.tasks.video.job_params import JobParams, check_video_params, make_job_params, truncation_warnings
from polystage.cluster.tasks.video.reference import Reference
from polystage.cluster.tasks.video.render import REFERENCE, Render, open_video
from polystage.models.model import Model
from polystage.models.video import DenoiseParams, VideoParams
from polystage.placement.options import Options
from polystage.platforms.cards import GIB
from polystage.platforms.errors import PolystageError

_KIND = "video"


class VideoHandler(Handler[VideoInput]):
    has_jobs = True

    def __init__(self, pipeline: Pipeline, model: Model) -> None:
        super().__init__(pipeline, model)
        assert model.video_pipeline
        options = self._options = pipeline.plan.options
        self._video_pipeline, self._tokens = model.video_pipeline, model.video_pipeline.tokenizer()
        self._fetcher = Fetcher(options)
        self._reading = asyncio.Semaphore(2)  # references, each of which may take gigabytes as it is decoded
        store = JobStore.of(options, _KIND, lambda: [pipeline.plan.stored_name])
        self.jobs = JobQueue(
            store, self._render, self._slots, self.waiting_for, announce=lambda: pipeline.deployment.jobs_changed()
        )
        self.jobs.store.open_jobs()  # a store that cannot be read stops the launch
        with contextlib.suppress(RequestError):  # a full one does not, or nobody could delete from it
            self.jobs.store.sweep()

    async def run_jobs(self) -> None:
        self.pipeline.main.backlog = lambda: self.jobs.waiting  # versions may share a stage, and only one runs jobs
        with self.pipeline.deployment.watching_jobs(self.jobs.wake):
            await self.jobs.run()

    async def warm_up(self, question: str) -> str:
        """The least video there is, from a picture, so that it goes through every stage and the disk."""
        video_pipeline, picture = self._video_pipeline, io.BytesIO()
        Image.new("RGB", (1, 1)).save(picture, "PNG")
        video = VideoParams(
            video_pipeline.grid, video_pipeline.grid, 1, 0, DenoiseParams((1,) * len(video_pipeline.recipe.steps), 1)
        )
        request = JobParams(question, "", video, video_pipeline.fps, "image_reference", []).as_json()
        async with closed_on_a_thread() as stack:
            folder = await run_to_completion(
                lambda: stack.enter_context(tempfile.TemporaryDirectory(prefix="polystage-"))
            )
            store = JobStore(Path(folder), _KIND, lambda: [""], 60, GIB)
            job = await run_to_completion(store.add, request, {REFERENCE: picture.getvalue()}, 1)
            await Render(job, store, self.pipeline, video_pipeline, self._tokens).run()
        return f"one frame of {video.width}x{video.height}"

    async def create(
        self, given: VideoInput, name: str | None = None, owner: contextlib.ExitStack | None = None
    ) -> Job:
        """Check a request in full, and queue it. A job can wait for as long as a start or a restart takes.

        ``name`` and ``owner`` are as for ``JobStore.add``.
        """
        self.pipeline.check_alive()
        field, *others = [each for each in REFERENCES if getattr(given, each)] or [""]
        if others:
            raise InvalidRequest(f"{field} and {others[0]} are both given. Send one.", others[0])
        seed = self.pipeline.seeds.getrandbits(53)
        params, files = make_job_params(given, self._video_pipeline, self._options.video_size, field or None, seed), {}
        warnings = await asyncio.to_thread(truncation_warnings, params, self._video_pipeline, self._tokens)
        if source := field and getattr(given, field):
            data = (
                source if isinstance(source, bytes) else await self._fetcher.fetch(source, MOST_REFERENCE_BYTES, field)
            )
            async with self._reading:
                warnings += await asyncio.to_thread(self._check_reference, data, params)
            files[REFERENCE] = data
        params = dataclasses.replace(params, warnings=params.warnings + warnings)
        most = self.pipeline.plan.main.replicas + self._options.max_queued_requests
        return await self.jobs.add(params.as_json(), files, most, current_request(), name, owner)

    async def wait(self, job: Job) -> Job:
        """Until it is completed, by any ingress and any version. It waits for a model that is away, for a time."""
        last_alive = time.monotonic()
        while not (job := await self.jobs.get(job.id)).ended:
            try:
                self.pipeline.check_alive()
                last_alive = time.monotonic()
            except Unavailable:
                if time.monotonic() - last_alive > self.pipeline.plan.options.recovery_timeout:
                    raise
            if job.status == "queued" and not self.pipeline.deployment.state.updating:  # one may have lowered the limit
                limit = self.pipeline.latest().model.plan.options.video_size
                check_video_params(self.params_of(job).video, self._video_pipeline, limit)
            await asyncio.sleep(0.1)
        if job.error:
            raise InternalError(job.error["message"], code=job.error["code"])
        return job

    async def content(self, name: str, chunks: int = 0) -> tuple[Job, IO[bytes]]:
        """Its video. Until there is one, up to so many of its finished ``chunks`` will do."""
        job = await self.jobs.get(name)
        if job.error:
            raise Conflict(f"The video failed. {job.error['message']}", code=job.error["code"])
        if job.status != "completed" and not (chunks and job.done):
            remedy = "Try again when frames_ready is above 0." if chunks else "Wait, or ask for variant=preview."
            raise Conflict(f"The video is {job.status}. {remedy}", code="not_ready")
        try:
            return job, await asyncio.to_thread(open_video, job, self.jobs.store.folder(job), min(chunks, job.done))
        except RequestError:
            if (now := await self.jobs.get(name)).status == job.status and now.done >= job.done:
                raise
            return await self.content(name, chunks)  # it ended or started again meanwhile, and its parts have gone

    @staticmethod
    def params_of(job: Job) -> JobParams:
        return JobParams.from_json(job.request)

    def progress(self, job: Job) -> float:
        """From 0 to 1. A chunk counts half when it is denoised and half when it is stored."""
        denoised, total = max(job.reached, job.done), self._video_pipeline.chunks(self.params_of(job).video)
        return 1.0 if job.status == "completed" else min(0.99, (denoised + job.done) / 2 / total)

    def frames_ready(self, job: Job) -> int:
        return min(JobParams.from_json(job.request).video.frames, job.done * self._video_pipeline.chunk_frames)

    @classmethod
    def read_question(cls, question: RunInput, model: Model, options: Options) -> VideoInput:
        name = model.source.name
        question.check_settings(name, video=True, images=True)
        if question.file_format not in ("", "mp4"):
            raise PolystageError(f"{name} gives MP4 video. Name a file for it, such as -o out.mp4.")
        if question.max_tokens is not None or question.temperature is not None:
            raise PolystageError(f"{name} gives video. Leave out --max-tokens and --temperature.")
        if len(question.images) + bool(question.video) > 1:
            raise PolystageError("A video starts from one picture or one video. Give only one.")
        fields = {key: getattr(question, key) for key in ("prompt", "seed", "size", "num_frames", "extra_params")}
        fields["image_reference"] = as_url(question.images[0]) if question.images else None
        fields["video_reference"] = question.video and as_url(question.video)
        given = VideoInput.model_validate({key: value for key, value in fields.items() if value is not None})
        assert model.video_pipeline
        make_job_params(given, model.video_pipeline, options.video_size)
        return given

    async def answer(self, given: VideoInput, reporter: Reporter) -> bytes:
        job = await self.create(given)
        for warning in job.request["warnings"]:
            reporter.warn(warning)
        while not (job := await self.jobs.get(job.id)).ended:
            reporter.progress("making the video", self.progress(job))
            await asyncio.sleep(0.1)
        with (await self.content(job.id))[1] as file:
            return file.read()

    def _check_reference(self, data: bytes, params: JobParams) -> list[str]:
        """Read all of a reference that its job will, and give any warnings."""
        reference = Reference(data, params, self._video_pipeline)
        for _ in reference.runs():
            pass
        return reference.warnings

    def _slots(self) -> int:
        """A job for each denoiser that could get on with it."""
        if self.pipeline.status().stages_state != "ready":
            return 0
        return self.pipeline.ready_replicas

    def waiting_for(self, job: Job) -> str | None:
        try:
            check_video_params(JobParams.from_json(job.request).video, self._video_pipeline, self._options.video_size)
        except RequestError as error:
            return str(error)
        return self.pipeline.status().detail

    def _begin(self, job: Job) -> Job:
        """From its first chunk, if another model made those that it has. It blocks."""
        store, params, fingerprint = self.jobs.store, JobParams.from_json(job.request), self.pipeline.fingerprint
        if job.done and outdated([job.fingerprint], [fingerprint]):
            cause = f"The model now has {CHANGED} than those that began this video"
            with on_disk(store.folder(job)):
                if params.reference and not (store.folder(job) / REFERENCE).exists():  # version 2 did not keep it
                    raise InvalidRequest(
                        f"{cause}, and its {params.reference} is gone. Ask again.", code="model_changed"
                    )
            job = store.start_again(
                job, {"warnings": [*params.warnings, f"{cause}, so it started again."]}, [REFERENCE]
            )
            log(current_request(), "job started again", job=job.id, text=cause)
        store.begin(job, fingerprint)
        return job

    async def _render(self, job: Job) -> None:
        job = await run_to_completion(self._begin, job)
        await Render(job, self.jobs.store, self.pipeline, self._video_pipeline, self._tokens).run()
