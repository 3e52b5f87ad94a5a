"""Reading a recording that a user sent."""

import io
from collections.abc import Iterator

import av
import numpy as np

from polystage.cluster.api.errors import ApiError
from polystage.models.codec import Samples

# Containers that hold their own sound. Playlists and the like name other files, and are left out.
_FORMATS = "wav,w64,aiff,caf,au,flac,wv,mp3,aac,ogg,mov,matroska,asf,amr"
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
_RATES = range(1000, 768_001)
_PADDING = 0.15  # the seconds that a lossy encoder may add to a recording of just the longest length
_SILENCE = 1e-4  # root mean square, or 80 dB below full scale


def read_audio(
    data: bytes, rate: int, param: str, most_seconds: float, least_seconds: float = 0.5, first_channel: bool = False
) -> Samples:
    """The mean of its channels, or just the first, at ``rate``. Errors name the request's field ``param``."""
    try:
        parts = [
            frame.to_ndarray().reshape(frame.samples, -1).astype(np.float32, copy=False)
            for frame in _resampled(_frames(data, param, most_seconds), rate)
        ]
    except (av.FFmpegError, ValueError, OSError):
        raise _unreadable(param) from None
    if not parts or not all(np.isfinite(each).all() for each in parts):
        raise _unreadable(param)
    samples = np.concatenate([each[:, 0] if first_channel else each.mean(1) for each in parts])
    if len(samples) < least_seconds * rate:
        raise ApiError(f"{param} lasts {len(samples) / rate:.2f} seconds. Send at least {least_seconds:g}.", param)
    samples = samples[: int(most_seconds * rate)]
    if samples.std(dtype=np.float64) < _SILENCE:
        raise ApiError(f"{param} is silent. Send a recording of speech.", param)
    # Floating-point files sometimes keep the scale of the integers that they were made from.
    return samples / max(1.0, float(np.abs(samples).max()))


def _frames(data: bytes, param: str, most_seconds: float) -> Iterator[av.AudioFrame]:
    """A header may lie about the length, so it is counted as it is decoded."""
    with av.open(io.BytesIO(data), "r", container_options=_OPTIONS, metadata_errors="ignore") as container:
        if not container.streams.audio:
            raise ApiError(f"{param} has no sound track. Send a recording of speech.", param)
        seconds = 0.0
        for frame in container.decode(container.streams.audio[0]):
            if frame.sample_rate not in _RATES:
                raise ApiError(f"{param} has a sample rate of {frame.sample_rate}. Resample it to 16 to 48 kHz.", param)
            seconds += frame.samples / frame.sample_rate
            if seconds > most_seconds + _PADDING:
                raise ApiError(f"{param} is longer than {most_seconds:g} seconds. Send a shorter recording.", param)
            frame.pts = None
            yield frame


def _resampled(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[av.AudioFrame]:
    """As interleaved floats. Files that were joined end to end may change their rate or channels part way."""
    resampler, form = None, None
    for frame in frames:
        if resampler is None or form != (frame.format.name, frame.layout.name, frame.sample_rate):
            yield from resampler.resample(None) if resampler else ()
            resampler = av.AudioResampler("flt", frame.layout, rate)
            form = frame.format.name, frame.layout.name, frame.sample_rate
        yield from resampler.resample(frame)
    yield from resampler.resample(None) if resampler else ()


def _unreadable(param: str) -> ApiError:
    return ApiError(f"{param} is corrupt or is not audio. Send a WAV, MP3, FLAC, Ogg, M4A or WebM file.", param)
