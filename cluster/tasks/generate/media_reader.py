"""Fetching and decoding a chat's pictures and videos, a file at a time, on threads that all requests share."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterable
from typing import NamedTuple

from polystage.cluster.core.errors import InvalidRequest, Overloaded
from polystage.cluster.core.fair_queue import FairPool
from polystage.cluster.media.fetch import Fetcher
from polystage.cluster.tasks.generate.inputs import Conversation
from polystage.cluster.tasks.generate.messages import MediaPart
from polystage.models.config import Config
from polystage.models.vision import ProcessedMedia, Vision
from polystage.platforms.errors import PolystageError

HELD = 2 << 30  # bytes of files and pixels in memory, beyond which more are refused
# Decoding takes memory and time, so few go at once, and no kind queues behind a slower one.
_THREADS = {"header": 4, "image": 4, "video": 2}
_MOST_FILES = 64
_MOST_BYTES = {"image": 32 << 20, "video": 256 << 20, "all": 512 << 20}
_LEAST_COST = 1 << 16  # pixels: even a tiny picture is scaled to a size that the encoder takes


class _Opened(NamedTuple):
    """A file whose header has been read."""

    pixels: int  # that must be decoded
    decode: Callable[[], ProcessedMedia]


class MediaReader:
    def __init__(self, vision: Vision, context: int, fetcher: Fetcher, pixel_bytes: Callable[[], int]) -> None:
        """``pixel_bytes`` gives those that accepted requests hold."""
        self._vision, self._context, self._fetcher, self._pixel_bytes = vision, context, fetcher, pixel_bytes
        self._pools = {kind: FairPool(count) for kind, count in _THREADS.items()}
        self._bytes = 0  # of requests that have not been accepted yet

    @contextlib.asynccontextmanager
    async def read(self, conversation: Conversation) -> AsyncIterator[dict[str, ProcessedMedia]]:
        """The model's input for each of its ``media``, which counts against the limit while the block lasts."""
        media, vision = conversation.media, self._tuned(conversation)
        if len(media) > _MOST_FILES:
            message = f"messages has {len(media)} pictures and videos, over the limit of {_MOST_FILES}. Send fewer."
            raise InvalidRequest(message, "messages")
        with contextlib.ExitStack() as held:
            opened = await self._open(vision, media, await self._fetch(media, held)) if media else {}
            yield await self._decode(media, opened, held)

    def _tuned(self, conversation: Conversation) -> Vision:
        try:
            return self._vision.with_settings(Config(conversation.mm_processor_kwargs, file="mm_processor_kwargs"))
        except PolystageError as error:
            raise InvalidRequest(str(error), "mm_processor_kwargs") from None

    async def _fetch(self, media: dict[str, MediaPart], held: contextlib.ExitStack) -> dict[str, bytes]:
        files, few = dict[str, bytes](), asyncio.Semaphore(4)

        async def fetch(param: str, part: MediaPart) -> None:
            async with few:
                self._check_room()
                files[param] = await self._fetcher.fetch(part.source.url, _MOST_BYTES[part.kind], param)
                self._hold(len(files[param]), held)
            if sum(map(len, files.values())) > _MOST_BYTES["all"]:
                raise InvalidRequest(f"The files are over the limit of {_MOST_BYTES['all'] >> 20} MiB in all.", param)

        tasks = [asyncio.ensure_future(fetch(*each)) for each in media.items()]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return files

    async def _open(self, vision: Vision, media: dict[str, MediaPart], files: dict[str, bytes]) -> dict[str, _Opened]:
        videos = sum(part.kind == "video" for part in media.values())

        def open_file(param: str) -> _Opened:
            # Imported only now, so that a text model's ingress does without Pillow and FFmpeg.
            from polystage.cluster.media.pictures import count_pixels, read_picture
            from polystage.cluster.media.video import Video

            data, part = files[param], media[param]
            if part.kind == "video":
                clip, tokens = Video(data, param), self._context // (2 * videos)
                return _Opened(clip.frames * clip.width * clip.height, lambda: vision.video(clip, tokens))
            low = part.source.detail == "low"
            return _Opened(count_pixels(data, param), lambda: vision.picture(read_picture(data, param), low))

        calls = (functools.partial(open_file, param) for param in media)
        with self._pools["header"].running(sum(map(len, files.values())), calls) as tasks:
            return {param: await task for param, task in zip(media, tasks, strict=True)}

    async def _decode(
        self, media: dict[str, MediaPart], opened: dict[str, _Opened], held: contextlib.ExitStack
    ) -> dict[str, ProcessedMedia]:
        def decode(param: str) -> ProcessedMedia:
            self._check_room()  # again, since those ahead of it have now been decoded
            return opened[param].decode()

        tasks: dict[str, asyncio.Task[ProcessedMedia]] = {}
        processed, tokens = dict[str, ProcessedMedia](), 0
        with contextlib.ExitStack() as running:
            for kind in {part.kind for part in media.values()}:
                params = [param for param, part in media.items() if part.kind == kind]
                cost = sum(_LEAST_COST + opened[param].pixels for param in params)
                calls = (functools.partial(decode, param) for param in params)
                tasks.update(zip(params, running.enter_context(self._pools[kind].running(cost, calls)), strict=True))
            for param in media:
                processed[param] = await tasks[param]
                self._hold(pixel_bytes([processed[param]]), held)
                if (tokens := tokens + sum(view.tokens for view in processed[param].views)) >= self._context:
                    raise InvalidRequest(
                        f"This model's maximum context length is {self._context} tokens, but the pictures up to "
                        f'{param} take {tokens}. Send fewer or smaller ones, or set "detail": "low".',
                        param,
                        code="context_length_exceeded",
                    )
        return processed

    def _hold(self, size: int, held: contextlib.ExitStack) -> None:
        def release() -> None:
            self._bytes -= size

        self._bytes += size
        held.callback(release)

    def _check_room(self) -> None:
        if self._bytes + self._pixel_bytes() > HELD:
            raise Overloaded("The server has its limit of pictures in hand. Try again shortly.")


def pixel_bytes(processed: Iterable[ProcessedMedia]) -> int:
    return sum(view.pixels.nbytes for each in processed for view in each.views)
