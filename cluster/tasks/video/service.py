"""A video model's service: it takes requests as jobs, runs them, and says how they stand."""

import asyncio
import contextlib
import dataclasses
import io
import tempfile
from pathlib import Path
from typing import IO, Any

from PIL import Image

from polystage.cluster.client.pipeline import Pipeline
from polystage.cluster.core.errors import Conflict, InvalidRequest, RequestError
from polystage.cluster.core.request_context import current_request, log
from polystage.cluster.media.fetch import Fetcher
from polystage.cluster.protocols.openai.video_schema import MOST_REFERENCE_BYTES, REFERENCES, VideoRequest
from polystage.cluster.storage.database import on_disk
from polystage.cluster.storage.job_queue import JobQueue
from polystage.cluster.storage.job_store import Job, JobStore
from polystage.cluster.storage.provenance import CHANGED, outdated
from polystage.cluster.storage.threads import closed_on_a_thread, to_its_end
from polystage.cluster.tasks.video.job_params import Brief, check_shot, cut_prompts, read_brief
from polystage.cluster.tasks.video.reference import Reference
from polystage.cluster.tasks.video.render import REFERENCE, Render, watchable
from polystage.models.video import DenoiseParams, VideoParams, VideoPipeline
from polystage.platforms.cards import GIB

_KIND = "video"


