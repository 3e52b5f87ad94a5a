"""The routes of a video model."""

import asyncio
import contextlib
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from fastapi.responses import JSONResponse, RedirectResponse, Response
from pydantic import ValidationError

from polystage.cluster.core.errors import InvalidRequest, RequestError
from polystage.cluster.core.schema import validation_error
from polystage.cluster.frontend.frontend import Frontend
from polystage.cluster.frontend.served_model import ServedModel
from polystage.cluster.http.downloads import Download
from polystage.cluster.protocols.openai.errors import status_of
from polystage.cluster.protocols.openai.listing import Order, listing
from polystage.cluster.protocols.openai.video import VIDEOS, VideoRequest, describe
from polystage.cluster.storage.job_store import Job
from polystage.cluster.tasks.video.inputs import MOST_FRAMES, MOST_REFERENCE_BYTES, REFERENCES

_POLL_MS = 500
_MULTIPART, _FORM = "multipart/form-data", "application/x-www-form-urlencoded"
# FastAPI cannot work out a body that may be JSON or a form.
_SCHEMA = {"schema": VideoRequest.model_json_schema()}
_DESCRIBED = {"requestBody": {"required": True, "content": {"application/json": _SCHEMA, _MULTIPART: _SCHEMA}}}


def video_routes(frontend: Frontend) -> APIRouter:
    routes = APIRouter(prefix=VIDEOS.url)

    def job_response(model: ServedModel, job: Job) -> Response:
        return JSONResponse(describe(model.handler, job), headers={"openai-poll-after-ms": str(_POLL_MS)})

    async def create_job(request: Request, owner: contextlib.ExitStack | None = None) -> tuple[ServedModel, Job]:
        frontend.models_for_task(VIDEOS.task)
        body = await _body(request)
        model = frontend.admit(VIDEOS.task, body.model)
        return model, await model.handler.create(body, owner=owner)

    async def find_job(name: str) -> tuple[ServedModel, Job]:
        """With whichever model has it."""
        errors = []
        for model in frontend.models_for_task(VIDEOS.task):
            try:
                return model, await model.handler.jobs.get(name)
            except RequestError as error:
                errors.append(error)
        raise max(errors, key=status_of)

    @routes.post("", openapi_extra=_DESCRIBED)
    async def create(request: Request) -> Response:
        return job_response(*await create_job(request))

    @routes.post("/sync", openapi_extra=_DESCRIBED)
    async def create_and_wait(request: Request) -> Response:
        """The job lasts only as long as the request, even if the server is killed."""
        with contextlib.ExitStack() as owner:
            model, job = await create_job(request, owner)
            try:
                await model.handler.wait(job)
                return Download((await model.handler.content(job.id))[1], "video/mp4", f"{job.id}.mp4", job.id)
            finally:
                await asyncio.shield(model.handler.jobs.delete(job))

    @routes.get("")
    async def videos(
        after: str | None = None, limit: Annotated[int, Query(ge=0, le=100)] = 20, order: Order = "desc"
    ) -> dict[str, Any]:
        every, start = frontend.models_for_task(VIDEOS.task), (await find_job(after))[1] if after else None
        handlers = [each.handler for each in [each for each in every if each.opened] or every]
        jobs = [(job, each) for each in handlers for job in await each.jobs.page(start, limit + 1, order == "desc")]
        jobs.sort(key=lambda pair: (pair[0].created_at, pair[0].id), reverse=order == "desc")
        return listing([describe(handler, job) for job, handler in jobs], limit)

    @routes.get("/{name}")
    async def video(name: str) -> Response:
        return job_response(*await find_job(name))

    @routes.delete("/{name}")
    async def delete(name: str) -> dict[str, Any]:
        model, job = await find_job(name)
        await model.handler.jobs.delete(job)
        return {"id": name, "object": "video.deleted", "deleted": True}

    @routes.get("/{name}/content")
    async def content(
        request: Request,
        name: str,
        variant: Literal["video", "preview", "thumbnail", "spritesheet"] = "video",
        chunks: Annotated[int | None, Query(ge=1)] = None,
    ) -> Response:
        wanted = {"video": 0, "thumbnail": 1}.get(variant, chunks or MOST_FRAMES)
        job, file = await (await find_job(name))[0].handler.content(name, wanted)
        if variant == "video":
            return Download(file, "video/mp4", f"{job.id}.mp4", job.id)
        if variant == "preview":
            # Each new chunk moves every byte, so a player that reads in ranges is sent to a length that stays.
            length, ranged = job.done if job.ended else min(wanted, job.done), "range" in request.headers
            if ranged and length != chunks:
                file.close()
                return RedirectResponse(f"content?variant=preview&chunks={length}")
            return Download(file, "video/mp4", f"{job.id}.mp4", f"{job.id}-{job.fingerprint}-{length}")
        from polystage.cluster.media.mp4 import spritesheet, thumbnail

        draw, kind = (thumbnail, "image/webp") if variant == "thumbnail" else (spritesheet, "image/jpeg")
        with file:
            return Response(await asyncio.to_thread(draw, file), media_type=kind)

    return routes


async def _body(request: Request) -> VideoRequest:
    try:
        kind = request.headers.get("content-type", "").lower()
        # curl -d calls whatever it sends a form.
        form = kind.startswith(_MULTIPART) or (kind.startswith(_FORM) and not (await request.body()).startswith(b"{"))
        return VideoRequest.model_validate(await _form(request) if form else await request.json())
    except ValidationError as error:
        raise validation_error(error.errors()) from None
    except (ValueError, RecursionError):
        raise InvalidRequest("The body must be a form, or a JSON object sent as application/json.") from None


async def _form(request: Request) -> dict[str, Any]:
    """OpenAI's clients spell a list's field ``name[]``, and an object's ``name[key]``."""
    fields: dict[str, Any] = {}
    async with request.form(max_files=len(REFERENCES), max_part_size=2 * MOST_REFERENCE_BYTES) as form:
        for key, given in form.multi_items():
            name, *path = (each.removesuffix("]") for each in key.split("[", 2))
            value = given if isinstance(given, str) else await given.read(MOST_REFERENCE_BYTES + 1)
            if isinstance(value, bytes) and not 0 < len(value) <= MOST_REFERENCE_BYTES:
                raise InvalidRequest(
                    f"{name[:100]} must be a file of 1 byte to {MOST_REFERENCE_BYTES >> 20} MiB.", name[:100]
                )
            holder, slot = fields, name
            if path and path[0] and isinstance(fields.setdefault(name, {}), dict):
                holder, slot = fields[name], path[0]
            if path and not path[-1] and isinstance(holder.setdefault(slot, []), list):
                holder[slot].append(value)
            elif value != "":
                holder[slot] = value
    return fields
