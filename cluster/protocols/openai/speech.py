"""``/v1/audio/speech``: its body, and a clip as a file, as events, or in a batch."""

import base64
import contextlib
import io
import zlib
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, model_validator
from starlette.responses import Response

from polystage.cluster.core.errors import InternalError, InvalidRequest, RequestError
from polystage.cluster.core.schema import Object, Unicode, unsupported
from polystage.cluster.frontend.served_model import ServedModel
from polystage.cluster.protocols.cursor import Cursor, refuse_last_event_id
from polystage.cluster.protocols.endpoint import BatchLine, RawRequest, StreamedReply, TaskEndpoint, TaskRequest
from polystage.cluster.protocols.openai.errors import error_body
from polystage.cluster.protocols.sse import compact, event
from polystage.cluster.tasks.position import Position, stream_gone
from polystage.cluster.tasks.speech.inputs import SAMPLING_FIELDS, SpeechInput, VoiceStyle

if TYPE_CHECKING:
    from polystage.cluster.tasks.speech.handler import SpeechHandler
    from polystage.cluster.tasks.speech.utterance import Utterance


def _voice(given: Any) -> Any:
    """Checked here, so that a mistake is reported of the one form that was meant."""
    if isinstance(given, dict) and "id" not in given:
        return VoiceStyle.model_validate(given)
    name = given["id"] if isinstance(given, dict) else given
    if not isinstance(name, str) or not name.isprintable():
        raise ValueError('must be a name, or an object such as {"gender": "female", "pitch": "low"}')
    return name


class SpeechRequest(SpeechInput, TaskRequest):
    unimplemented: ClassVar[dict[str, tuple[Any, ...]]] = {
        "speaker_embedding": (),
        "task_type": ("Base", "CustomVoice"),
    }

    voice: Annotated[str | VoiceStyle, BeforeValidator(_voice)] = "alloy"
    stream: bool = False
    stream_format: Literal["audio", "sse"] | None = None
    instructions: Unicode = ""
    extra_params: Object = {}

    @model_validator(mode="before")
    @classmethod
    def _take_extra_params(cls, data: Any) -> Any:
        extra = data.get("extra_params") if isinstance(data, dict) else None
        if not isinstance(extra, dict):
            return data
        return data | {
            key: extra[key] for key in SAMPLING_FIELDS if data.get(key) is None and extra.get(key) is not None
        }

    @property
    def streaming(self) -> str | None:
        return self.stream_format or ("sse" if self.stream else None)

    def refuse_unimplemented(self, within: str = "") -> None:
        super().refuse_unimplemented(within)
        for name, value in self.extra_params.items():
            if name not in SAMPLING_FIELDS and value is not None:
                raise unsupported(f"extra_params.{name[:100]}")
        if self.instructions.strip():
            message = "instructions is not supported, and would change the result. Leave it out, and choose a voice."
            raise InvalidRequest(message, "instructions")


async def _accept(model: ServedModel, body: SpeechRequest) -> "Utterance":
    handler: SpeechHandler = model.handler
    body.refuse_unimplemented()
    return await handler.speak(body, streamed=bool(body.streaming))


async def _complete(model: ServedModel, body: SpeechRequest, line: BatchLine) -> bytes:
    utterance = await _accept(model, body)
    where = await line.save(body.response_format, io.BytesIO(await utterance.collect()))
    clip = {"object": "audio.speech", "model": model.name, "media_type": utterance.writer.media_type}
    return compact(clip | {"duration": utterance.writer.seconds, "truncated": utterance.truncated} | where).encode()


def _headers(utterance: "Utterance") -> dict[str, str]:
    return {"x-audio-sample-rate": str(utterance.writer.sample_rate), "x-audio-channels": "1"}


async def _stream(model: ServedModel, body: SpeechRequest, post: RawRequest) -> StreamedReply:
    pipeline = model.pipeline
    cursor = Cursor(post, body.seed, pipeline.seeds)
    cursor.bind(zlib.crc32(pipeline.info.stages[pipeline.plan.main.name].key.encode()), choices=1)
    utterance = await _accept(model, body.model_copy(update={"seed": cursor.seed}))
    await anext(events := _events(utterance, cursor))
    return StreamedReply(events, headers=_headers(utterance), on_error=_error_event)


async def _respond(model: ServedModel, body: SpeechRequest, post: RawRequest) -> Response | StreamedReply:
    if body.streaming == "sse":
        return await _stream(model, body, post)
    refuse_last_event_id(post)
    utterance = await _accept(model, body)
    writer, headers = utterance.writer, _headers(utterance)
    if body.streaming:
        return StreamedReply(_raw(utterance), writer.media_type, headers)
    audio = await utterance.collect()
    headers["x-audio-duration-seconds"] = f"{writer.seconds:.3f}"
    headers["x-audio-truncated"] = str(utterance.truncated).lower()
    return Response(audio, headers=headers, media_type=writer.media_type)


async def _raw(utterance: "Utterance") -> AsyncGenerator[bytes, None]:
    """Plain audio has no place for a word about itself, so a failure or a cut nobody asked for breaks the transfer."""
    async with contextlib.aclosing(utterance.chunks()) as chunks:
        async for chunk in chunks:
            yield chunk
    if utterance.overran:
        raise InternalError("The model did not finish a sentence within its limit.", code="speech_overran")


def _error_event(error: RequestError) -> str:
    return event({"type": "speech.audio.error"} | error_body(error))


async def _skip(chunks: AsyncGenerator[bytes, None], seen: Position) -> None:
    """Read past what the client has had. Chunks of the same audio end at the same bytes."""
    position = Position()
    while position.length < seen.length and (chunk := await anext(chunks, None)):
        position = position.after(chunk)
    if position != seen:
        raise stream_gone("computing its audio again gave different bytes")


async def _events(utterance: "Utterance", cursor: Cursor) -> AsyncGenerator[str, None]:
    """The first item is empty. It comes once the stream is known to be resumable, while a status can still be sent."""
    if cursor.usage_sent:
        yield ""
        return
    async with contextlib.aclosing(utterance.chunks()) as chunks:
        await _skip(chunks, cursor.positions[0])
        yield ""
        async for chunk in chunks:
            cursor.advance(0, chunk)
            yield event({"type": "speech.audio.delta", "audio": base64.b64encode(chunk).decode()}, event_id=cursor.id)
    usage = {"input_tokens": utterance.input_tokens, "output_tokens": utterance.output_tokens}
    usage["total_tokens"] = sum(usage.values())
    ending = {"duration": utterance.writer.seconds, "truncated": utterance.truncated}
    cursor.mark_usage_sent()
    yield event({"type": "speech.audio.done", "usage": usage} | ending, event_id=cursor.id)


SPEECH = TaskEndpoint("/v1/audio/speech", SpeechRequest, "speech", _complete, _respond)
