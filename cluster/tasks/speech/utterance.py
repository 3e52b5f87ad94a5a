"""An accepted text on its way to sound: the token stage speaks its segments, and the codec follows in chunks."""

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import dataclass
from typing import Any

from polystage.cluster.client.journal import TokenEntry
from polystage.cluster.client.stage_client import StageClient
from polystage.cluster.media.audio_writer import AudioWriter
from polystage.engine.request import Request
from polystage.models.codec import CodecStage, Samples
from polystage.models.speech import SpeechProcessor, Voice

_FIRST_CHUNK = 0.25  # seconds. Each later one is twice the one before
_LONGEST_CHUNK = 128  # frames
_AT_ONCE = 2  # segments, which bounds how far the token stage is ahead of a slow reader


def chunk_ends(codec: CodecStage) -> Iterator[int]:
    """They depend on nothing else, so a clip is the same streamed, whole or resumed."""
    size, end = math.ceil(_FIRST_CHUNK * codec.sample_rate / codec.hop), 0
    while True:
        yield (end := end + size)
        size = min(2 * size, _LONGEST_CHUNK, codec.most_frames)


async def next_tokens(entry: TokenEntry, count: int) -> tuple[list[int], list[list[int]]]:
    """An answer's tokens and codes after the first ``count``, once there are any or it has finished."""
    tokens = await entry.after(count)
    if entry.error:
        raise entry.error
    return tokens, (entry.request.codes or [])[len(entry.request.prompt) + count :]


@dataclass
class Utterance:
    language: StageClient
    decoder: StageClient
    codec: CodecStage
    processor: SpeechProcessor
    voice: Voice
    requests: list[Callable[[], Request]]  # one for each segment. A prompt quotes the voice, so each is made when due
    writer: AudioWriter
    most_frames: float  # that the user allows
    input_tokens: int = 0
    output_tokens: int = 0  # frames
    truncated: bool = False
    overran: bool = False  # the model did not end a segment within its limit, and no user's limit came first

    async def chunks(self) -> AsyncGenerator[bytes, None]:
        """The file. Work starts with the first read, and stops when this is closed."""
        waiting = deque(self.requests)
        running: deque[tuple[contextlib.ExitStack, TokenEntry]] = deque()
        with contextlib.ExitStack() as all_of_them:
            while waiting or running:
                if self.output_tokens >= self.most_frames:
                    self.truncated = True
                    break
                while waiting and len(running) < _AT_ONCE:
                    stack = all_of_them.enter_context(contextlib.ExitStack())
                    running.append((stack, stack.enter_context(self.language.submit(TokenEntry(waiting.popleft()())))))
                stack, entry = running.popleft()
                with stack:
                    async for samples in self._sound(entry):
                        if chunk := await asyncio.to_thread(self.writer.add, samples):
                            yield chunk
        if chunk := await asyncio.to_thread(self.writer.close):
            yield chunk

    async def collect(self) -> bytes:
        return b"".join([chunk async for chunk in self.chunks()])

    async def _sound(self, entry: TokenEntry) -> AsyncGenerator[Samples, None]:
        (before, after), room = self.codec.context, self.most_frames - self.output_tokens
        frames: list[Any] = []
        count, first, ended = 0, 0, False
        self.input_tokens += len(entry.request.prompt)
        for stop in chunk_ends(self.codec):
            while len(frames) < stop + after and not ended:
                tokens, codes = await next_tokens(entry, count)
                count, frames = count + len(tokens), frames + self.processor.frames(tokens, codes)
                ended = bool(entry.finish) or len(frames) > room
                if len(frames) > room:
                    frames, self.truncated = frames[: int(room)], True
                elif entry.finish == "length":
                    self.truncated, self.overran = True, len(frames) < room or self.overran
            if (stop := min(stop, len(frames))) == first:
                return
            start = max(0, first - before)
            job = self.processor.job(self.voice, frames[start : stop + after], start)
            yield (await self.decoder.value(job | {"keep": [first - start, stop - start]})).numpy()
            self.output_tokens, first = self.output_tokens + stop - first, stop
