"""One answer or clip, with no HTTP in the way: the pipeline runs in the caller's process."""

import asyncio
import contextlib
import dataclasses
import urllib.parse
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from polystage.cluster.api.errors import invalid
from polystage.cluster.api.schema import CompletionRequest
from polystage.cluster.api.speech_schema import SpeechRequest
from polystage.cluster.launch import launched
from polystage.cluster.media.fetch import data_url
from polystage.cluster.service import Service
from polystage.cluster.terminal import Terminal
from polystage.models.model import Model
from polystage.placement.deployment import resolve
from polystage.placement.options import Options
from polystage.placement.plan import Plan
from polystage.platforms.errors import PolystageError


@dataclass
class Question:
    prompt: str
    max_tokens: int | None = None
    temperature: float | None = None
    seed: int | None = None
    images: Sequence[str] = ()  # files or URLs, as is ``ref_audio``
    voice: str | None = None
    ref_audio: str | None = None
    ref_text: str | None = None
    sound_format: str | None = None  # None if there is nowhere to put sound

    def fields(self, model: Model) -> dict[str, Any]:
        """Those of a request's body. What can be refused before the model loads is refused here."""
        given: dict[str, Any] = {"temperature": self.temperature, "seed": self.seed}
        if self.images and not model.vision:
            raise PolystageError(f"{model.source.name} does not take pictures. Leave out --image.")
        try:
            if model.speech is None:
                if self.voice or self.ref_audio or self.ref_text:
                    raise PolystageError(f"{model.source.name} does not speak. Leave out the voice.")
                CompletionRequest.model_validate({"prompt": self.prompt, "max_tokens": self.max_tokens, **given})
                return given | {
                    "max_tokens": self.max_tokens,
                    "pictures": [{"url": _url(each)} for each in self.images],
                }
            if self.sound_format is None:
                raise PolystageError(f"{model.source.name} gives sound. Name a file for it, such as -o out.wav.")
            given |= {"max_new_tokens": self.max_tokens, "response_format": self.sound_format, "voice": self.voice}
            given |= {"ref_audio": self.ref_audio and _url(self.ref_audio), "ref_text": self.ref_text}
            SpeechRequest.model_validate({"input": self.prompt, **given})
            return given
        except ValidationError as error:
            raise invalid(error.errors()) from None


def _url(given: str) -> str:
    if given.lower().startswith(("http://", "https://", "data:")):
        return given
    try:
        path = urllib.parse.unquote(urllib.parse.urlsplit(given).path) if given.startswith("file:") else given
        return data_url(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise PolystageError(f"Cannot read {given}: {error.strerror}.") from None


def answer_once(
    model: str,
    question: Question,
    options: Options,
    address: str | None,
    terminal: Terminal,
    write: Callable[[str], object] = lambda text: None,
) -> str | bytes:
    """Text also goes to ``write`` as it arrives."""
    model, options = resolve(model, options)
    # Whoever runs this could fetch any URL themselves.
    options = dataclasses.replace(options, warm_spares=False, allowed_media_networks="all")
    fields: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        stack.callback(terminal.done)
        plan = stack.enter_context(
            launched(model, options, address, terminal, lambda opened: fields.update(question.fields(opened)))
        )
        # On a thread of its own, since the caller's may already run a loop, as in a notebook.
        loop = stack.enter_context(contextlib.closing(asyncio.new_event_loop()))
        task = loop.create_task(_answer(plan, question.prompt, fields, terminal, write))
        thread = stack.enter_context(ThreadPoolExecutor(1))
        stack.callback(lambda: loop.call_soon_threadsafe(task.cancel))
        return thread.submit(loop.run_until_complete, task).result()


async def _answer(
    plan: Plan, prompt: str, fields: dict[str, Any], terminal: Terminal, write: Callable[[str], object]
) -> str | bytes:
    service = Service(plan)
    try:
        while not terminal.follow(service.status):
            await asyncio.sleep(0.05)
        body = service.intake.result().ask(prompt, **fields)
        if isinstance(body, SpeechRequest):
            return await _clip(service, body, terminal)
        text = ""
        async for piece in (await service.accept(body)).pieces():
            terminal.news(list(service.pipeline.news))
            write(piece.text)
            text += piece.text
        return text
    finally:
        service.stop()
        # The loop is about to close, and would complain of tasks that have not yet seen their cancellation.
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)


async def _clip(service: Service, body: SpeechRequest, terminal: Terminal) -> bytes:
    terminal.doing("speaking")
    utterance, clip = await service.speak(body), bytearray()
    async for chunk in utterance.chunks():
        terminal.news(list(service.pipeline.news))
        clip += chunk
    terminal.done()
    if utterance.truncated:
        cause = (
            "the model did not finish a sentence within its limit" if utterance.overran else "--max-tokens was reached"
        )
        terminal.warn(f"The clip is cut off at {utterance.writer.seconds:.1f} s, since {cause}.")
    return bytes(clip)
