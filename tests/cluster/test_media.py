"""Pictures and videos as people save them, and the guards on fetching them. Every server here is the test's own."""

import asyncio
import contextlib
import http.server
import io
import struct
import threading
import zlib
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from polystage.cluster.core.errors import RequestError
from polystage.cluster.media import fetch, video
from polystage.cluster.media.pictures import read_picture
from polystage.cluster.media.video import Video
from polystage.cluster.protocols.openai.errors import status_of
from polystage.placement.options import Options
from tests.support.tiny_vision import data_url, encoded, movie, picture

SEEN = picture(48, 32)
GREY = SEEN.convert("L")


def turned(orientation, how):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return SEEN.transpose(how), {"exif": exif}


def half_clear(image):
    """It, with a left half that is black and transparent, and what that looks like."""
    clear, seen = image.convert(image.mode + "A"), image.copy()
    clear.paste((0,) * len(clear.mode), (0, 0, 24, 32))
    seen.paste("white", (0, 0, 24, 32))
    return clear, seen


@pytest.mark.parametrize(
    ("form", "image", "options", "seen", "error"),
    [
        pytest.param("PNG", SEEN, {}, SEEN, 0, id="png"),
        pytest.param("JPEG", SEEN, {"quality": 95}, SEEN, 4, id="jpeg"),
        pytest.param("WEBP", SEEN, {"lossless": True}, SEEN, 0, id="webp"),
        pytest.param("GIF", SEEN, {"save_all": True, "append_images": [picture(48, 32, 1)]}, SEEN, 6, id="animation"),
        pytest.param("PNG", GREY, {}, GREY, 0, id="grey"),
        pytest.param("PNG", SEEN.quantize(), {}, SEEN, 6, id="palette"),
        pytest.param("PNG", half_clear(SEEN)[0], {}, half_clear(SEEN)[1], 0, id="alpha"),
        pytest.param("PNG", half_clear(GREY)[0], {}, half_clear(GREY)[1], 0, id="grey alpha"),
        pytest.param("GIF", half_clear(SEEN)[0], {}, half_clear(SEEN)[1], 6, id="clear palette"),
        pytest.param("JPEG", SEEN.convert("CMYK"), {"quality": 95}, SEEN, 4, id="cmyk"),
        pytest.param("PNG", Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), {}, GREY, 0, id="16-bit"),
        pytest.param("JPEG", *turned(6, Image.Transpose.ROTATE_90), SEEN, 6, id="exif turn"),
        pytest.param("PNG", *turned(2, Image.Transpose.FLIP_LEFT_RIGHT), SEEN, 0, id="exif mirror"),
        pytest.param("PNG", SEEN, {"icc_profile": b"nonsense"}, SEEN, 0, id="damaged profile"),
    ],
)
def test_a_picture_is_what_a_person_sees(form, image, options, seen, error):
    read = read_picture(encoded(image, form, **options), "it")
    assert read.mode == "RGB" and np.abs(np.asarray(read, int) - np.asarray(seen.convert("RGB"))).mean() <= error


def claiming(width, height):
    """A PNG whose header says this, and whose body would fail if it were decoded."""
    data, head = encoded(SEEN), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return data[:12] + head + struct.pack(">I", zlib.crc32(head)) + data[33:]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (claiming(9000, 9000), "9000 by 9000, over the limit of 64,000,000 pixels"),
        (claiming(60_000, 60_000), "over the limit of 64,000,000 pixels"),
        (claiming(1000, 4), "200 times the other"),
        (encoded(SEEN)[:-200], "corrupt"),
        (encoded(SEEN, "JPEG")[:-100], "corrupt"),
        (encoded(SEEN, "TIFF"), "not PNG, JPEG, WebP or GIF"),
        (b"", "corrupt"),
    ],
    ids=range(7),
)
def test_bad_pictures(data, words):
    with pytest.raises(RequestError, match=words) as refusal:
        read_picture(data, "it")
    assert (status_of(refusal.value), refusal.value.param) == (400, "it")


@settings(max_examples=150)
@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF"]), st.lists(st.tuples(st.integers(0, 199), st.integers(0, 255))))
def test_damage_gives_a_picture_or_a_refusal(form, changes):
    data = bytearray(encoded(SEEN, form))
    for at, value in changes:
        data[at] = value
    with contextlib.suppress(RequestError):
        assert read_picture(bytes(data), "it").mode == "RGB"


