"""The routes of a speech model's voices."""

import asyncio
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import APIRouter, Form, UploadFile

from polystage.cluster.core.errors import InvalidRequest
from polystage.cluster.frontend.frontend import Frontend
from polystage.cluster.tasks.speech.inputs import MOST_AUDIO_BYTES, MOST_TRANSCRIPT

if TYPE_CHECKING:
    from polystage.cluster.tasks.speech.handler import SpeechHandler

_Short = Annotated[str, Form(max_length=1000)]


def voice_routes(frontend: Frontend) -> APIRouter:
    routes = APIRouter(prefix="/v1/audio")

    def handler_of(model: str | None) -> "SpeechHandler":
        handler: SpeechHandler = frontend.admit("speech", model).handler
        return handler

    @routes.get("/voices")
    async def voices(model: str | None = None) -> dict[str, Any]:
        known = handler_of(model).voices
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
        handler = handler_of(model)
        if not name.isprintable() or name != name.strip() or name in (".", ".."):
            raise InvalidRequest("name must be printable, and not begin or end with a space.", "name")
        if len(audio := await audio_sample.read(MOST_AUDIO_BYTES + 1)) > MOST_AUDIO_BYTES:
            raise InvalidRequest(
                f"audio_sample is over the limit of {MOST_AUDIO_BYTES >> 20} MiB. Compress it.", "audio_sample"
            )
        added = await asyncio.to_thread(handler.upload, name, audio, ref_text.strip(), consent, speaker_description)
        return {"id": name, "object": "audio.voice"} | added

    @routes.delete("/voices/{name:path}")
    async def delete(name: str, model: str | None = None) -> dict[str, Any]:
        await asyncio.to_thread(handler_of(model).voices.delete, name)
        return {"id": name, "object": "audio.voice.deleted", "deleted": True}

    return routes
