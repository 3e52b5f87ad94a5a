"""Streams and downloads as an ASGI server sees them."""

import asyncio

import pytest

from polystage.cluster.core.errors import Unavailable
from polystage.cluster.core.request_context import request_context
from polystage.cluster.http import streams
from polystage.cluster.http.downloads import Download
from polystage.cluster.http.streams import Stream

DATA = bytes(range(256)) * 4096
COMMENT = b": keep-alive\n\n"


async def get(response, on_message=lambda: None, **headers):
    """Its status, its headers and the parts of its body."""
    sent = []

    async def send(message):
        sent.append(message)
        on_message()
        await asyncio.sleep(0)

    named = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    await response({"type": "http", "method": "GET", "headers": named}, asyncio.Event().wait, send)
    assert [bool(each.get("more_body")) for each in sent[1:]] == [True] * (len(sent) - 2) + [False]
    return sent[0]["status"], dict(sent[0]["headers"]), [each["body"] for each in sent[1:]]


@pytest.fixture
def deleted(tmp_path):
    (path := tmp_path / "video.mp4").write_bytes(DATA)
    with path.open("rb") as file:
        path.unlink()
        yield file


@pytest.mark.parametrize(
    ("asked", "status", "part"),
    [
        ({}, 200, slice(None)),
        ({"range": "bytes=300000-", "if_range": '"v1"'}, 206, slice(300_000, None)),
        ({"range": "bytes=300000-", "if_range": '"v0"'}, 200, slice(None)),
    ],
)
def test_a_deleted_file_arrives_whole_and_is_closed(deleted, asked, status, part):
    found, headers, parts = asyncio.run(get(Download(deleted, "video/mp4", "a.mp4", "v1"), **asked))
    assert (found, b"".join(parts), deleted.closed) == (status, DATA[part], True)
    assert (headers[b"etag"], headers[b"content-disposition"]) == (b'"v1"', b'inline; filename="a.mp4"')


def test_several_ranges_come_as_parts(deleted):
    status, _, parts = asyncio.run(get(Download(deleted, "video/mp4", "a.mp4", "v1"), range="bytes=0-1,5-6"))
    assert status == 206 and DATA[:2] in parts and DATA[5:7] in parts and sum(map(len, parts)) < 1000


def test_a_download_that_is_aborted_breaks_its_transfer(deleted):
    async def aborted():
        with request_context() as context:
            context.aborted = Unavailable("Stopping.")
            await get(Download(deleted, "video/mp4", "a.mp4", "v1"), asyncio.current_task().cancel)

    with pytest.raises(ConnectionAbortedError, match="Stopping"):
        asyncio.run(aborted())
    assert deleted.closed


def test_silent_events_are_kept_alive_and_plain_audio_is_left_alone(monkeypatch):
    monkeypatch.setattr(streams, "_KEEP_ALIVE_SECONDS", 0.001)

    async def both():
        messages, enough, before = [], asyncio.Event(), asyncio.all_tasks()

        def count():
            messages.append(None)
            if len(messages) == 6:
                enough.set()

        async def chunks():
            yield b"first"
            await enough.wait()
            yield b"last"

        replies = await asyncio.gather(get(Stream(chunks(), "audio/wav")), get(Stream(chunks()), count))
        await asyncio.sleep(0)
        assert asyncio.all_tasks() == before
        return [parts for _, _, parts in replies]

    audio, events = asyncio.run(both())
    assert audio == [b"first", b"last", b""] == [each for each in events if each != COMMENT]
    assert events[: events.index(b"last")].count(COMMENT) >= 4


def test_keep_alives_thin_out_while_many_streams_are_open():
    async def intervals():
        first, *others = (streams._KeepAlive(None) for _ in range(1000))
        found = [first._interval]
        for count in 500, 499:
            for _ in range(count):
                others.pop().close()
            found.append(first._interval)
        first.close()
        return found

    assert asyncio.run(intervals()) == [15, 10, 2]
