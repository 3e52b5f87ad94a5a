"""``/v1/chat/completions`` and ``/v1/completions``."""

import dataclasses
from typing import TYPE_CHECKING

from starlette.responses import Response

from polystage.cluster.frontend.served_model import ServedModel
from polystage.cluster.protocols.cursor import MOST_POSITIONS, Cursor, refuse_last_event_id
from polystage.cluster.protocols.endpoint import BatchLine, RawRequest, StreamedReply, TaskEndpoint
from polystage.cluster.protocols.openai.generate_schema import ChatRequest, CompletionRequest, TextRequest
from polystage.cluster.protocols.openai.replies import Reply

if TYPE_CHECKING:
    from polystage.cluster.tasks.generate.handler import GenerateHandler


async def _accept(model: ServedModel, body: TextRequest) -> Reply:
    handler: GenerateHandler = model.handler
    return Reply(body, await handler.generate(body.to_input()), model.name)


async def _accept_resumable(model: ServedModel, body: TextRequest, post: RawRequest) -> Reply:
    handler: GenerateHandler = model.handler
    given, cursor = body.to_input(), Cursor(post, body.seed, model.pipeline.seeds)
    generation = await handler.generate(dataclasses.replace(given, default_seed=cursor.seed))
    cursor.bind(generation.origin, len(generation.choices))
    if len(generation.choices) > MOST_POSITIONS:
        return Reply(body, generation, model.name)
    generation.id, generation.created = f"{body.id_prefix}-{cursor.derive('reply')}", cursor.created
    generation.keep_transcripts(cursor.derive("transcript"))
    if cursor.resumed:
        await generation.resume(cursor.positions)
    return Reply(body, generation, model.name, cursor)


async def _complete(model: ServedModel, body: TextRequest, line: BatchLine) -> bytes:
    return await (await _accept(model, body)).to_json()


async def _respond(model: ServedModel, body: TextRequest, post: RawRequest) -> Response | StreamedReply:
    if body.stream and body.stream_options.include_event_ids:
        reply = await _accept_resumable(model, body, post)
    else:
        refuse_last_event_id(post)
        reply = await _accept(model, body)
    if body.stream:
        return StreamedReply(reply.events(), on_error=reply.error_events)
    return Response(await reply.to_json(), media_type="application/json")


CHAT_COMPLETIONS = TaskEndpoint(
    "/v1/chat/completions", ChatRequest, "text", _complete, _respond, suits=lambda handler: handler.has_chat_template
)
COMPLETIONS = TaskEndpoint("/v1/completions", CompletionRequest, "text", _complete, _respond)
