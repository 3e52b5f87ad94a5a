"""The routes of a text model."""

import asyncio

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response

from polystage.cluster.frontend.frontend import Frontend
from polystage.cluster.http.streams import Stream
from polystage.cluster.protocols.openai.generate_schema import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TextRequest,
    TokenizeRequest,
)
from polystage.cluster.protocols.openai.replies import Reply


async def replying(services: Frontend, body: TextRequest) -> Reply:
    service = services.admit("text", body.model)
    return Reply(body, await service.accept(body), service.name)


def text_routes(services: Frontend) -> APIRouter:
    routes = APIRouter()

    async def reply(body: TextRequest) -> Response:
        made = await replying(services, body)
        if body.stream:
            return Stream(made.events(), on_error=made.error_events)
        return Response(await made.whole(), media_type="application/json")

    @routes.post("/v1/chat/completions")
    async def chat(body: ChatRequest) -> Response:
        return await reply(body)

    @routes.post("/v1/completions")
    async def complete(body: CompletionRequest) -> Response:
        return await reply(body)

    @routes.post("/tokenize")
    async def tokenize(body: TokenizeRequest) -> Response:
        service = services.admit("text", body.model)
        intake = service.text
        tokens = await intake.tokenize(body)
        names = await asyncio.to_thread(intake.text.names, tokens) if body.return_token_strs else None
        counts = {"count": len(tokens), "max_model_len": service.max_model_len}
        return JSONResponse(counts | {"tokens": tokens, "token_strs": names})

    @routes.post("/detokenize")
    async def detokenize(body: DetokenizeRequest) -> Response:
        intake = services.admit("text", body.model).text
        return JSONResponse({"prompt": await asyncio.to_thread(intake.detokenize, body.tokens)})

    return routes
