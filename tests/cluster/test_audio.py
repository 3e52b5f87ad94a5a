"""Recordings in, and clips out."""

import io
import struct
import wave

import av
import numpy as np
import pytest

from polystage.cluster.core.errors import RequestError
from polystage.cluster.media.audio import read_audio
from polystage.cluster.media.audio_filters import Retimer
from polystage.cluster.media.audio_writer import FORMATS, AudioWriter
from polystage.cluster.protocols.openai.errors import status_of


def tone(seconds, rate, pitch=440, level=0.5):
    return (level * np.sin(2 * np.pi * pitch / rate * np.arange(round(seconds * rate)))).astype(np.float32)


def pitch_of(samples, rate):
    return np.abs(np.fft.rfft(samples * np.hanning(len(samples)))).argmax() * rate / len(samples)


def encoded(channels, rate, container="wav", codec="pcm_s16le"):
    file, layout = io.BytesIO(), {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}[len(channels)]
    with av.open(file, "w", container) as out:
        stream = out.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.stack(channels, 1).reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        out.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def decoded(data):
    with av.open(io.BytesIO(data)) as container:
        frames = list(container.decode(audio=0))
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    return samples / (32_768 if samples.dtype == np.int16 else 1), frames[0].sample_rate


def read(data, **options):
    return read_audio(data, 16_000, "ref_audio", **{"most_seconds": 2} | options)


@pytest.mark.parametrize(
    ("container", "codec", "rate", "channels"),
    [
        ("wav", "pcm_u8", 8000, 1),
        ("wav", "pcm_s24le", 96_000, 8),
        ("wav", "pcm_f32le", 16_000, 1),
        ("wav", "pcm_mulaw", 8000, 1),
        ("aiff", "pcm_s16be", 22_050, 2),
        ("flac", "flac", 44_100, 2),
        ("mp3", "libmp3lame", 44_100, 2),
        ("ogg", "libopus", 48_000, 1),
        ("webm", "libopus", 48_000, 2),
        ("ipod", "aac", 24_000, 1),
        ("adts", "aac", 16_000, 2),
    ],
)
def test_common_formats_are_read_up_to_the_longest_length(container, codec, rate, channels):
    samples = read(encoded([tone(1, rate)] * channels, rate, container, codec), most_seconds=1)
    assert samples.dtype == np.float32 and samples.shape == (16_000,)
    assert pitch_of(samples, 16_000) == pytest.approx(440, abs=1)
    assert samples[4000:].std() == pytest.approx(0.5 / 2**0.5, rel=0.07)


def test_channels_are_averaged_or_the_first_is_taken():
    left, right = tone(1, 16_000), tone(1, 16_000, 1000)
    data = encoded([left, right], 16_000)
    np.testing.assert_allclose(read(data), (left + right) / 2, atol=1e-4)
    np.testing.assert_allclose(read(data, first_channel=True), left, atol=1e-4)


VOICE, QUIET, HISS = tone(1, 16_000), tone(1, 16_000, level=0), tone(1, 16_000, 3000, 0.002)


@pytest.mark.parametrize("first_channel", [False, True])
@pytest.mark.parametrize(
    "channels",
    [
        [QUIET, VOICE],
        [HISS, VOICE],
        [VOICE, -VOICE],
        [VOICE + HISS, -VOICE],
        [QUIET, QUIET, VOICE, QUIET, QUIET, QUIET],
        [QUIET, QUIET, QUIET, QUIET, QUIET, VOICE],
    ],
    ids=["right", "right and hiss", "opposite", "nearly opposite", "centre", "rear"],
)
def test_a_voice_is_heard_on_whichever_channel_it_is(channels, first_channel):
    samples = read(encoded(channels, 16_000), first_channel=first_channel)
    assert abs(np.corrcoef(samples, VOICE)[0, 1]) > 0.999 and samples.std() > 0.49 * VOICE.std()


def test_the_first_channel_of_surround_sound_is_its_centre_and_never_its_bass():
    music, bass = tone(1, 16_000, 1000), tone(1, 16_000, 50, 0.9)
    for channels in ([music, music, VOICE, bass, QUIET, QUIET], [QUIET, VOICE, QUIET, bass, QUIET, QUIET]):
        np.testing.assert_allclose(read(encoded(channels, 16_000), first_channel=True), VOICE, atol=1e-4)


NOISE = np.random.default_rng(0).bytes(1 << 16)
ID3 = b"ID3\x04\0\0" + bytes([0, 4, 0, 0]) + NOISE


def ape_end(flags):
    return struct.pack("<8s4I8x", b"APETAGEX", 2000, len(NOISE) + 32, 1, flags)


