"""The routes of a text model's tokenizer."""

import asyncio

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response

from polystage.cluster.frontend.frontend import Frontend
from polystage.cluster.protocols.openai.generate_schema import DetokenizeRequest, TokenizeRequest


def tokenizer_routes(frontend: Frontend) -> APIRouter:
    routes = APIRouter()

    @routes.post("/tokenize")
    async def tokenize(body: TokenizeRequest) -> Response:
        model = frontend.admit("text", body.model)
        processor = model.handler.input_processor
        tokens = await processor.tokenize(body.to_input())
        names = await asyncio.to_thread(processor.text.names, tokens) if body.return_token_strs else None
        counts = {"count": len(tokens), "max_model_len": model.max_model_len}
        return JSONResponse(counts | {"tokens": tokens, "token_strs": names})

    @routes.post("/detokenize")
    async def detokenize(body: DetokenizeRequest) -> Response:
        processor = frontend.admit("text", body.model).handler.input_processor
        return JSONResponse({"prompt": await asyncio.to_thread(processor.detokenize, body.tokens)})

    return routes
