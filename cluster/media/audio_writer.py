"""Encoding sound as it is made, into one container."""

import io
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Protocol

import av
import numpy as np
from numpy.typing import NDArray

from polystage.cluster.core.errors import InvalidRequest
from polystage.cluster.media.audio_filters import Retimer
from polystage.models.codec import Samples

Pcm = NDArray[np.int16]

_ANY_RATE = range(8000, 192_001)
_MPEG_RATES = (8000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000)
_UNKNOWN = 0xFFFF_FFFF  # a length in the header of a WAV file that readers take as "until it ends"


@dataclass(frozen=True)
class Format:
    media_type: str
    rates: Sequence[int] = _ANY_RATE
    container: str = ""  # FFmpeg's names. Plain samples need neither
    codec: str = ""
    bits: int = 0  # that a lossy codec spends on each sample
    options: dict[str, str] = field(default_factory=dict)


FORMATS = {
    "wav": Format("audio/wav"),
    "pcm": Format("audio/pcm"),
    # A stream cannot have the frame that gives the encoder's delay, and with it a whole clip would start earlier than
    # the same clip streamed. The bit rate is constant, so the length follows from the size.
    "mp3": Format("audio/mpeg", _MPEG_RATES, "mp3", "libmp3lame", 4, {"write_xing": "0", "id3v2_version": "0"}),
    "opus": Format(
        "audio/ogg", (8000, 12_000, 16_000, 24_000, 48_000), "ogg", "libopus", 2, {"page_duration": "40000"}
    ),
    "flac": Format("audio/flac", _ANY_RATE, "flac", "flac", 0, {"metadata_header_padding": "0"}),
    "aac": Format("audio/aac", (*_MPEG_RATES, 64_000, 88_200, 96_000), "adts", "aac", 3),
}


class AudioWriter:
    """Takes mono samples at ``rate``. The file is all that ``add`` and then ``close`` return, in order.

    Unless it is ``streamed``, all of it comes from ``close``, and its header gives its length. ``sample_rate`` is
    that of the file: by default ``rate``, or the next one up that the format has.
    """

    def __init__(
        self, name: str, rate: int, *, streamed: bool, speed: float = 1, sample_rate: int | None = None
    ) -> None:
        if name not in FORMATS:
            raise InvalidRequest(
                f"response_format {name} is unknown. Use one of {', '.join(FORMATS)}.", "response_format"
            )
        form, rates = FORMATS[name], FORMATS[name].rates
        if sample_rate is not None and sample_rate not in rates:
            known = f"{rates[0]} to {rates[-1]}" if isinstance(rates, range) else ", ".join(map(str, rates))
            raise InvalidRequest(f"{name} has no sample_rate of {sample_rate}. Use one of {known}.", "sample_rate")
        self.media_type = form.media_type
        self.sample_rate = sample_rate or next((each for each in rates if each >= rate), rates[-1])
        self._retimer, self._written = Retimer(rate, speed, self.sample_rate), 0
        self._file: _File = (
            _Coded(form, self.sample_rate, streamed)
            if form.codec
            else _Plain(name == "wav", self.sample_rate, streamed)
        )

    @property
    def seconds(self) -> float:
        """Of what has been written so far."""
        return self._written / self.sample_rate

    def add(self, samples: Samples) -> bytes:
        return self._write(self._retimer.add(samples))

    def close(self) -> bytes:
        return self._write(self._retimer.close()) + self._file.close()

    def _write(self, samples: Samples) -> bytes:
        self._written += len(samples)
        pcm = np.rint(np.nan_to_num(samples).clip(-1, 32_767 / 32_768) * 32_768).astype(np.int16)
        return self._file.write(pcm) if len(pcm) else b""


class _File(Protocol):
    def write(self, pcm: Pcm) -> bytes: ...

    def close(self) -> bytes: ...


class _Plain:
    def __init__(self, headed: bool, rate: int, streamed: bool) -> None:
        self._headed, self._rate, self._streamed = headed, rate, streamed
        self._held = bytearray()

    def write(self, pcm: Pcm) -> bytes:
        self._held += pcm.astype("<i2").tobytes()
        return self._release(_UNKNOWN) if self._streamed else b""

    def close(self) -> bytes:
        return self._release(_UNKNOWN if self._streamed else len(self._held))

    def _release(self, size: int) -> bytes:
        header = b""
        if self._headed:
            header = struct.pack("<4sI4s", b"RIFF", min(36 + size, _UNKNOWN), b"WAVE")
            header += struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, self._rate, 2 * self._rate, 2, 16)
            header += struct.pack("<4sI", b"data", min(size, _UNKNOWN))
        out, self._held, self._headed = header + self._held, bytearray(), False
        return out


class _Pipe:
    """A file that cannot seek, so that FFmpeg does not plan to go back to its header."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def write(self, data: bytes) -> int:
        self._parts.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        parts, self._parts = self._parts, []
        return b"".join(parts)


class _Coded:
    def __init__(self, form: Format, rate: int, streamed: bool) -> None:
        self._out, self._rate, self._position = _Pipe() if streamed else io.BytesIO(), rate, 0
        # Without bitexact, Ogg draws a serial number and the same sound never gives the same file.
        options = {"flush_packets": "1", "fflags": "+bitexact", **form.options}
        self._container = av.open(self._out, "w", form.container, container_options=options)
        stream = self._container.add_stream(form.codec, rate, layout="mono")
        assert isinstance(stream, av.AudioStream)
        self._stream = stream
        if form.bits:
            stream.bit_rate = min(form.bits * rate // 16_000 * 16_000, 128_000)
        self._container.start_encoding()

    def write(self, pcm: Pcm) -> bytes:
        frame = av.AudioFrame.from_ndarray(pcm[None], "s16", "mono")
        frame.sample_rate, frame.time_base, frame.pts = self._rate, Fraction(1, self._rate), self._position
        self._position += len(pcm)
        self._container.mux(self._stream.encode(frame))
        return self._out.take() if isinstance(self._out, _Pipe) else b""

    def close(self) -> bytes:
        self._container.mux(self._stream.encode(None))
        self._container.close()
        return self._out.take() if isinstance(self._out, _Pipe) else self._out.getvalue()
