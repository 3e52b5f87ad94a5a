"""The order in which requests' files are decoded, and what counts as in hand meanwhile."""

import asyncio
import threading

import pytest

from polystage.cluster.core.errors import RequestError
from polystage.cluster.media.fetch import Fetcher
from polystage.cluster.protocols.openai.errors import status_of
from polystage.cluster.protocols.openai.generate_schema import ChatRequest
from polystage.cluster.tasks.generate import media_reader
from polystage.cluster.tasks.generate.media_reader import MediaReader
from polystage.models.vision import ProcessedMedia
from polystage.placement.options import Options
from tests.support.tiny_vision import chat, data_url, movie, picture


class Vision:
    """It notes the width of each file that it is given, and then waits at a gate."""

    def __init__(self):
        self.widths, self.gate = [], threading.Event()

    def with_settings(self, settings):
        return self

    def picture(self, image, _):
        self.widths.append(image.width)
        assert self.gate.wait(60)
        return ProcessedMedia("", [])

    video = picture


def part(kind, width):
    if kind == "image":
        return picture(width, 64)
    return {"type": "video_url", "video_url": data_url(movie([picture(width, 64)] * 2, 1))}


async def read(reader, *parts):
    async with reader.read(ChatRequest.model_validate({"messages": chat(*parts)})) as shown:
        return shown


@pytest.mark.parametrize("kind", ["image", "video"])
def test_a_small_request_waits_for_one_file_and_not_for_whole_requests(monkeypatch, kind):
    monkeypatch.setitem(media_reader._THREADS, kind, 1)
    vision = Vision()

    async def main():
        reader, tasks = MediaReader(vision, 512, Fetcher(Options()), lambda: 0), []
        queue = reader._pools[kind]._window._queue
        for parts, waiting in [([part(kind, 200)] * 3, 2), ([part(kind, 202)] * 3, 5), ([part(kind, 32)], 6)]:
            tasks.append(asyncio.create_task(read(reader, *parts)))
            while len(queue) < waiting and not tasks[-1].done():
                await asyncio.sleep(0.001)
        vision.gate.set()
        await asyncio.gather(*tasks)

    asyncio.run(main())
    assert vision.widths == [200, 32, 200, 200, 202, 202, 202]


def test_the_first_bad_file_is_named_before_any_is_decoded_and_nothing_stays_in_hand(monkeypatch):
    vision, bad = Vision(), {"type": "image_url", "image_url": data_url(b"GIF89a")}
    vision.gate.set()

    async def main():
        in_hand = [0]
        reader = MediaReader(vision, 512, Fetcher(Options()), lambda: in_hand[0])
        with pytest.raises(RequestError, match=r"content\[1\] is corrupt"):
            await read(reader, picture(64, 64), bad, bad)
        assert not vision.widths
        await read(reader, picture(64, 64))
        assert reader._bytes == 0
        in_hand[0] = media_reader.HELD + 1
        with pytest.raises(RequestError, match="limit of pictures") as refusal:
            await read(reader, picture(64, 64))
        assert status_of(refusal.value) == 429 and await read(reader, "Text alone") == {}

    asyncio.run(main())