class VideoService:
    """Making one takes seconds, so do that on a thread."""

    def __init__(self, pipeline: Pipeline, video_pipeline: VideoPipeline) -> None:
        options = self._options = pipeline.plan.options
        self._pipeline, self._film, self._tokens = pipeline, video_pipeline, video_pipeline.tokenizer()
        self._fetcher = Fetcher(options)
        self._renders: dict[str, Render] = {}
        self._reading = asyncio.Semaphore(2)  # references, each of which may take gigabytes as it is decoded
        self.jobs = JobQueue(JobStore.of([pipeline.plan], _KIND), self._render, self._slots, self._hindrance)
        self.jobs.store.open_jobs()  # a store that cannot be read stops the launch
        with contextlib.suppress(RequestError):  # a full one does not, or nobody could delete from it
            self.jobs.store.sweep()
        pipeline.main.backlog = lambda: self.jobs.waiting

    def ask(self, prompt: str, **fields: Any) -> VideoRequest:
        return VideoRequest.model_validate({"prompt": prompt, **fields})

    async def prove(self, question: str) -> str:
        """The least video there is, from a picture, so that it goes through every stage and the disk."""
        video_pipeline, picture = self._film, io.BytesIO()
        Image.new("RGB", (1, 1)).save(picture, "PNG")
        shot = VideoParams(
            video_pipeline.grid, video_pipeline.grid, 1, 0, DenoiseParams((1,) * len(video_pipeline.recipe.steps), 1)
        )
        request = Brief(question, "", shot, video_pipeline.fps, "image_reference", []).as_json()
        async with closed_on_a_thread() as stack:
            folder = await to_its_end(lambda: stack.enter_context(tempfile.TemporaryDirectory(prefix="polystage-")))
            store = JobStore(Path(folder), _KIND, [""], 60, GIB)
            job = await to_its_end(store.add, request, {REFERENCE: picture.getvalue()}, 1)
            await Render(job, store, self._pipeline, video_pipeline, self._tokens).run()
        return f"one frame of {shot.width}x{shot.height}"

    async def create(
        self, body: VideoRequest, name: str | None = None, owner: contextlib.ExitStack | None = None
    ) -> Job:
        """``name`` and ``owner`` are as for ``JobStore.add``."""
        field, *others = [each for each in REFERENCES if getattr(body, each)] or [""]
        if others:
            raise InvalidRequest(f"{field} and {others[0]} are both given. Send one.", others[0])
        seed = self._pipeline.seeds.getrandbits(53)
        brief, files = read_brief(body, self._film, self._options.video_size, field or None, seed), {}
        warnings = await asyncio.to_thread(cut_prompts, brief, self._film, self._tokens)
        if given := field and getattr(body, field):
            data = given if isinstance(given, bytes) else await self._fetcher.fetch(given, MOST_REFERENCE_BYTES, field)
            async with self._reading:
                warnings += await asyncio.to_thread(self._try, data, brief)
            files[REFERENCE] = data
        brief = dataclasses.replace(brief, warnings=brief.warnings + warnings)
        most = self._pipeline.plan.main.data_parallel + self._options.max_queued_requests
        return await self.jobs.add(brief.as_json(), files, most, current_request(), name, owner)

    async def content(self, name: str, chunks: int = 0) -> tuple[Job, IO[bytes]]:
        """Its video. Until there is one, up to so many of its finished ``chunks`` will do."""
        job = await self.jobs.get(name)
        if job.error:
            raise Conflict(f"The video failed. {job.error['message']}", code=job.error["code"])
        if job.status != "completed" and not (chunks and job.done):
            remedy = "Try again when frames_ready is above 0." if chunks else "Wait, or ask for variant=preview."
            raise Conflict(f"The video is {job.status}. {remedy}", code="not_ready")
        try:
            return job, await asyncio.to_thread(watchable, job, self.jobs.store.folder(job), min(chunks, job.done))
        except RequestError:
            if (now := await self.jobs.get(name)).status == job.status and now.done >= job.done:
                raise
            return await self.content(name, chunks)  # it ended or started again meanwhile, and its parts have gone

    def progress(self, job: Job) -> float:
        """From 0 to 1. A chunk counts half when it is denoised and half when it is stored."""
        render, total = self._renders.get(job.id), self._film.chunks(Brief.from_json(job.request).shot)
        denoised = render.chunks if render and not job.ended else job.done
        return 1.0 if job.status == "completed" else min(0.99, (denoised + job.done) / 2 / total)

    def describe(self, job: Job) -> dict[str, Any]:
        brief = Brief.from_json(job.request)
        shot, seconds = brief.shot, brief.shot.frames / brief.fps
        return {
            "id": job.id,
            "object": "video",
            "model": self._pipeline.plan.model,
            "status": job.status,
            "progress": int(100 * self.progress(job)),
            "prompt": brief.prompt,
            "seconds": f"{seconds:g}",
            "size": f"{shot.width}x{shot.height}",
            "created_at": int(job.created_at),
            "completed_at": job.ended_at and int(job.ended_at),
            "expires_at": job.expires_at and int(job.expires_at),
            "remixed_from_video_id": None,
            "error": job.error,
            "waiting_for": self._hindrance(job) if job.status == "queued" else None,
            "warnings": brief.warnings,
            "seed": shot.seed,
            "fps": int(brief.fps) if brief.fps == int(brief.fps) else brief.fps,
            "num_frames": shot.frames,
            "frames_ready": min(shot.frames, job.done * self._film.chunk_frames),
            "duration_s": seconds,
            "media_type": "video/mp4",
            "file_name": f"{job.id}.mp4",
            "inference_time_s": job.ended_at and job.started_at and job.ended_at - job.started_at,
        }

    def _try(self, data: bytes, brief: Brief) -> list[str]:
        """Read all of a reference that its job will, and give any warnings."""
        reference = Reference(data, brief, self._film)
        for _ in reference.runs():
            pass
        return reference.warnings

    def _slots(self) -> int:
        """A job for each denoiser that could get on with it."""
        if self._pipeline.weakest().state != "ready":
            return 0
        return sum(each.shown_state == "ready" for each in self._pipeline.main.replicas)

    def _hindrance(self, job: Job) -> str | None:
        try:
            check_shot(Brief.from_json(job.request).shot, self._film, self._options.video_size)
        except RequestError as error:
            return str(error)
        return self._pipeline.weakest().detail

    def _begin(self, job: Job) -> Job:
        """From its first chunk, if another model made those that it has. It blocks."""
        store, brief, fingerprint = self.jobs.store, Brief.from_json(job.request), self._pipeline.fingerprint
        if job.done and outdated([job.fingerprint], [fingerprint]):
            cause = f"The model now has {CHANGED} than those that began this video"
            with on_disk(store.folder(job)):
                if brief.reference and not (store.folder(job) / REFERENCE).exists():  # version 2 did not keep it
                    raise InvalidRequest(
                        f"{cause}, and its {brief.reference} is gone. Ask again.", code="model_changed"
                    )
            job = store.start_again(job, {"warnings": [*brief.warnings, f"{cause}, so it started again."]}, [REFERENCE])
            log(current_request(), "job started again", job=job.id, text=cause)
        store.begin(job, fingerprint)
        return job

    async def _render(self, job: Job) -> None:
        job = await to_its_end(self._begin, job)
        render = self._renders[job.id] = Render(job, self.jobs.store, self._pipeline, self._film, self._tokens)
        try:
            await render.run()
        finally:
            del self._renders[job.id]
