"""The routes of all tasks: one for each endpoint, and those of what a task keeps."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import Response

from polystage.cluster.frontend.frontend import Frontend
from polystage.cluster.http.routes.tokenize import tokenizer_routes
from polystage.cluster.http.routes.video import video_routes
from polystage.cluster.http.routes.voices import voice_routes
from polystage.cluster.http.streams import Stream
from polystage.cluster.protocols.endpoint import RawRequest, StreamedReply, TaskEndpoint
from polystage.cluster.protocols.registry import ENDPOINTS


def task_routes(frontend: Frontend) -> list[APIRouter]:
    posts = APIRouter()
    for endpoint in (each for each in ENDPOINTS.values() if each.respond):
        posts.add_api_route(endpoint.url, _post(frontend, endpoint), methods=["POST"], name=endpoint.body.__name__)
    return [posts, tokenizer_routes(frontend), voice_routes(frontend), video_routes(frontend)]


def _post(frontend: Frontend, endpoint: TaskEndpoint[Any]) -> Callable[..., Awaitable[Response]]:
    async def post(body: endpoint.body, request: Request) -> Response:  # type: ignore[name-defined]
        assert endpoint.respond
        given = RawRequest(endpoint.url, await request.json(), request.headers.get("last-event-id", ""))
        reply = await endpoint.respond(frontend.admit(endpoint.task, body.model), body, given)
        return Stream(*reply) if isinstance(reply, StreamedReply) else reply

    return post
