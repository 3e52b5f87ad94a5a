"""The routes of a speech model."""

import asyncio
import base64
import contextlib
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import APIRouter, Form, UploadFile
from fastapi.responses import Response

from polystage.cluster.core.errors import InternalError, InvalidRequest, RequestError
from polystage.cluster.frontend.frontend import Frontend
from polystage.cluster.http.streams import KEEP_ALIVE, Stream, event
from polystage.cluster.protocols.openai.errors import error_body
from polystage.cluster.protocols.openai.speech_schema import MOST_AUDIO_BYTES, MOST_TRANSCRIPT, SpeechRequest

if TYPE_CHECKING:
    from polystage.cluster.tasks.speech.utterance import Utterance

_Short = Annotated[str, Form(max_length=1000)]


def speech_routes(services: Frontend) -> APIRouter:
    routes = APIRouter(prefix="/v1/audio")

    @routes.post("/speech")
    async def speak(body: SpeechRequest) -> Response:
        utterance = await services.admit("speech", body.model).speak(body)
        writer = utterance.writer
        headers = {"x-audio-sample-rate": str(writer.sample_rate), "x-audio-channels": "1"}
        if body.streaming == "sse":
            return Stream(_events(utterance), headers=headers, on_error=_error_event)
        if body.streaming:
            return Stream(_raw(utterance), writer.media_type, headers)
        audio = await utterance.whole()
        headers["x-audio-duration-seconds"] = f"{writer.seconds:.3f}"
        headers["x-audio-truncated"] = str(utterance.truncated).lower()
        return Response(audio, headers=headers, media_type=writer.media_type)

    @routes.get("/voices")
    async def voices(model: str | None = None) -> dict[str, Any]:
        known = services.admit("speech", model).speaker.voices
        uploads = await asyncio.to_thread(known.uploads)
        return {"voices": sorted({*known.fixed, *(each["name"] for each in uploads)}), "uploaded_voices": uploads}

    @routes.post("/voices")
    async def upload(
        name: Annotated[str, Form(max_length=100)],
        consent: _Short,
        audio_sample: UploadFile,
        ref_text: Annotated[str, Form(max_length=MOST_TRANSCRIPT)] = "",
        speaker_description: _Short = "",
        model: _Short = "",
    ) -> dict[str, Any]:
        speaker = services.admit("speech", model).speaker
        if not name.isprintable() or name != name.strip() or name in (".", ".."):
            raise InvalidRequest("name must be printable, and not begin or end with a space.", "name")
        if len(audio := await audio_sample.read(MOST_AUDIO_BYTES + 1)) > MOST_AUDIO_BYTES:
            raise InvalidRequest(
                f"audio_sample is over the limit of {MOST_AUDIO_BYTES >> 20} MiB. Compress it.", "audio_sample"
            )
        added = await asyncio.to_thread(speaker.upload, name, audio, ref_text.strip(), consent, speaker_description)
        return {"id": name, "object": "audio.voice"} | added

    @routes.delete("/voices/{name:path}")
    async def delete(name: str, model: str | None = None) -> dict[str, Any]:
        await asyncio.to_thread(services.admit("speech", model).speaker.voices.delete, name)
        return {"id": name, "object": "audio.voice.deleted", "deleted": True}

    return routes


async def _raw(utterance: "Utterance") -> AsyncGenerator[bytes, None]:
    """Plain audio has no place for a word about itself, so a failure or a cut nobody asked for breaks the transfer."""
    async with contextlib.aclosing(utterance.chunks()) as chunks:
        async for chunk in chunks:
            if chunk:
                yield chunk
    if utterance.overran:
        raise InternalError("The model did not finish a sentence within its limit.", code="speech_overran")


def _error_event(error: RequestError) -> str:
    return event({"type": "speech.audio.error"} | error_body(error))


async def _events(utterance: "Utterance") -> AsyncGenerator[str, None]:
    async with contextlib.aclosing(utterance.chunks()) as chunks:
        async for chunk in chunks:
            delta = {"type": "speech.audio.delta", "audio": base64.b64encode(chunk).decode()}
            yield event(delta) if chunk else KEEP_ALIVE
    usage = {"input_tokens": utterance.input_tokens, "output_tokens": utterance.output_tokens}
    usage["total_tokens"] = sum(usage.values())
    ending = {"duration": utterance.writer.seconds, "truncated": utterance.truncated}
    yield event({"type": "speech.audio.done", "usage": usage} | ending)
