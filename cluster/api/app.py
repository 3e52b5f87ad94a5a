"""The application: its guards, its errors, and the routes that every model has."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException

from polystage.cluster.access import Access
from polystage.cluster.api.errors import ApiError, Failure, invalid
from polystage.cluster.api.guards import Guard, Refused
from polystage.cluster.api.speech import speech_routes
from polystage.cluster.api.text import text_routes
from polystage.cluster.api.video import video_routes
from polystage.cluster.service import Service


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, Refused):
        error = error.error
    elif isinstance(error, RequestValidationError):
        error = invalid(error.errors())
    elif isinstance(error, HTTPException):
        error = ApiError(f"{request.method} {request.scope['path'][:200]}: {error.detail}.", status=error.status_code)
    if not isinstance(error, ApiError):
        error = ApiError(f"polystage failed with {type(error).__name__}. Please report this.", status=500)
    return error.response()


def build_app(service: Service, access: Access) -> FastAPI:
    # The interactive docs are off because they load scripts from elsewhere.
    app = FastAPI(title="polystage", docs_url=None, redoc_url=None, responses={"4XX": {"model": Failure}})
    app.add_middleware(Guard, access=access, admission=service.admission)
    if access.origins:
        everything = dict.fromkeys(("allow_methods", "allow_headers", "expose_headers"), ("*",))
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, **everything)  # type: ignore[arg-type]
    for kind in (ApiError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    for routes in (text_routes, speech_routes, video_routes):
        app.include_router(routes(service))

    def model_card() -> dict[str, Any]:
        card = {"id": service.name, "object": "model", "created": service.created, "owned_by": "polystage"}
        return card | {"max_model_len": service.max_model_len}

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
    async def health(request: Request) -> Response:
        status = service.status
        told = status.detail and access.admits(request.headers)  # it names nodes and files
        body = {"status": status.state} | ({"detail": status.detail} if told else {})
        return JSONResponse(body) if status.state == "ready" else JSONResponse(body, 503, {"Retry-After": "5"})

    @app.get("/live")
    async def live() -> dict[str, str]:
        return {"status": "live"}

    return app
