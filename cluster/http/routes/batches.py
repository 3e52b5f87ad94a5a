"""The routes of files and batches."""

import asyncio
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Form, Query, UploadFile
from fastapi.responses import Response
from pydantic import Field

from polystage.cluster.batch.service import BatchService
from polystage.cluster.core.errors import InvalidRequest
from polystage.cluster.core.schema import Body, Name, Unicode
from polystage.cluster.http.downloads import Download
from polystage.cluster.protocols.openai.listing import Order, listing
from polystage.cluster.protocols.registry import ENDPOINTS

_Key = Annotated[Unicode, Field(max_length=64)]
_Value = Annotated[Unicode, Field(max_length=512)]


class BatchRequest(Body):
    input_file_id: Name
    endpoint: Name
    completion_window: Name = "24h"
    metadata: Annotated[dict[_Key, _Value], Field(max_length=16)] | None = None


def batch_routes(service: BatchService) -> APIRouter:
    routes = APIRouter(prefix="/v1")

    @routes.post("/files")
    async def upload(file: UploadFile, purpose: Annotated[Literal["batch"], Form()]) -> dict[str, Any]:
        name = (file.filename or "batch.jsonl")[:255].encode(errors="replace").decode()
        return service.describe_file(await asyncio.to_thread(service.add_file, file.file, name, purpose))

    @routes.get("/files")
    async def files(
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
        order: Order = "desc",
        purpose: Annotated[str | None, Query(pattern=r"^[a-z_-]+$")] = None,
    ) -> dict[str, Any]:
        start = await asyncio.to_thread(service.files.get, after) if after else None
        found = await asyncio.to_thread(service.files.page, start, limit + 1, order == "desc", purpose)
        return listing(list(map(service.describe_file, found)), limit)

    @routes.get("/files/{name}")
    async def file(name: str) -> dict[str, Any]:
        return service.describe_file(await asyncio.to_thread(service.files.get, name))

    @routes.get("/files/{name}/content")
    async def content(name: str) -> Response:
        job = await asyncio.to_thread(service.files.get, name)
        file = await asyncio.to_thread(service.open_file, job)
        return Download(file, "application/octet-stream", job.id, job.id)

    @routes.delete("/files/{name}")
    async def delete(name: str) -> dict[str, Any]:
        await asyncio.to_thread(lambda: service.files.delete(service.files.get(name)))
        return {"id": name, "object": "file", "deleted": True}

    @routes.post("/batches")
    async def create(body: BatchRequest) -> dict[str, Any]:
        if body.endpoint not in ENDPOINTS:
            raise InvalidRequest(f"endpoint must be {' or '.join(ENDPOINTS)}.", "endpoint")
        return service.describe(await service.create(body.model_dump(include=set(BatchRequest.model_fields))))

    @routes.get("/batches")
    async def batches(after: str | None = None, limit: Annotated[int, Query(ge=1, le=100)] = 20) -> dict[str, Any]:
        start = await service.batches.get(after) if after else None
        return listing(list(map(service.describe, await service.batches.page(start, limit + 1, True))), limit)

    @routes.get("/batches/{name}")
    async def batch(name: str) -> dict[str, Any]:
        return service.describe(await service.batches.get(name))

    @routes.post("/batches/{name}/cancel")
    async def cancel(name: str) -> dict[str, Any]:
        return service.describe(await service.cancel(name))

    return routes
