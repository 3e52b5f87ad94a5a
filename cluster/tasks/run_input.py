"""What ``polystage run`` asks of a task, and where the task shows how it is getting on."""

import urllib.parse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from polystage.cluster.media.fetch import data_url
from polystage.platforms.errors import PolystageError


@dataclass
class RunInput:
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

    def check_settings(self, model: str, voice: bool = False, video: bool = False, images: bool = False) -> None:
        """Refuse any settings but those that the arguments allow."""
        if not voice and (self.voice or self.ref_audio or self.ref_text):
            raise PolystageError(f"{model} does not speak. Leave out the voice.")
        if not video and (self.video or self.size or self.num_frames is not None or self.extra_params):
            raise PolystageError(f"{model} does not make videos. Leave out their settings.")
        if not images and self.images:
            raise PolystageError(f"{model} does not take pictures. Leave out --image.")


class Reporter(NamedTuple):
    text: Callable[[str], object]  # as it arrives
    reasoning: Callable[[str], object]
    progress: Callable[[str, float | None], object]  # what is being done, and the part of it that is
    warn: Callable[[str], object]


def as_url(given: str) -> str:
    """A file's content goes into it."""
    if given.lower().startswith(("http://", "https://", "data:")):
        return given
    try:
        path = urllib.parse.unquote(urllib.parse.urlsplit(given).path) if given.startswith("file:") else given
        return data_url(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise PolystageError(f"Cannot read {given}: {error.strerror}.") from None
