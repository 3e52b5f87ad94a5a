"""An answer in OpenAI's shapes: one object, or a stream of server-sent events."""

import contextlib
import json
from collections.abc import AsyncGenerator
from typing import Any

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from polystage.cluster.answer import Answer, Piece
from polystage.cluster.api.errors import ApiError
from polystage.cluster.api.schema import ChatRequest, Generation

KEEP_ALIVE = ": keep-alive\n\n"


class Reply:
    def __init__(self, body: Generation, answer: Answer, model: str) -> None:
        self._body = body
        self._answer = answer
        self._chat = isinstance(body, ChatRequest)
        kind = "text_completion" if not self._chat else "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {"id": answer.request.id, "object": kind, "created": answer.created, "model": model}

    async def whole(self) -> dict[str, Any]:
        return self._chunk(await self._answer.whole(), first=True) | {"usage": self._usage()}

    async def events(self) -> AsyncGenerator[str, None]:
        with_usage, first = self._body.stream_options.include_usage, True
        tail = {"usage": None} if with_usage else {}
        try:
            async with contextlib.aclosing(self._answer.pieces()) as pieces:
                async for piece in pieces:
                    if not piece.tokens:
                        yield KEEP_ALIVE
                    elif piece.text or piece.finish or first or self._body.return_token_ids:
                        yield event(self._chunk(piece, first) | tail)
                        first = False
            if with_usage:
                yield event(self._head | {"choices": [], "usage": self._usage()})
        except ApiError as error:
            yield event(error.as_json())
        yield "data: [DONE]\n\n"

    def _chunk(self, piece: Piece, first: bool) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": 0}
        if not self._chat:
            choice["text"] = piece.text
        else:
            role = {"role": "assistant"} if first else {}
            choice["delta" if self._body.stream else "message"] = role | {"content": piece.text}
        choice |= {"logprobs": None, "finish_reason": piece.finish}
        if piece.finish:
            choice["stop_reason"] = piece.stop_reason
        chunk = self._head | {"choices": [choice]}
        if self._body.return_token_ids:
            choice["token_ids"] = piece.tokens
            if first:  # each where vLLM puts it
                (chunk if self._chat else choice)["prompt_token_ids"] = self._answer.request.prompt
        return chunk

    def _usage(self) -> dict[str, Any]:
        prompt, completion = len(self._answer.request.prompt), self._answer.completion_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self._answer.cached_tokens},
        }


class Stream(StreamingResponse):
    """Closes its generator however the response ends, so that a client that hangs up frees its work at once."""

    def __init__(
        self, events: AsyncGenerator[Any, None], kind: str = "text/event-stream", headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(events, media_type=kind, headers={"Cache-Control": "no-cache"} | (headers or {}))
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._events):
            await super().__call__(scope, receive, send)


def event(data: dict[str, Any]) -> str:
    # ASCII only: some clients split lines at Unicode separators too.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
