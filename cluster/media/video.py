"""Reading chosen frames of a video's file."""

import contextlib
import io
import time
from collections.abc import Iterator
from typing import Any

import av
from PIL import Image

from polystage.cluster.core.errors import InvalidRequest, RequestError
from polystage.cluster.media.pictures import MOST_PIXELS, check_shape

MOST_DECODED = 250_000_000_000  # pixels in all frames: an hour of 1080p
MOST_SECONDS = 6 * 3600
DECODING = 120.0  # seconds that reading one may take
# Some of FFmpeg's formats are lists of other files and URLs to read.
_CONTAINED = {"format_whitelist": "mov,matroska,avi,gif,mpegts,mpeg,ogg,flv", "protocol_whitelist": "none"}
_TURNS = {90: Image.Transpose.ROTATE_90, 180: Image.Transpose.ROTATE_180, 270: Image.Transpose.ROTATE_270}


class Video:
    """Its frames are counted without being decoded, since many files do not say how many they have."""

    def __init__(self, data: bytes, param: str) -> None:
        self._data, self._param = data, param
        with self._opened() as (container, stream):
            check_shape(stream.width, stream.height, param)
            packets = [each.pts for each in container.demux(stream) if each.size and not each.is_discard]
            times = [each for each in packets if each is not None]
            span = float((max(times) - min(times)) * stream.time_base) if times else 0
            self.frames, stated = len(packets), float(stream.average_rate or 0)
            measured = (self.frames - 1) / span if span else 0
            # A recording of a screen may state a rate that has nothing to do with its frames.
            self.rate = stated if stated and (not measured or abs(measured / stated - 1) < 0.05) else measured or 1.0
            if not self.frames / self.rate <= MOST_SECONDS:
                raise InvalidRequest(
                    f"{param} is longer than the limit of {MOST_SECONDS // 3600} hours. Cut it.", param
                )
            if self.frames * stream.width * stream.height > MOST_DECODED:
                limit = MOST_DECODED // (stream.width * stream.height)
                raise InvalidRequest(
                    f"{param} has {self.frames:,} frames, over the limit of {limit:,} at its size. Cut it.", param
                )
        self.width, self.height = next(self.read([0])).size

    def read(self, indices: list[int]) -> Iterator[Image.Image]:
        deadline = time.monotonic() + DECODING
        with self._opened() as (container, stream):
            stream.codec_context.options = {"max_pixels": str(MOST_PIXELS)}  # a later frame may change the size
            frames, frame, number = container.decode(stream), None, -1
            for index in indices:
                # A file may decode to a few frames fewer than it has packets, and its last then stands in.
                while number < index and (following := next(frames, None)) is not None:
                    frame, number = following, number + 1
                    if time.monotonic() > deadline:
                        message = (
                            f"{self._param} takes over the limit of {DECODING:g} s to decode. Cut it or scale it down."
                        )
                        raise InvalidRequest(message, self._param)
                if frame is None:
                    raise self._corrupt()
                turn = _TURNS.get(round(frame.rotation) % 360)
                yield frame.to_image() if turn is None else frame.to_image().transpose(turn)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        try:
            with av.open(io.BytesIO(self._data), "r", container_options=_CONTAINED, metadata_errors="ignore") as file:
                if not file.streams.video or file.streams.video[0].codec_context is None:
                    raise self._corrupt()
                yield file, file.streams.video[0]
        except (av.FFmpegError, OSError, ValueError):
            raise self._corrupt() from None

    def _corrupt(self) -> RequestError:
        return InvalidRequest(f"{self._param} is corrupt, or is not a video. Send MP4, WebM or Matroska.", self._param)
