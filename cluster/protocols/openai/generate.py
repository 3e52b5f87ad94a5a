"""``/v1/chat/completions`` and ``/v1/completions``."""

from typing import TYPE_CHECKING

from starlette.responses import Response

from polystage.cluster.frontend.served_model import ServedModel
from polystage.cluster.protocols.endpoint import BatchLine, StreamedReply, TaskEndpoint
from polystage.cluster.protocols.openai.generate_schema import ChatRequest, CompletionRequest, TextRequest
from polystage.cluster.protocols.openai.replies import Reply

if TYPE_CHECKING:
    from polystage.cluster.tasks.generate.handler import GenerateHandler


async def _accept(model: ServedModel, body: TextRequest) -> Reply:
    handler: GenerateHandler = model.handler
    return Reply(body, await handler.generate(body.to_input()), model.name)


async def _complete(model: ServedModel, body: TextRequest, line: BatchLine) -> bytes:
    return await (await _accept(model, body)).to_json()


async def _respond(model: ServedModel, body: TextRequest) -> Response | StreamedReply:
    reply = await _accept(model, body)
    if body.stream:
        return StreamedReply(reply.events(), on_error=reply.error_events)
    return Response(await reply.to_json(), media_type="application/json")


CHAT_COMPLETIONS = TaskEndpoint(
    "/v1/chat/completions", ChatRequest, "text", _complete, _respond, suits=lambda handler: handler.has_chat_template
)
COMPLETIONS = TaskEndpoint("/v1/completions", CompletionRequest, "text", _complete, _respond)
