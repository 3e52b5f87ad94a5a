"""The routes."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from polystage.cluster.admission import Admission
from polystage.cluster.api.errors import ApiError, invalid
from polystage.cluster.api.replies import Reply, Stream
from polystage.cluster.api.schema import ChatRequest, CompletionRequest
from polystage.cluster.api.speech import speech_routes
from polystage.cluster.api.video import video_routes
from polystage.cluster.service import Service

_MOST_BODY = 128 << 20


def _refusal(error: ApiError) -> Response:
    wait = {429: "1", 503: "5"}.get(error.status)
    # OpenAI's clients repeat a request that got a 5xx, and this one would only do the same damage again.
    headers = {"Retry-After": wait} if wait else {"X-Should-Retry": "false"} if error.status >= 500 else None
    return JSONResponse(error.as_json(), error.status, headers)


class _Admitting:
    """Counts a request for work from before its body is read until its reply has ended."""

    def __init__(self, app: ASGIApp, admission: Admission) -> None:
        self._app, self._admission = app, admission

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        if refused := self._admission.refusal():
            return await _refusal(refused)(scope, receive, send)
        size = 0

        async def limited() -> Message:
            nonlocal size
            message = await receive()
            if (size := size + len(message.get("body", b""))) > _MOST_BODY:
                raise HTTPException(
                    413, f"the body is over the limit of {_MOST_BODY >> 20} MiB. Send large files by URL"
                )
            return message

        with self._admission.counted():
            return await self._app(scope, limited, send)


def build_app(service: Service) -> FastAPI:
    # The interactive docs are off because they load scripts from elsewhere.
    app = FastAPI(title="polystage", docs_url=None, redoc_url=None)

    app.add_middleware(_Admitting, admission=service.admission)
    app.include_router(speech_routes(service))
    app.include_router(video_routes(service))

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        return _refusal(error)

    @app.exception_handler(RequestValidationError)
    async def refuse_body(request: Request, error: RequestValidationError) -> Response:
        return await refuse(request, invalid(error.errors()))

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {request.url.path[:200]}: {error.detail}."
        return await refuse(request, ApiError(message, status=error.status_code))

    async def reply(body: ChatRequest | CompletionRequest) -> Response:
        made = Reply(body, await service.accept(body), service.name)
        return Stream(made.events()) if body.stream else JSONResponse(await made.whole())

    def model_card() -> dict[str, Any]:
        card = {"id": service.name, "object": "model", "created": service.created, "owned_by": "polystage"}
        return card | {"max_model_len": service.max_model_len}

    @app.post("/v1/chat/completions")
    async def chat(body: ChatRequest) -> Response:
        return await reply(body)

    @app.post("/v1/completions")
    async def complete(body: CompletionRequest) -> Response:
        return await reply(body)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [model_card()]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        service.check_name(name)
        return model_card()

    @app.get("/v1/cluster")
    async def cluster() -> dict[str, Any]:
        return {"models": [service.pipeline.describe()]}

    @app.get("/health")
    async def health() -> Response:
        status = service.status
        body = {"status": status.state} | ({"detail": status.detail} if status.detail else {})
        return JSONResponse(body) if status.state == "ready" else JSONResponse(body, 503, {"Retry-After": "5"})

    @app.get("/live")
    async def live() -> dict[str, str]:
        return {"status": "live"}

    return app
