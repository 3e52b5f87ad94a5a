"""One answer, clip or video, with no HTTP in the way: the pipeline runs in the caller's process."""

import asyncio
import contextlib
import dataclasses
import tempfile
import urllib.parse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from polystage.cluster.frontend.served_model import ServedModel
from polystage.cluster.launch.in_process import run_with
from polystage.cluster.launch.planning import launched
from polystage.cluster.launch.terminal import Terminal
from polystage.cluster.media.fetch import data_url
from polystage.cluster.protocols.openai.errors import validation_error
from polystage.cluster.protocols.openai.generate_schema import CompletionRequest
from polystage.cluster.protocols.openai.speech_schema import SpeechRequest
from polystage.cluster.protocols.openai.video_schema import VideoRequest
from polystage.cluster.tasks.video.job_params import read_brief
from polystage.models.model import Model
from polystage.models.video import VideoPipeline
from polystage.placement.deployment import ModelSpec, resolve
from polystage.placement.options import Options, read_size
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
    file_format: str | None = None  # None if there is nowhere to put sound or video; empty if any will do
    video: str | None = None  # a file or URL to continue
    size: str | None = None
    num_frames: int | None = None
    extra_params: str | dict[str, Any] | None = None

    def fields(self, model: Model, options: Options) -> dict[str, Any]:
        """Those of a request's body. What can be refused before the model loads is refused here."""
        given: dict[str, Any] = {"temperature": self.temperature, "seed": self.seed}
        if not model.speech and (self.voice or self.ref_audio or self.ref_text):
            raise PolystageError(f"{model.source.name} does not speak. Leave out the voice.")
        if not model.video_pipeline and (self.video or self.size or self.num_frames is not None or self.extra_params):
            raise PolystageError(f"{model.source.name} does not make videos. Leave out their settings.")
        if self.images and not (model.vision or model.video_pipeline):
            raise PolystageError(f"{model.source.name} does not take pictures. Leave out --image.")
        try:
            if model.video_pipeline:
                return self._video_fields(model.source.name, model.video_pipeline, options)
            if model.speech is None:
                CompletionRequest.model_validate({"prompt": self.prompt, "max_tokens": self.max_tokens, **given})
                return given | {
                    "max_tokens": self.max_tokens,
                    "pictures": [{"url": _url(each)} for each in self.images],
                }
            if self.file_format is None:
                raise PolystageError(f"{model.source.name} gives sound. Name a file for it, such as -o out.wav.")
            kind = self.file_format.replace("ogg", "opus") or "wav"
            given |= {"max_new_tokens": self.max_tokens, "response_format": kind, "voice": self.voice}
            given |= {"ref_audio": self.ref_audio and _url(self.ref_audio), "ref_text": self.ref_text}
            SpeechRequest.model_validate({"input": self.prompt, **given})
            return given
        except ValidationError as error:
            raise validation_error(error.errors()) from None

    def _video_fields(self, name: str, video_pipeline: VideoPipeline, options: Options) -> dict[str, Any]:
        if self.file_format not in ("", "mp4"):
            raise PolystageError(f"{name} gives MP4 video. Name a file for it, such as -o out.mp4.")
        if self.max_tokens is not None or self.temperature is not None:
            raise PolystageError(f"{name} gives video. Leave out --max-tokens and --temperature.")
        if len(self.images) + bool(self.video) > 1:
            raise PolystageError("A video starts from one picture or one video. Give only one.")
        given: dict[str, Any] = {"seed": self.seed, "size": self.size, "num_frames": self.num_frames}
        given |= {"image_reference": _url(self.images[0]) if self.images else None}
        given |= {"video_reference": self.video and _url(self.video), "extra_params": self.extra_params}
        given = {key: value for key, value in given.items() if value is not None}
        read_brief(VideoRequest.model_validate({"prompt": self.prompt, **given}), video_pipeline, options.video_size)
        return given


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
    (name, options), *others = resolve(model, options)
    if others:
        raise PolystageError(f"{model} has several models. Name one, or use polystage serve or polystage batch.")
    # Whoever runs this could fetch any URL themselves.
    options = dataclasses.replace(options, warm_spares=False, allowed_media_networks="all")
    if question.size and read_size(question.size) and "max_video_size" not in options.explicit:
        options = dataclasses.replace(options, max_video_size=question.size)
    fields: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        stack.callback(terminal.done)

        def accepted(opened: list[Model]) -> None:
            fields.update(question.fields(opened[0], options))

        (plan,) = stack.enter_context(launched([ModelSpec(name, options)], address, terminal, accepted))
        if plan.task == "video":  # its job is nobody else's, and it takes up none of theirs
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="polystage-", ignore_cleanup_errors=True))
            plan.options = dataclasses.replace(plan.options, state_dir=folder)
        return run_with([plan], terminal, lambda ready: _answer(ready.all[0], question.prompt, fields, terminal, write))


async def _answer(
    service: ServedModel, prompt: str, fields: dict[str, Any], terminal: Terminal, write: Callable[[str], object]
) -> str | bytes:
    body = service.intake.result().ask(prompt, **fields)
    if isinstance(body, SpeechRequest):
        return await _clip(service, body, terminal)
    if isinstance(body, VideoRequest):
        return await _video(service, body, terminal)
    text = ""
    async for piece in (await service.accept(body)).pieces():
        terminal.news([service.status])
        terminal.aside(piece.reasoning)
        write(piece.text)
        text += piece.text
    return text


async def _clip(service: ServedModel, body: SpeechRequest, terminal: Terminal) -> bytes:
    terminal.doing("speaking")
    utterance, clip = await service.speak(body), bytearray()
    async for chunk in utterance.chunks():
        terminal.news([service.status])
        clip += chunk
    terminal.done()
    if utterance.truncated:
        cause = (
            "the model did not finish a sentence within its limit" if utterance.overran else "--max-tokens was reached"
        )
        terminal.warn(f"The clip is cut off at {utterance.writer.seconds:.1f} s, since {cause}.")
    return bytes(clip)


async def _video(service: ServedModel, body: VideoRequest, terminal: Terminal) -> bytes:
    job, studio = await service.video_pipeline(body), service.studio
    for warning in job.request["warnings"]:
        terminal.warn(warning)
    while not (job := await studio.jobs.get(job.id)).ended:
        if obstacle := service.status.obstacle:
            raise PolystageError(obstacle)
        terminal.news([service.status])
        terminal.doing("making the video", studio.progress(job))
        await asyncio.sleep(0.1)
    with (await studio.content(job.id))[1] as file:
        return file.read()
