"""The application: its middleware, its errors, and the routes that every model has."""

import asyncio
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, Response
from prometheus_client.exposition import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from polystage.actors.protocol.state import Status
from polystage.cluster.batch.service import BatchService
from polystage.cluster.client.expert_metrics import expert_metrics
from polystage.cluster.core.errors import InvalidRequest, RequestError, unexpected
from polystage.cluster.core.schema import validation_error
from polystage.cluster.frontend.cluster_view import ClusterView
from polystage.cluster.frontend.frontend import Frontend
from polystage.cluster.frontend.served_model import ServedModel
from polystage.cluster.http.access import Access
from polystage.cluster.http.console.page import page
from polystage.cluster.http.load_shedding import LimitReporter
from polystage.cluster.http.middleware import AdmissionMiddleware
from polystage.cluster.http.request_body import BodyRejected
from polystage.cluster.http.routes.batches import batch_routes
from polystage.cluster.http.routes.tasks import task_routes
from polystage.cluster.protocols.openai.errors import ErrorResponse, error_response


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, BodyRejected):
        error = error.error
    elif isinstance(error, RequestValidationError):
        error = validation_error(error.errors())
    elif isinstance(error, HTTPException):
        message = f"{request.method} {request.scope['path'][:200]}: {error.detail}."
        return error_response(InvalidRequest(message), error.status_code)
    return error_response(error if isinstance(error, RequestError) else unexpected(error))


def overall_state(statuses: list[Status], launching: bool) -> str:
    """Some models ready is "degraded", once the launch is over."""
    ailing = [each for each in statuses if each.state != "ready"]
    if len(ailing) == len(statuses):
        return ailing[0].state if ailing else "unknown"
    return "ready" if not ailing else "starting" if launching else "degraded"


def build_app(frontend: Frontend, batches: BatchService, access: Access) -> FastAPI:
    # The interactive docs are off because they load scripts from elsewhere.
    app = FastAPI(title="polystage", docs_url=None, redoc_url=None, responses={"4XX": {"model": ErrorResponse}})
    app.add_middleware(AdmissionMiddleware, access, frontend.admission, frontend.drain, frontend.metrics.responses)
    if access.origins:
        everything = dict.fromkeys(("allow_methods", "allow_headers", "expose_headers"), ("*",))
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, **everything)  # type: ignore[arg-type]
    app.add_middleware(LimitReporter, lambda: frontend.admission.limit, frontend.metrics.responses)
    for kind in (RequestError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    for routes in task_routes(frontend):
        app.include_router(routes)
    app.include_router(batch_routes(batches))

    def model_card(model: ServedModel) -> dict[str, Any]:
        card = {"id": model.name, "object": "model", "created": model.created, "owned_by": "polystage"}
        return card | {"max_model_len": model.max_model_len}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": list(map(model_card, frontend.all))}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        return model_card(frontend.named(name))

    @app.get("/v1/cluster")
    async def cluster() -> dict[str, Any]:
        return ClusterView(*await frontend.deployment.gather()).as_json(
            {each.name: each.route for each in frontend.all}
        )

    @app.get("/metrics")
    async def metrics() -> Response:
        deployment = frontend.deployment
        (state, totals), experts = await asyncio.gather(deployment.gather(), expert_metrics(deployment))
        text = frontend.metrics.text(totals.counters, ClusterView(state, totals).readings())
        return Response(text + experts, media_type=CONTENT_TYPE_LATEST)

    @app.get("/")
    async def console() -> Response:
        return page(200)

    @app.get("/health")
    async def health(request: Request, model: str | None = None) -> Response:
        """Of one model, or else of the server, which is worth sending requests to while any model can answer."""
        trusted = access.is_authorized(request.headers)  # the details name models, nodes and files
        statuses = [each for each in frontend.statuses if model in (None, each.name)]
        if not statuses and trusted:
            frontend.named(str(model))
        ailing = next((each for each in statuses if each.state != "ready"), None)
        state = overall_state(statuses, launching=not frontend.deployment.state.launched)
        body = {"status": "draining" if frontend.drain.refusing else state}
        if trusted and ailing and ailing.detail:
            body |= {"model": ailing.name, "detail": ailing.detail}
        if body["status"] in ("ready", "degraded"):
            return JSONResponse(body)
        return JSONResponse(body, 503, {"Retry-After": "5"})

    @app.get("/live")
    async def live() -> dict[str, str]:
        return {"status": "live"}

    return app