@pytest.mark.parametrize(("form", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9")])
def test_chosen_frames_of_a_video(form, codec):
    frames = [picture(64, 48, seed) for seed in range(9)]
    clip = Video(movie(frames, 6, form, codec, "yuv420p"), "it")
    assert (clip.width, clip.height, clip.frames, clip.rate) == (64, 48, 9, 6)
    distances = [[np.abs(np.asarray(a, int) - b).mean() for b in frames] for a in clip.read([0, 3, 4, 8])]
    assert np.argmin(distances, 1).tolist() == [0, 3, 4, 8]


def test_a_video_that_claims_years_or_takes_too_long(monkeypatch):
    with pytest.raises(RequestError, match="limit of 6 hours"):
        Video(movie([SEEN] * 30, Fraction(1, 1000)), "it")
    monkeypatch.setattr(video, "DECODING", -1)
    with pytest.raises(RequestError, match="to decode"):
        Video(movie([SEEN], 1), "it")


def test_bad_videos(tmp_path):
    (tmp_path / "a.mkv").write_bytes(movie([SEEN], 1))
    with av.open(sound := io.BytesIO(), "w", "matroska") as container:
        container.add_stream("flac", 8000)
        container.start_encoding()
    for data in (b"", b"words", sound.getvalue(), f"ffconcat version 1.0\nfile {tmp_path / 'a.mkv'}\n".encode()):
        with pytest.raises(RequestError, match="is corrupt, or is not a video"):
            Video(data, "it")


@pytest.fixture(scope="module")
def hosts():
    """Two servers on loopback addresses, and the paths that each has been asked for."""
    asked, over = {"127.0.0.1": [], "127.0.0.2": []}, threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked[self.server.server_address[0]].append(self.path)
            moved = {"/away": f"{urls[1]}/secret", "/near": "/picture", "/loop": "/loop"}.get(self.path)
            self.send_response(302 if moved else 404 if self.path == "/missing" else 200)
            self.send_header("Location", moved or "")
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(b"x" * (5000 if self.path == "/large" else 100))
            if self.path == "/slow":
                over.wait()

        def log_message(self, *_):
            pass

    servers = [http.server.ThreadingHTTPServer((address, 0), Handler) for address in asked]
    urls = ["http://{}:{}".format(*server.server_address) for server in servers]
    for server in servers:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    yield urls[0], asked
    over.set()
    for server in servers:
        server.shutdown()


def fetched(url, **options):
    try:
        return asyncio.run(fetch.Fetcher(Options(**options)).fetch(url, 1000, "it"))
    except RequestError as error:
        assert (status_of(error), error.param) == (400, "it")
        return str(error)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]"])
def test_private_addresses_are_not_dialled(hosts, host):
    url, asked = hosts
    assert "private address" in fetched(f"{url.replace('127.0.0.1', host)}/guarded")
    assert "/guarded" not in asked["127.0.0.1"]


def test_the_operator_allows_networks_and_a_redirect_is_checked_again(hosts, monkeypatch):
    (url, asked), allowed = hosts, {"allowed_media_networks": "127.0.0.1"}
    assert fetched(f"{url}/near", **allowed) == b"x" * 100
    assert "private address" in fetched(f"{url}/away", **allowed) and asked["127.0.0.2"] == []
    assert fetched(f"{url}/away", allowed_media_networks="all") == b"x" * 100
    assert "TooManyRedirects" in fetched(f"{url}/loop", **allowed)
    assert "answered 404" in fetched(f"{url}/missing", **allowed)
    assert "larger than the limit" in fetched(f"{url}/large", **allowed)
    monkeypatch.setattr(fetch, "SECONDS", 0.2)
    assert "within the limit of 0.2 s" in fetched(f"{url}/slow", **allowed)


def test_which_addresses_count_as_public():
    """Only classified, never dialled."""
    allows = fetch.Fetcher(Options()).allows
    private = "10.1.2.3 172.16.0.1 192.168.0.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1 ::1 fe80::1 fd00::1 fec0::1"
    assert not any(map(allows, [*private.split(), "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "::10.0.0.1"]))
    assert all(map(allows, ["93.184.216.34", "2606:2800:220:1::1", "64:ff9b::5db8:d822"]))


def test_local_files_need_an_allowed_folder(tmp_path):
    (folder := tmp_path / "allowed").mkdir()
    (folder / "a b").write_bytes(b"yes")
    (tmp_path / "secret").write_bytes(b"no")
    (folder / "link").symlink_to(tmp_path / "secret")
    allowed = {"allowed_local_media_path": str(folder)}
    assert "--allowed-local-media-path" in fetched((folder / "a b").as_uri())
    assert fetched((folder / "a b").as_uri(), **allowed) == b"yes"
    for name in ("link", "../secret", "%2e%2e/secret", "../allowed2"):
        assert "outside the folder" in fetched(f"{folder.as_uri()}/{name}", **allowed)
    assert "not a regular file" in fetched(folder.as_uri(), **allowed)


def test_data_urls():
    url = data_url(bytes(range(256)))
    wrapped = "\n".join(url[at : at + 76] for at in range(0, len(url), 76))
    assert {fetched(each) for each in (url, url.rstrip("="), wrapped)} == {bytes(range(256))}
    assert "not valid base64" in fetched("data:image/png;base64,!é")
    assert "larger than the limit" in fetched(data_url(bytes(1001)))
    assert "must be a data, http" in fetched("ftp://127.0.0.1/a") and "must be a data" in fetched("/etc/hostname")