EXTRAS = {"nothing": b"", "zeros": bytes(100_000), "ones": b"\xff" * 5000, "junk": NOISE[:300], "id3v2": ID3}
EXTRAS |= {"id3v1": bytes(999) + b"TAG" + b"x" * 125, "ape": ape_end(0xA0 << 24) + NOISE + ape_end(0x80 << 24)}
EXTRAS |= {"ape with no header": NOISE + ape_end(0)}


@pytest.mark.parametrize(
    ("container", "codec", "name"),
    [("mp3", "libmp3lame", each) for each in EXTRAS] + [("adts", "aac", each) for each in ("zeros", "id3v2", "ape")],
)
def test_padding_and_tags_are_passed_over_at_the_end_and_between_joined_files(container, codec, name):
    extra = EXTRAS[name]
    first, second = (encoded([tone(1, 44_100, pitch)] * 2, 44_100, container, codec) for pitch in (440, 880))
    alone, padded, joined = read(first), read(first + extra), read(first + extra + second, most_seconds=3)
    for samples in (padded, joined):
        np.testing.assert_allclose(samples[:15_000], alone[:15_000], atol=1e-6)
    assert len(padded) == pytest.approx(16_000, abs=1000) and len(joined) == pytest.approx(32_000, abs=2000)
    assert pitch_of(joined[-14_000:], 16_000) == pytest.approx(880, abs=2)


@pytest.mark.parametrize("tail", [NOISE[:4096], NOISE, b"\x01" * 8000], ids=["junk", "much junk", "odd filler"])
def test_anything_may_follow_an_mp3s_sound(tail):
    sound = encoded([tone(1, 44_100)] * 2, 44_100, "mp3", "libmp3lame")
    samples = read(sound + tail)
    np.testing.assert_allclose(samples[:15_000], read(sound)[:15_000], atol=1e-6)
    assert len(samples) == pytest.approx(16_000, abs=1000)


def test_joined_mp3_files_may_differ_in_rate_and_channels():
    files = [([tone(1, 44_100)] * 2, 44_100), ([tone(1, 24_000, 880)], 24_000)]
    samples = read(b"".join(encoded(*each, "mp3", "libmp3lame") for each in files), most_seconds=3)
    assert [pitch_of(each, 16_000) for each in np.array_split(samples, 2)] == pytest.approx([440, 880], abs=2)


@pytest.mark.parametrize(("container", "codec"), [("mp3", "libmp3lame"), ("adts", "aac"), ("ipod", "aac")])
def test_a_file_with_a_quarter_overwritten_is_corrupt(container, codec):
    data = bytearray(encoded([tone(1, 44_100)] * 2, 44_100, container, codec))
    quarter = len(data) // 4
    data[2 * quarter : 3 * quarter] = NOISE[:quarter]
    with pytest.raises(RequestError, match="corrupt"):
        read(bytes(data))


def test_a_file_may_change_its_channels_part_way():
    data = b"".join(encoded([tone(0.6, 16_000)] * channels, 16_000, "adts", "aac") for channels in (1, 2))
    assert pitch_of(read(data)[-6000:], 16_000) == pytest.approx(440, abs=3) and len(read(data)) > 19_000


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b"", "corrupt"),
        (lambda: b"not audio " * 500, "corrupt"),
        (lambda: encoded([tone(1, 8000)], 8000)[:30], "corrupt"),
        (lambda: encoded([tone(1, 8000) * np.nan], 8000, codec="pcm_f32le"), "corrupt"),
        (lambda: encoded([tone(1, 8000, level=0)], 8000), "silent"),
        (lambda: encoded([tone(1, 16_000, level=3e-5) + 0.2], 16_000), "silent"),
        (lambda: encoded([tone(0.2, 8000)], 8000), "lasts 0.20 seconds"),
        (lambda: encoded([tone(2.2, 8000)], 8000), "longer than 2 seconds"),
        (lambda: encoded([tone(1, 100)], 100), "sample rate of 100"),
    ],
)
def test_a_bad_recording_is_refused_by_its_field(make, message):
    with pytest.raises(RequestError, match=f"ref_audio.*{message}") as caught:
        read(make())
    assert (status_of(caught.value), caught.value.param) == (400, "ref_audio")


