"""The routes."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException

from polystage.cluster.api.errors import ApiError, invalid
from polystage.cluster.api.replies import EventStream, Reply
from polystage.cluster.api.schema import ChatRequest, CompletionRequest
from polystage.cluster.service import Service


def build_app(service: Service) -> FastAPI:
    # The interactive docs are off because they load scripts from elsewhere.
    app = FastAPI(title="polystage", docs_url=None, redoc_url=None)

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        return JSONResponse(error.as_json(), error.status, {"Retry-After": "5"} if error.status == 503 else None)

    @app.exception_handler(RequestValidationError)
    async def refuse_body(request: Request, error: RequestValidationError) -> Response:
        return await refuse(request, invalid(error.errors()))

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {request.url.path[:200]}: {error.detail}."
        return await refuse(request, ApiError(message, status=error.status_code))

    async def reply(body: ChatRequest | CompletionRequest) -> Response:
        made = Reply(body, await service.accept(body), service.name)
        return EventStream(made.events()) if body.stream else JSONResponse(await made.whole())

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
        body = {"status": status.state} | ({"detail": status.failure} if status.failure else {})
        return JSONResponse(body, 200 if status.state == "ready" else 503)

    @app.get("/live")
    async def live() -> dict[str, str]:
        return {"status": "live"}

    return app
