"""Reading a recording that a user sent."""

import io
import itertools
from collections.abc import Iterator

import av
import numpy as np
from av.container import InputContainer

from polystage.cluster.core.errors import InvalidRequest, RequestError
from polystage.cluster.media.audio_tags import without_tags
from polystage.models.codec import Samples

# Containers that hold their own sound. Playlists and the like name other files, and are left out.
_FORMATS = "wav,w64,aiff,caf,au,flac,wv,mp3,aac,ogg,mov,matroska,asf,amr"
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
_RATES = range(1000, 768_001)
_PADDING = 0.15  # the seconds that a lossy encoder may add to a recording of just the longest length
_SILENCE = 1e-4  # root mean square, or 80 dB below full scale
_FAINT = 0.25  # of the loudest channel's level: a mix under this has lost the voice
_BARE = ("mp3", "aac")  # frames with no container, so that tags and padding may lie between them
_FILL = b"\x00\xff\x55\xaa "  # the bytes that such files are padded with
_MOST_DAMAGE = 0.1  # bytes that cannot be decoded, for each that can. A join or a cut spoils a frame or two
_MOST_BAD_PACKETS = 1000
_RUN = 3  # junk may pass for a frame, but not for so many in a row


def read_audio(
    data: bytes, rate: int, param: str, most_seconds: float, least_seconds: float = 0.5, first_channel: bool = False
) -> Samples:
    """The mean of its channels, or just the first, at ``rate``. Errors name the request's field ``param``."""
    parts = []
    try:
        frames = _resampled(_frames(data, param, most_seconds), rate)
        for names, run in itertools.groupby(frames, lambda frame: [each.name for each in frame.layout.channels]):
            channels = np.concatenate([each.to_ndarray().reshape(each.samples, -1) for each in run], dtype=np.float32)
            if not np.isfinite(channels).all():
                raise _unreadable(param)
            parts.append(_mono(channels, names, first_channel))
    except (av.FFmpegError, ValueError, OSError):
        raise _unreadable(param) from None
    if not parts:
        raise _unreadable(param)
    samples = np.concatenate(parts)
    if len(samples) < least_seconds * rate:
        raise InvalidRequest(
            f"{param} lasts {len(samples) / rate:.2f} seconds. Send at least {least_seconds:g}.", param
        )
    samples = samples[: int(most_seconds * rate)]
    if samples.std(dtype=np.float64) < _SILENCE:
        raise InvalidRequest(f"{param} is silent. Send a recording of speech.", param)
    # Floating-point files sometimes keep the scale of the integers that they were made from.
    return samples / max(1.0, float(np.abs(samples).max()))


def _mono(channels: Samples, names: list[str], first_channel: bool) -> Samples:
    """The loudest channel stands in where the voice is on another side, or where channels cancel each other."""
    first = names.index("FC") if "FC" in names else 0  # surround sound has speech in its centre
    mixed = channels[:, first] if first_channel else channels.mean(1)
    levels = channels.std(0, dtype=np.float64) * [name != "LFE" for name in names]
    return mixed if mixed.std(dtype=np.float64) >= _FAINT * levels.max() else channels[:, levels.argmax()]


def _opened(data: bytes) -> InputContainer:
    return av.open(io.BytesIO(data), "r", container_options=_OPTIONS, metadata_errors="ignore")


def _frames(data: bytes, param: str, most_seconds: float) -> Iterator[av.AudioFrame]:
    """A header may lie about the length, so it is counted as it is decoded."""
    with _opened(data) as container:
        data = without_tags(data) if container.format.name in _BARE else data
    with _opened(data) as container:
        if not container.streams.audio:
            raise InvalidRequest(f"{param} has no sound track. Send a recording of speech.", param)
        seconds = 0.0
        for frame in _decoded(container, data, param):
            if frame.sample_rate not in _RATES:
                raise InvalidRequest(
                    f"{param} has a sample rate of {frame.sample_rate}. Resample it to 16 to 48 kHz.", param
                )
            seconds += frame.samples / frame.sample_rate
            if seconds > most_seconds + _PADDING:
                raise InvalidRequest(
                    f"{param} is longer than {most_seconds:g} seconds. Send a shorter recording.", param
                )
            frame.pts = None
            yield frame


def _decoded(container: InputContainer, data: bytes, param: str) -> Iterator[av.AudioFrame]:
    """As a player does, this passes over what is not sound, unless there is so much that the recording is spoiled."""
    bare, good, bad = container.format.name in _BARE, 0, list[int]()
    streak = end = 0  # of frames in a row that decode, and where the last run of them ends
    for packet in container.demux(container.streams.audio[0]):
        try:
            yield from packet.decode()
            good, streak = good + (_unpadded(bytes(packet)) if bare else packet.size), streak + 1
            end = max(end, (packet.pos or 0) + packet.size) if streak >= _RUN else end
        except av.FFmpegError:
            bad, streak = [*bad, packet.size], 0
        if len(bad) > _MOST_BAD_PACKETS:
            raise _unreadable(param)
    if container.format.name == "mp3" and end:  # taggers and downloaders leave anything after the sound
        data = data[:end]
    damage = _unpadded(data) - good if bare else sum(bad)  # bare frames that are spoiled may never become packets
    if bad and damage > _MOST_DAMAGE * good:
        raise _unreadable(param)


def _unpadded(data: bytes) -> int:
    return len(data.translate(None, _FILL))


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


def _unreadable(param: str) -> RequestError:
    return InvalidRequest(f"{param} is corrupt or is not audio. Send a WAV, MP3, FLAC, Ogg, M4A or WebM file.", param)