def test_decoding_stops_at_the_limit():
    data = bytearray(encoded([tone(6, 8000)], 8000, "adts", "aac"))
    for place in range(len(data) // 2, len(data), 5):
        data[place] = 0xFF
    with pytest.raises(RequestError, match="corrupt"):
        read(bytes(data), most_seconds=30)
    with pytest.raises(RequestError, match="longer than"):
        read(bytes(data))


def test_a_playlist_cannot_name_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.wav").write_bytes(encoded([tone(1, 8000)], 8000))
    playlist = b"ffconcat version 1.0\nfile private.wav\n"
    assert len(decoded(playlist)[0]) == 8000  # FFmpeg follows it unless told not to
    with pytest.raises(RequestError, match="not audio"):
        read(playlist)


def written(name, samples, rate, chunk, **options):
    writer = AudioWriter(name, rate, **options)
    return [writer.add(samples[at : at + chunk]) for at in range(0, len(samples), chunk)] + [writer.close()]


@pytest.mark.parametrize("rate", [16_000, 44_100])
@pytest.mark.parametrize("name", [each for each in FORMATS if each != "pcm"])
def test_a_stream_is_prompt_and_has_the_samples_of_the_whole_clip(name, rate):
    samples = tone(1.2, rate) * np.linspace(0.2, 1, round(1.2 * rate), dtype=np.float32)
    parts, whole = (
        written(name, samples, rate, rate // 5, streamed=True),
        written(name, samples, rate, 777, streamed=False),
    )
    assert not any(whole[:-1]) and all(parts[1:-1])
    (heard, heard_rate), (start, _) = decoded(b"".join(parts)), decoded(b"".join(parts[:2]))
    np.testing.assert_array_equal(heard, decoded(whole[-1])[0])
    assert len(start) / heard_rate > 0.15
    assert heard_rate == (48_000 if name == "opus" else rate)
    assert 1.2 <= len(heard) / heard_rate < (1.35 if name in ("mp3", "aac") else 1.201)
    assert pitch_of(heard, heard_rate) == pytest.approx(440, abs=1)
    if name in ("wav", "flac"):
        np.testing.assert_allclose(heard, samples, atol=2**-16)


def test_a_whole_clips_header_gives_its_length():
    samples = tone(0.7, 16_000)
    with wave.open(io.BytesIO(written("wav", samples, 16_000, 999, streamed=False)[-1])) as file:
        assert file.getparams()[:4] == (1, 2, 16_000, 11_200)
    with av.open(io.BytesIO(written("flac", samples, 16_000, 999, streamed=False)[-1])) as container:
        assert container.streams.audio[0].duration == 11_200


def test_pcm_is_little_endian_and_clipped():
    data = b"".join(written("pcm", np.array([0.5, -2, 2, np.nan], np.float32), 16_000, 3, streamed=True))
    assert np.frombuffer(data, "<i2").tolist() == [16_384, -32_768, 32_767, 0]


@pytest.mark.parametrize("name", FORMATS)
def test_every_rate_of_a_format_can_be_written_even_with_no_samples(name):
    for rate in FORMATS[name].rates[:: max(1, len(FORMATS[name].rates) // 12)]:
        writer = AudioWriter(name, 16_000, streamed=True, sample_rate=rate)
        assert writer.add(tone(0.1, 16_000)) + writer.close() and writer.seconds == pytest.approx(0.1, abs=1e-4)
    writer = AudioWriter(name, 16_000, streamed=False)
    assert len(writer.close()) < 200 and writer.seconds == 0


def test_a_clip_is_resampled():
    heard, rate = decoded(b"".join(written("wav", tone(1, 16_000), 16_000, 1234, streamed=True, sample_rate=24_000)))
    assert (rate, len(heard)) == (24_000, 24_000)
    np.testing.assert_allclose(heard[100:-100], tone(1, 24_000)[100:-100], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "options", "param"),
    [
        ("ogg", {}, "response_format"),
        ("opus", {"sample_rate": 44_100}, "sample_rate"),
        ("wav", {"sample_rate": 0}, "sample_rate"),
        ("wav", {"speed": 4.1}, "speed"),
        ("wav", {"speed": float("nan")}, "speed"),
    ],
)
def test_bad_settings_are_refused_by_their_field(name, options, param):
    with pytest.raises(RequestError) as caught:
        AudioWriter(name, 16_000, streamed=True, **options)
    assert caught.value.param == param


@pytest.mark.parametrize("speed", [0.25, 0.4, 0.9, 1, 1.5, 2, 4])
def test_speed_keeps_the_pitch_however_the_sound_is_chunked(speed):
    samples, results = np.concatenate([tone(1, 16_000, 200), tone(1, 16_000, 300)]), []
    for chunk in (len(samples), 333, 5000):
        retimer = Retimer(16_000, speed)
        parts = [retimer.add(samples[at : at + chunk]) for at in range(0, len(samples), chunk)]
        results.append(np.concatenate([*parts, retimer.close()]))
        assert sum(map(len, parts)) > 0.8 * len(results[-1])
    assert all(np.array_equal(each, results[0]) for each in results) and len(results[0]) == round(32_000 / speed)
    for half, pitch in zip(np.array_split(results[0], 2), (200, 300), strict=True):
        assert pitch_of(half, 16_000) == pytest.approx(pitch, abs=4)
        assert half.std() == pytest.approx(0.5 / 2**0.5, rel=0.1)
