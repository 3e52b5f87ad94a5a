"""``/v1/videos``: its body, and a job as OpenAI's video object."""

import functools
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator

from polystage.cluster.core.errors import RequestError
from polystage.cluster.frontend.served_model import ServedModel
from polystage.cluster.protocols.endpoint import BatchLine, TaskEndpoint, TaskRequest
from polystage.cluster.protocols.sse import compact
from polystage.cluster.storage.job_store import Job
from polystage.cluster.storage.provenance import outdated
from polystage.cluster.tasks.video.inputs import VideoInput, parsed_if_json

if TYPE_CHECKING:
    from polystage.cluster.tasks.video.handler import VideoHandler


def _reference(given: Any) -> Any:
    given = parsed_if_json(given)
    for key in ("image_url", "video_url", "url"):
        given = given[key] if isinstance(given, dict) and key in given else given
    if not isinstance(given, str | bytes):
        raise ValueError('must be a file, a URL, or an object such as {"image_url": URL}')
    return given


_Reference = Annotated[Any, BeforeValidator(_reference)]  # a URL, or the bytes of an upload


class VideoRequest(VideoInput, TaskRequest):
    input_reference: _Reference = None
    image_reference: _Reference = None
    video_reference: _Reference = None


def describe(handler: "VideoHandler", job: Job) -> dict[str, Any]:
    params = handler.params_of(job)
    video, seconds = params.video, params.video.frames / params.fps
    return {
        "id": job.id,
        "object": "video",
        "model": handler.pipeline.plan.model,
        "status": job.status,
        "progress": int(100 * handler.progress(job)),
        "prompt": params.prompt,
        "seconds": f"{seconds:g}",
        "size": f"{video.width}x{video.height}",
        "created_at": int(job.created_at),
        "completed_at": job.ended_at and int(job.ended_at),
        "expires_at": job.expires_at and int(job.expires_at),
        "remixed_from_video_id": None,
        "error": job.error,
        "waiting_for": handler.waiting_for(job) if job.status == "queued" else None,
        "warnings": params.warnings,
        "seed": video.seed,
        "fps": int(params.fps) if params.fps == int(params.fps) else params.fps,
        "num_frames": video.frames,
        "frames_ready": handler.frames_ready(job),
        "duration_s": seconds,
        "media_type": "video/mp4",
        "file_name": f"{job.id}.mp4",
        "inference_time_s": job.ended_at and job.started_at and job.ended_at - job.started_at,
    }


async def _complete(model: ServedModel, body: VideoRequest, line: BatchLine) -> bytes:
    """A rerun finds the job by its name, and so carries on from its last chunk."""
    handler: VideoHandler = model.handler
    while True:
        job = await handler.create(body, line.job_name)
        line.clean_up = functools.partial(handler.jobs.delete, job)
        try:
            job = await handler.wait(job)
        except RequestError as error:
            if error.from_storage:  # the job has failed for good, but the line has not
                await handler.jobs.delete(job)
            raise
        if not outdated([job.fingerprint], [model.pipeline.fingerprint]):
            break
        await handler.jobs.delete(job)  # another model finished it before the line got its row
    with (await handler.content(job.id))[1] as file:
        return compact(describe(handler, job) | await line.save("mp4", file)).encode()


VIDEOS = TaskEndpoint("/v1/videos", VideoRequest, "video", _complete)
